"""Where gradients can flow."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_poolgrad.autodiff.detaching import is_detach
from onnx_poolgrad.autodiff.quantized import is_level_type, is_quantized
from onnx_poolgrad.autodiff.registry import FLAT_OPS, RULES
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.nodes import captured, op_key, subgraphs
from onnx_poolgrad.graph.walking import downstream

Source = tuple[int, ir.Value]


class Role(enum.Flag):
    """How a value bears on the outputs. One that is used twice may have both roles."""

    OPERAND = enum.auto()
    """As data or a weight."""
    SETTING = enum.auto()
    """Through an input such as BatchNorm's statistics, Resize's scales, Clip's bounds or Pow's exponent."""


def is_differentiable(value: ir.Value) -> bool:
    """An unknown type counts, so that no gradient is lost unseen."""
    if (dtype := value.dtype) is ir.DataType.FLOAT:
        return True
    if is_level_type(dtype) and value.is_initializer():
        return False
    return (
        dtype is None or dtype.is_floating_point() or dtype.name.startswith("COMPLEX") or is_quantized(value)
    )


def sources(node: ir.Node) -> Iterator[Source]:
    """What the node passes a gradient to: inputs, then what its bodies capture, each with its place."""
    entry = RULES.get(op_key(node))
    if (entry is None and op_key(node) in FLAT_OPS) or is_detach(node):
        return
    for index, value in enumerate(node.inputs):
        if value is not None and is_differentiable(value) and not (entry and index in entry.inert):
            yield index, value
    if bodies := subgraphs(node):
        inside = _roles_inside(bodies)
        yield from (source for source in enumerate(captured(node), len(node.inputs)) if source[1] in inside)


def find_dependents(nodes: Iterable[ir.Node], roots: Iterable[ir.Value]) -> set[ir.Value]:
    """The roots and all values from which a gradient would flow to one. The nodes are sorted."""
    found = downstream(nodes, roots, lambda node: (value for _, value in sources(node)))
    return set(filter(is_differentiable, found))


def find_roles(
    graph: ir.Graph, outputs: Iterable[ir.Value], through_flat_steps: bool = False
) -> dict[ir.Value, Role]:
    """Each value of a sorted graph that a gradient from `outputs` can reach, with its role.

    `through_flat_steps` adds those whose contents matter to the outputs, though their gradient is zero.
    """
    roles = {value: Role.OPERAND for value in outputs if is_differentiable(value)}
    for node in reversed(graph):
        carried = Role(0)
        for output in node.outputs:
            carried |= roles.get(output, Role(0))
        if not carried:
            continue
        entry, inside = RULES.get(op_key(node)), _roles_inside(subgraphs(node))
        for index, value in _contents_read(node) if through_flat_steps else sources(node):
            is_setting = entry is not None and index in entry.settings
            if inside and value not in node.inputs:
                is_setting = inside.get(value) == Role.SETTING
            roles[value] = roles.get(value, Role(0)) | (Role.SETTING if is_setting else carried)
    return roles


def _roles_inside(bodies: Iterable[ir.Graph]) -> dict[ir.Value, Role]:
    roles: dict[ir.Value, Role] = {}
    for body in bodies:
        for value, role in find_roles(body, body.outputs).items():
            roles[value] = roles.get(value, role) | role
    return roles


def _contents_read(node: ir.Node) -> Iterator[Source]:
    if node.op_type not in traits.SHAPE_ONLY and not node.op_type.endswith("Like"):
        yield from ((index, value) for index, value in enumerate(node.inputs) if value is not None)
        yield from enumerate(captured(node), len(node.inputs))
    yield from sources(node)
