"""What a checkpoint holds, and where its FlatBuffer keeps it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

Tensors = dict[str, ir.TensorProtocol]
Property = int | float | str

IDENTIFIER = b"ODTC"
VERSION = 2
GROUP = "group0"
MOMENTS = ("momentum0", "momentum1")
"""AdamW's running means of the gradient and of its square. SGD has the first, and leaves it at zero."""

_DEFAULT_RATE = float(np.float32(1e-3))
PROPERTY_KINDS = {"integers": int, "floats": float, "strings": str}

_TENSOR = {
    "name": "",
    "doc": "",
    "dims": np.zeros(0, np.int64),
    "type": np.int32(0),
    "raw": b"",
    "strings": None,
    "external_offset": np.int64(-1),
}
_MODULE = {"trained": [_TENSOR], "frozen": [_TENSOR], "is_nominal": np.False_, "has_external_data": np.False_}
_MOMENTS = {"name": "", "value": [_TENSOR]}
_GROUP = {"name": "", "step": np.int64(0), "rate": np.float32(0), "moments": [_MOMENTS]}
_PROPERTIES = {
    kind: [{"name": "", "value": default}]
    for kind, default in zip(PROPERTY_KINDS, (np.int64(0), np.float32(0), ""), strict=True)
}
ROOT = {"version": np.int32(0), "module": _MODULE, "optimizers": [_GROUP], "properties": _PROPERTIES}


@dataclass
class OptimizerState:
    step: int = 0
    initial_learning_rate: float = _DEFAULT_RATE
    moments: dict[str, Tensors] = field(default_factory=dict)
    """By the weight's name, and then the moment's."""
    learning_rate: float = _DEFAULT_RATE
    """The present one, which no file keeps."""


@dataclass(frozen=True)
class Checkpoint:
    trained: Tensors
    frozen: Tensors
    optimizer: OptimizerState | None = None
    properties: dict[str, Property] = field(default_factory=dict)
    is_nominal: bool = False
    """Its tensors have names and types, but are empty."""


def data_file(path: Path) -> Path:
    """Where a checkpoint that is too large for a FlatBuffer keeps its tensors."""
    return path.with_name(f"{path.name}.data")
