"""What a checkpoint holds, and where its FlatBuffer keeps it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import onnx_ir as ir

Tensors = dict[str, ir.TensorProtocol]
Property = int | float | str

IDENTIFIER = b"ODTC"
VERSION = 2
GROUP = "group0"
MOMENTS = ("momentum0", "momentum1")
"""AdamW's running means of the gradient and of its square. SGD has the first, and leaves it at zero."""

# The fields of each table, in the order of the format's schema.
Root = IntEnum("Root", ["VERSION", "MODULE", "OPTIMIZERS", "PROPERTIES"], start=0)
Module = IntEnum("Module", ["TRAINED", "FROZEN", "IS_NOMINAL", "HAS_EXTERNAL_DATA"], start=0)
Group = IntEnum("Group", ["NAME", "STEP", "RATE", "STATES"], start=0)
Bag = IntEnum("Bag", ["INTEGERS", "FLOATS", "STRINGS"], start=0)
Pair = IntEnum("Pair", ["NAME", "VALUE"], start=0)
Tensor = IntEnum("Tensor", ["NAME", "DOC", "DIMS", "TYPE", "RAW", "STRINGS", "EXTERNAL_OFFSET"], start=0)


@dataclass(frozen=True)
class OptimizerState:
    step: int
    initial_learning_rate: float
    moments: dict[str, Tensors]
    """By the weight's name, and then the moment's."""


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
