"""Prints what is trained and what is not."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping

from onnx_poolgrad.checking.inspection import TensorGroup
from onnx_poolgrad.cli.output import say

_MOST_NAMES = 8
_LONGEST_LINE = 200


def show_weights(groups: Iterable[TensorGroup]) -> None:
    for group in groups:
        count, size = len(group.tensors), sum(group.tensors.values())
        reason = f": {group.reason}" if group.reason else ""
        say(
            f"  {group.role:<11}{count} tensor{'s' * (count != 1)}, {size:,} value{'s' * (size != 1)}{reason}"
        )
        if count:
            say(f"  {'':<13}{_in_brief(group.tensors)}")


def _in_brief(sizes: Mapping[str, int]) -> str:
    """Of many tensors the largest, with one glob for names that differ only in their numbers."""
    families: dict[str, list[str]] = collections.defaultdict(list)
    for name in sizes:
        families[re.sub(r"\d+(?![\da-z])", "*", name) if len(sizes) > _MOST_NAMES else name].append(name)
    shown: list[str] = []
    left = len(sizes)
    for glob, names in sorted(families.items(), key=lambda item: -sum(map(sizes.__getitem__, item[1]))):
        text = names[0] if len(names) == 1 else f"{glob} ({len(names)})"
        if shown and (len(shown) == _MOST_NAMES or len(", ".join([*shown, text])) > _LONGEST_LINE):
            break
        shown.append(text)
        left -= len(names)
    return ", ".join(shown) + (f" and {left} more" if left else "")
