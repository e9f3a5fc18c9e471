"""Zeros and sums of gradients. That of a sequence is a sequence of the same length and shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder, loop_inputs
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import dtype_of


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def zeros_like(b: Builder, value: ir.Value) -> ir.Value:
    if is_sequence(value):
        return mapped(b, lambda b, item: [zeros_like(b, item)], value)[0]
    return b.shaped_like(b.zeros(b.shape(value), value), value)


def added(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    if is_sequence(first):
        return mapped(b, lambda b, *items: [added(b, *items)], first, second)[0]
    for plain, other in ((first, second), (second, first)):
        if maker := made_by(other, "Neg"):
            return b.Sub(plain, maker.inputs[0])
    return b.Add(first, second)


def mapped(b: Builder, function: Callable[..., Sequence[ir.Value]], *sequences: ir.Value) -> list[ir.Value]:
    """A Loop that gives a sequence for each result of `function(builder, *items)`."""
    inner, empty = inner_builder(b), b.SequenceEmpty(dtype=int(dtype_of(sequences[0])))
    turn, goes_on = loop_inputs(inner)
    items = function(inner, *(inner.SequenceAt(sequence, turn) for sequence in sequences))
    so_far, starts = [body_input(inner, empty) for _ in items], [empty] * len(items)
    body = as_body(inner, [turn, goes_on, *so_far], [goes_on, *map(inner.SequenceInsert, so_far, items)])
    return control_flow(
        b, "Loop", [b.SequenceLength(sequences[0]), b.constant(True), *starts], starts, body=body
    )
