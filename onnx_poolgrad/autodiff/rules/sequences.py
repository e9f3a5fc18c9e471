"""Sequences that are built or read at run time."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.sums import zeros_like
from onnx_poolgrad.graph.bodies import as_body, control_flow, inner_builder, loop_inputs
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Fact


def _position(b: Builder, given: ir.Value | None, length: ir.Value) -> ir.Value:
    """Counted from the front."""
    position = b.constant(-1) if given is None else b.Reshape(b.cast(given, ir.DataType.INT64), b.vector([]))
    return b.Where(b.Less(position, 0), b.Add(position, length), position)


@rule("SequenceConstruct", sequences=True)
def _construct(b: Builder, n: Backward) -> Gradients:
    return [b.SequenceAt(n.dy, b.constant(index)) for index in range(len(n.inputs))]


@rule("SequenceInsert", sequences=True)
def _insert(b: Builder, n: Backward) -> Gradients:
    position = b.constant(-1)
    if (given := n.optional(2)) is not None:
        position = _position(b, given, b.Sub(b.SequenceLength(n.dy), 1))
    return b.SequenceErase(n.dy, position), b.SequenceAt(n.dy, position)


@rule("SequenceErase", sequences=True)
def _erase(b: Builder, n: Backward) -> Gradients:
    position = _position(b, n.optional(1), b.SequenceLength(n.x))
    return b.SequenceInsert(n.dy, zeros_like(b, b.SequenceAt(n.x, position)), position)


@rule("SequenceAt", sequences=True)
def _at(b: Builder, n: Backward) -> Gradients:
    position = _position(b, n.input(1), b.SequenceLength(n.x))
    return b.SequenceInsert(b.SequenceErase(zeros_like(b, n.x), position), n.dy, position)


@rule("SplitToSequence", sequences=True)
def _split(b: Builder, n: Backward) -> Gradients:
    drops_axis = n.optional(1) is None and not n.attributes.get("keepdims", 1)
    return b.ConcatFromSequence(n.dy, axis=n.attributes.get("axis", 0), new_axis=int(drops_axis))


@rule("ConcatFromSequence", sequences=True)
def _concat(b: Builder, n: Backward) -> Gradients:
    axis = n.attributes["axis"]
    if n.attributes.get("new_axis"):
        return b.SplitToSequence(n.dy, axis=axis, keepdims=0)
    inner = inner_builder(b)
    turn, goes_on = loop_inputs(inner)
    size = inner.Gather(inner.Shape(inner.SequenceAt(n.x, turn)), inner.constant(axis))
    body, inputs = as_body(inner, [turn, goes_on], [goes_on, size]), [b.SequenceLength(n.x), b.constant(True)]
    (sizes,) = control_flow(b, "Loop", inputs, [Fact(ir.DataType.INT64, [None])], body=body)
    return b.SplitToSequence(n.dy, sizes, axis=axis)
