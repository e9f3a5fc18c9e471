"""Remembers what onnx inferred, since asking it is slow and a net repeats a few kinds of node."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import onnx_ir as ir

from onnx_poolgrad.graph import contents
from onnx_poolgrad.graph.shape_rules import Dim, Fact, fact_of

_MOST_REMEMBERED = 4096
_Kind = ir.AttributeType
_PLAIN_ATTRIBUTES = (_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING)

_answers: dict[Hashable, list[Fact]] = {}


def remembered(node: ir.Node, opset: int, infer: Callable[[], None]) -> list[Fact] | None:
    """The outputs' facts if a node that differs only in its symbols was seen. Else runs `infer`."""
    aliases: dict[Dim, Dim] = {}
    question = _question(node, opset, aliases)
    if (answer := _answers.get(question)) is not None:
        return _renamed(answer, {alias: symbol for symbol, alias in aliases.items()})
    infer()
    if question is not None and all(isinstance(output.type, ir.TensorType) for output in node.outputs):
        if len(_answers) >= _MOST_REMEMBERED:
            _answers.clear()
        _answers[question] = _renamed([fact_of(output) for output in node.outputs], aliases)
    return None


def _question(node: ir.Node, opset: int, aliases: dict[Dim, Dim]) -> Hashable:
    """All that onnx is told of the node, or None if that is more than tensors and plain attributes."""
    parts: list[Hashable] = [node.op_type, opset, tuple(output.name == "" for output in node.outputs)]
    for attribute in node.attributes.values():
        if attribute.type not in _PLAIN_ATTRIBUTES:
            return None
        parts.append((attribute.name, attribute.type, attribute.value))
    for value in node.inputs:
        if value is None:
            parts.append(None)
            continue
        if not isinstance(value.type, ir.TensorType):
            return None
        dims, known = fact_of(value).dims, contents.constant(value)
        if dims is not None:
            dims = tuple(
                aliases.setdefault(dim, str(len(aliases))) if isinstance(dim, str) else dim for dim in dims
            )
        parts.append((value.dtype, dims, None if known is None else (known.shape, known.tobytes())))
    return tuple(parts)


def _renamed(facts: list[Fact], symbols: dict[Dim, Dim]) -> list[Fact]:
    """A symbol that no input has becomes unknown, and so is made up afresh for each node."""
    return [
        fact
        if fact.dims is None
        else Fact(fact.dtype, [dim if isinstance(dim, int) else symbols.get(dim) for dim in fact.dims])
        for fact in facts
    ]
