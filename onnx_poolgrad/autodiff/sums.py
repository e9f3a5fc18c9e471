"""Zeros and sums of gradients. That of a sequence is a sequence of the same length and shapes."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder, loop_inputs
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import dtype_of, op_key


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def zeros_like(b: Builder, value: ir.Value) -> ir.Value:
    if is_sequence(value):
        return _mapped(b, zeros_like, value)
    return b.shaped_like(b.zeros(b.shape(value), value), value)


def added(b: Builder, first: ir.Value, second: ir.Value) -> ir.Value:
    if is_sequence(first):
        return _mapped(b, added, first, second)
    for plain, other in ((first, second), (second, first)):
        if (maker := other.producer()) is not None and op_key(maker) == ("", "Neg"):
            return b.Sub(plain, maker.inputs[0])
    return b.Add(first, second)


def _mapped(b: Builder, function: Callable[..., ir.Value], *sequences: ir.Value) -> ir.Value:
    inner, empty = inner_builder(b), b.SequenceEmpty(dtype=int(dtype_of(sequences[0])))
    (turn, goes_on), so_far = loop_inputs(inner), body_input(inner, empty)
    item = function(inner, *(inner.SequenceAt(sequence, turn) for sequence in sequences))
    body = as_body(inner, [turn, goes_on, so_far], [goes_on, inner.SequenceInsert(so_far, item)])
    inputs = [b.SequenceLength(sequences[0]), b.constant(True), empty]
    return control_flow(b, "Loop", inputs, [empty], body=body)[0]
