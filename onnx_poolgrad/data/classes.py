"""Numbers the classes that data names."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onnx_poolgrad.data.names import Names
from onnx_poolgrad.errors import DataError, some_names, warn
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY


def recorded_names(metadata: Mapping[str, str]) -> list[str]:
    """Another tool may have used the key in another way."""
    try:
        names = json.loads(metadata.get(CLASS_NAMES_KEY, "[]"))
    except ValueError:
        return []
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else []


def kept_classes(
    found: Sequence[str],
    recorded: list[str],
    outputs: int | None,
    may_change: bool,
    where: Callable[[str], object],
) -> list[str]:
    """The graph's own, if they serve, so that data which lacks a class does not renumber the others."""
    if not recorded or len(recorded) > (outputs or len(recorded)):
        return []
    known = Names(recorded)
    unknown = [name for name in found if known.find(name) is None]
    if unknown and not may_change:
        raise DataError(
            f"{where(unknown[0])} has {some_names(unknown[:1])}, "
            f"but the graph's classes are {some_names(recorded, 20)}"
        )
    return [] if unknown else recorded


def check_count(where: Path | str, names: list[str], outputs: int | None, hint: str = "") -> None:
    if outputs is not None and outputs != len(names):
        message = (
            f"{where} has {len(names)} classes, {some_names(names)}, and the graph has {outputs}; "
            f"export with --classes {len(names)} for a last layer that fits"
        )
        if outputs < len(names):
            raise DataError(message + hint)
        warn(message)
