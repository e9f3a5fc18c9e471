"""Finds where a size that two inputs call by one name may yet be broadcast.

No runtime holds the caller to those names, and a 1 in one input stretches to the other's size.
"""

from __future__ import annotations

import collections
from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import dims_of, fact_of
from onnx_poolgrad.graph.nodes import op_key, subgraphs

_TRUSTED = "onnx_poolgrad.trusted_sizes"
_DOUBTFUL = "onnx_poolgrad.doubtful_sizes"
_SCORES = {
    ("", "SoftmaxCrossEntropyLoss"): slice(0, 1),
    (DOMAIN, "CrossEntropy"): slice(0, 1),
    (DOMAIN, "CrossEntropyGrad"): slice(1, 2),
}
"""Labels must fit the scores, and so lend no size to the gradients."""

_Origins = dict[str, frozenset[ir.Value]]
"""For each symbol of a value, the inputs from which it may have that size."""


def mark_shared_sizes(graph: ir.Graph, seeds: Collection[ir.Value]) -> None:
    origins: dict[ir.Value | None, _Origins] = collections.defaultdict(dict)
    for value in graph.inputs:
        origins[value] = {} if value in seeds else dict.fromkeys(_symbols(value), frozenset([value]))
    _mark(graph, origins)


def _mark(graph: ir.Graph, origins: dict[ir.Value | None, _Origins]) -> None:
    for node in graph:
        bodies = subgraphs(node)
        for body in bodies:
            origins.update(
                (inner, origins[outer]) for inner, outer in zip(body.inputs, node.inputs, strict=False)
            )
            _mark(body, origins)
        joined: _Origins = {}
        operands = node.inputs[_SCORES.get(op_key(node), slice(None))]
        for source in (*operands, *(y for body in bodies for y in body.outputs)):
            for symbol, inputs in origins[source].items():
                joined[symbol] = joined.get(symbol, inputs) | inputs
        for operand in filter(None, operands):
            if narrower := {
                symbol for symbol, inputs in origins[operand].items() if inputs != joined[symbol]
            }:
                operand.meta[_DOUBTFUL] = narrower | doubtful_sizes(operand)
        every = frozenset[ir.Value]().union(*joined.values())
        for output in node.outputs:
            # A shape vector passes its tensor's sizes on to whatever is built from it.
            is_shape = output.dtype == ir.DataType.INT64 and not _symbols(output)
            if _TRUSTED not in output.meta:
                origins[output] = joined if is_shape else {s: joined.get(s, every) for s in _symbols(output)}


def trusted(value: ir.Value) -> ir.Value:
    """Marks a value whose sizes the graph itself checks."""
    value.meta[_TRUSTED] = True
    return value


def doubtful_sizes(value: ir.Value) -> set[str]:
    """The symbols on which the value may be narrower than the result of a node that reads it."""
    return set(value.meta.get(_DOUBTFUL, ()))


def have_one_shape(first: ir.Value, second: ir.Value) -> bool:
    is_sure = not doubtful_sizes(first) and not doubtful_sizes(second)
    return is_sure and first.shape is not None and fact_of(first) == fact_of(second)


def _symbols(value: ir.Value) -> list[str]:
    return [dim for dim in dims_of(value) if isinstance(dim, str)]
