"""The record that describes one of our operators, and the records by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import BODY_ATTRIBUTE, DOMAIN
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES
from onnx_poolgrad.graph.window import NO_POSITION, Window, adaptive_output_size

if TYPE_CHECKING:  # The reference reads the records, and must share no code with the builder.
    from onnx_poolgrad.graph.editing import Rule

INTEGER_TYPES = {
    **dict.fromkeys(("x_shape", "Indices", "batch_indices"), ir.DataType.INT64),
    "Positions": ir.DataType.UINT8,
}
"""The pools' inputs and outputs that do not have the node's floating-point type."""


class Valid(NamedTuple):
    """The values that an attribute may have."""

    holds: Callable[[Any], bool]
    expected: str


def one_of(names: Collection[str]) -> Valid:
    return Valid(list(names).__contains__, f"one of {', '.join(names)}")


POSITIVE = Valid(lambda count: isinstance(count, int) and count >= 1, "at least 1")

PRECISION = {"precision": one_of(("float32", "mixed"))}
"""`mixed` allows a kernel to multiply in 16 bits, where that is faster. The standard form ignores it."""


def in_any_type(node: ir.Node) -> bool:
    return True


def never(node: ir.Node) -> bool:
    """For an operator that only keeps a formula whole until fusion has seen it. No file holds one."""
    return False


def in_float32(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype == ir.DataType.FLOAT


@dataclass(frozen=True)
class Operator:
    """All that the Python side knows of an operator, but for its NumPy reference.

    No input or output is optional: a tensor of shape [0] stands for an absent one.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[str, ...]
    shapes: Callable[[ir.Node], Sequence[Fact]]
    """The outputs' types and shapes."""
    standard_form: Rule
    """The node in standard operators, which is also its fallback where the library is not registered."""
    valid: Mapping[str, Valid] = field(default_factory=dict)
    """By attribute. The window's attributes are checked without being listed."""
    has_kernel: Callable[[ir.Node], bool] = in_float32
    """Whether the native library takes this node. The extensions target keeps only those `in_any_type`."""
    assumed: Callable[[ir.Node], Sequence[Fact]] | None = None
    """What the fallback may count on in each input; by default its type and rank, and whether it is absent.

    For an int64 `x_shape`, the fact is that of X.
    """

    @property
    def takes_precision(self) -> bool:
        return "precision" in self.attributes


SCHEMAS: dict[str, Operator] = {}


def register(operator: Operator) -> None:
    SCHEMAS[operator.name] = operator
    SHAPE_RULES[DOMAIN, operator.name] = operator.shapes


def check_attributes(op_type: str, attributes: Mapping[str, Any], where: str | None = None) -> None:
    """Raises GeometryError unless these are valid attributes of one of our operators."""
    op, known = where or op_type, SCHEMAS[op_type].attributes
    for name, value in attributes.items():
        if name not in known and name != BODY_ATTRIBUTE:
            raise GeometryError(f"{op}: unknown attribute {name!r}, expected one of {', '.join(known)}")
        if (valid := SCHEMAS[op_type].valid.get(name)) and not valid.holds(value):
            raise GeometryError(f"{op}: {name} is {value!r}, expected {valid.expected}")
    if "output_size" in known:
        adaptive_output_size(attributes, op)
    if "kernel_shape" in known:
        taps = Window.from_attributes(attributes, op).taps
        if "Positions" in op_type and taps > NO_POSITION:
            raise GeometryError(f"{op}: the window has {taps} taps, expected at most {NO_POSITION}")
