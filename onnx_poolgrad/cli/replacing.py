"""Tells what an output holds now, and keeps training that a command is about to replace."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from onnx_poolgrad.cli.locking import locked
from onnx_poolgrad.cli.output import report
from onnx_poolgrad.errors import PoolGradError
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.io.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.io.files import is_same_file, reading
from onnx_poolgrad.io.models.reading import FIRST_BYTE
from onnx_poolgrad.io.models.wire import without_weights
from onnx_poolgrad.io.safe_writing import create_durably, temporary_beside, write_errors


def holds_weights(path: str) -> bool:
    """Whether this may be a model, a checkpoint or a state file, even one that cannot be read."""
    return (head := _head(path)).startswith(FIRST_BYTE) or _is_state(head)


def stored_metadata(path: str) -> dict[str, str]:
    """Empty unless this is a model. Neither its graph nor its weights need be sound."""
    if not _head(path).startswith(FIRST_BYTE):
        return {}
    try:
        with reading(Path(path)) as file:
            model = without_weights(file, 0)[0]
    except (ValueError, DecodeError):
        return {}
    return {entry.key: entry.value for entry in model.metadata_props}


@contextlib.contextmanager
def converting(source: str, output: str, keeps_state: bool) -> Iterator[None]:
    """For a command that makes one model from another."""
    with locked(output), contextlib.ExitStack() as stack:
        if _is_checkpoint(output) and not (keeps_state and is_same_file(source, output)):
            stack.enter_context(keeping_earlier(output))
        yield


@contextlib.contextmanager
def keeping_earlier(path: str) -> Iterator[None]:
    """Gives the file a second name, which stays if the block changes the file."""
    target = Path(os.path.realpath(path))
    with write_errors(Path(path)):
        names = (target.with_name(f"{target.stem}.earlier-{n}{target.suffix}") for n in itertools.count(1))
        kept = next(name for name in names if not os.path.lexists(name) or _is_copy(name, target))
        if is_new := not kept.exists():
            _link_or_copy(target, kept)
    try:
        yield
    finally:
        if not _is_copy(kept, target):
            if kept.exists():
                report("note", f"what {path} held before is now in {kept}")
        elif is_new:
            kept.unlink()


def _is_copy(first: Path, second: Path) -> bool:
    with contextlib.suppress(OSError):
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    return False


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        with temporary_beside(target) as temporary:
            with source.open("rb") as old, create_durably(temporary, like=source) as new:
                shutil.copyfileobj(old, new)
            temporary.rename(target)


def _is_checkpoint(path: str) -> bool:
    try:
        return _is_state(_head(path)) or Position.read(stored_metadata(path)).steps > 0
    except PoolGradError:  # A later version may count in another way.
        return True


def _is_state(head: bytes) -> bool:
    return any(word in (recognise(head) or "") for word in ("checkpoint", "safetensors"))


def _head(path: str) -> bytes:
    if not Path(path).is_file():
        return b""
    with reading(Path(path)) as file:
        return file.read(HEAD_BYTES)
