"""What a rewrite or an export is asked to write."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_poolgrad.choices import ENGINES, TARGETS
from onnx_poolgrad.errors import UsageError


@dataclass
class RewriteOptions:
    target: str | None = None
    """By default custom, or standard for an engine that cannot load our kernels."""
    engine: str = "onnxruntime"
    opset: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    only_pooling: bool = False
    x_shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    is_users_net: bool = False
    """Keeps the operators of other domains, and the types, that the net came with."""
    always_fuses: bool = False
    """Uses the native layers even in a graph that has none of onnxruntime-training's gradient nodes."""
    has_checked_inputs: bool = False
    """Whoever feeds the graph holds its integer inputs to their limits, and in the type that they get."""
    recompute: bool = False
    """Keeps only a few of the forward pass's tensors, and computes the rest again."""

    def __post_init__(self) -> None:
        if self.target is None:
            self.target = "custom" if self.engine == "onnxruntime" else "standard"
        for name, value, known in (("target", self.target, TARGETS), ("engine", self.engine, ENGINES)):
            if value not in known:
                raise UsageError(f"unknown {name} {value!r}; choose one of {', '.join(known)}")
        if self.target != "standard" and self.engine != "onnxruntime":
            raise UsageError(
                f"{self.engine} cannot load the kernels of the {self.target} target; use the standard target"
            )
        if self.only_pooling and self.checkpoint is not None:
            raise UsageError("only-pooling takes no checkpoint: onnxruntime-training loads that itself")
