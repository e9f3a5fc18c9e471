"""Ops that are differentiated through the simpler ops by which ONNX defines them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.driver import stand_in, sweep
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, discard
from onnx_poolgrad.graph.opsets import spell_out


@rule("Attention", "CenterCropPad", "MeanVarianceNormalization", all_outputs=True)
@rule("RotaryEmbedding", settings=[1, 2])
def _through_definition(b: Builder, n: Backward) -> Gradients:
    # Stand-ins keep an input that is used twice apart, and a small weight from being folded away.
    inputs = [x and stand_in(x) if wanted else x for x, wanted in zip(n.inputs, n.wanted, strict=True)]
    variables = {index: x for index, x in enumerate(inputs) if x is not None and n.wants(index)}
    scratch, first = Builder(b.opset), len(b.nodes)
    try:
        scratch.multi(n.node.op_type, *inputs, outputs=len(n.outputs), **n.attributes)
        for copy, output in zip(scratch.nodes[-1].outputs, n.outputs, strict=True):
            copy.name = output.name
        outputs: Sequence[ir.Value | None] = spell_out(b, scratch.nodes[-1], b.opset)
    finally:
        discard(scratch)
    seeds = {y: dy for y, dy in zip(outputs, n.output_gradients, strict=False) if y and dy}
    refusals = Refusals()
    gradients = sweep(b, b.nodes[first:], seeds, list(variables.values()), refusals)
    refusals.raise_any("its definition cannot be differentiated")
    results: list[ir.Value | None] = [None] * len(inputs)
    for (index, variable), gradient in zip(variables.items(), gradients, strict=True):
        x = n.input(index)
        variable.replace_all_uses_with(x)
        results[index] = b.zeros(b.shape(x), x) if gradient is None else gradient
    return results
