"""The record that describes one of our operators, and the records by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.domains import BODY_ATTRIBUTE, DOMAIN
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES

if TYPE_CHECKING:  # The reference reads the records, and must share no code with the builder.
    from onnx_poolgrad.graph.editing import Rule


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
    check: Callable[[Mapping[str, Any], str], object] = lambda attributes, where: None
    """Raises GeometryError for attributes that are not valid."""
    integers: Mapping[str, ir.DataType] = field(default_factory=dict)
    """The types of the inputs and outputs that do not have the node's floating-point type."""
    has_kernel: Callable[[ir.Node], bool] = in_any_type
    """Whether the native library takes this node. If it is set, the extensions target decomposes it."""
    assumed: Callable[[ir.Node], Sequence[Fact]] | None = None
    """What the fallback may count on in each input; by default its type and rank, and whether it is absent.

    For an int64 `x_shape`, the fact is that of X.
    """


SCHEMAS: dict[str, Operator] = {}


def register(operator: Operator) -> None:
    SCHEMAS[operator.name] = operator
    SHAPE_RULES[DOMAIN, operator.name] = operator.shapes


def check_attributes(op_type: str, attributes: Mapping[str, Any], where: str | None = None) -> None:
    """Raises GeometryError unless these are valid attributes of one of our operators."""
    op, known = where or op_type, SCHEMAS[op_type].attributes
    for name in attributes:
        if name not in known and name != BODY_ATTRIBUTE:
            raise GeometryError(f"{op}: unknown attribute {name!r}, expected one of {', '.join(known)}")
    SCHEMAS[op_type].check(attributes, op)
