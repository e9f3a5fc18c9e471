"""The settings of a rewrite or an export, whichever back end it is for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class RewriteOptions:
    opset: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    x_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    has_checked_inputs: bool = False
    """The caller checks integer inputs against their limits, and feeds them in the type that they get."""
    recompute: bool = False
    """Keeps only a few of the forward pass's tensors, and computes the rest again."""
    precision: str | None = None
    """None leaves the graph's own."""
