"""Tells which nodes differ only in their symbols' names, so that the work for one can serve them all."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

import onnx_ir as ir

from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of

MOST_REMEMBERED = 4096
_Kind = ir.AttributeType
_PLAIN_ATTRIBUTES = (_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING)

_inferred: dict[Hashable, list[Fact]] = {}


def signature(node: ir.Node, opset: int, aliases: dict[Dim, Dim]) -> Hashable:
    """None for a node with more than tensors and plain attributes. `aliases` numbers the symbols."""

    def numbered(dims: list[Dim]) -> tuple[Dim, ...]:
        return tuple(
            aliases.setdefault(dim, str(len(aliases))) if isinstance(dim, str) else dim for dim in dims
        )

    parts: list[Hashable] = [node.op_type, opset, tuple(output.name == "" for output in node.outputs)]
    for attribute in node.attributes.data.values():
        if attribute.type not in _PLAIN_ATTRIBUTES:
            return None
        parts.append((attribute.name, attribute.type, attribute.value))
    for value in node.inputs:
        if value is None:
            parts.append(None)
            continue
        if type(kind := value.type) is not ir.TensorType:
            return None
        shape, known = value.shape, known_values.contents(value)
        parts.append((kind.dtype, None if shape is None else numbered(known_values.dims(shape))))
        if known is not None:
            parts.append(
                (known.shape, numbered(known.ravel().tolist()) if known.dtype == object else known.tobytes())
            )
    return tuple(parts)


def inferred_once(node: ir.Node, opset: int, infer: Callable[[], None]) -> list[Fact] | None:
    """The outputs' facts if a node of the same signature was seen. Else runs `infer`, which is slow."""
    aliases: dict[Dim, Dim] = {}
    key = signature(node, opset, aliases)
    if (facts := _inferred.get(key)) is not None:
        symbols = {alias: symbol for symbol, alias in aliases.items()}
        return [renamed(fact, symbols) for fact in facts]
    infer()
    if key is not None and all(isinstance(output.type, ir.TensorType) for output in node.outputs):
        if len(_inferred) >= MOST_REMEMBERED:
            _inferred.clear()
        _inferred[key] = [renamed(fact_of(output), aliases) for output in node.outputs]
    return None


def renamed(fact: Fact, symbols: Mapping[Dim, Dim]) -> Fact:
    """A symbol that no input has becomes unknown, and so is made up afresh for each node."""
    if fact.dims is None:
        return fact
    return Fact(fact.dtype, [dim if isinstance(dim, int) else symbols.get(dim) for dim in fact.dims])
