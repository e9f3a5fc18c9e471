"""Writes a BatchNorm in training mode as our Normalization, whose statistics its gradient reads."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.running_statistics import uses_batch_statistics
from onnx_poolgrad.graph.builder import Builder, Operand, Size, WeightKeepingBuilder, product
from onnx_poolgrad.graph.editing import Refusals, replace
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import attributes, label, optional_input, rank_of, required_inputs
from onnx_poolgrad.graph.pytorch_calls import PER_INSTANCE_KEY, UNBIASED_KEY
from onnx_poolgrad.operators.stock_norms import Norm, like


def spell_out_batch_norms(model: ir.Model, kept: Collection[ir.Value]) -> None:
    """Takes an inferred model. The values in `kept` stay."""
    opset, refusals = model.opset_imports[""], Refusals()
    for node in list(filter(uses_batch_statistics, model.graph.all_nodes())):
        with refusals.about(node):
            is_kept = any(y in kept for y in node.outputs)
            b = WeightKeepingBuilder(opset, stem(node) or label(node), graph=None if is_kept else node.graph)
            outputs = batch_norm_in_training(b, node)
            for made in b.nodes:
                made.meta.update(node.meta)  # such as a doubt about its gradient
                made.metadata_props.update(node.metadata_props if outputs[0] in made.outputs else {})
            (hand_over_outputs if is_kept else replace)(node, b, outputs)
    refusals.raise_any("cannot differentiate the model")


def batch_norm_in_training(b: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """Y, the next running mean and variance, and the batch's mean and inverse deviation.

    onnxruntime's own training mode writes over its inputs, so the running statistics are spelt out.
    """
    x, scale, bias, old_mean, old_variance = required_inputs(node, 5)
    momentum, norm = attributes(node).get("momentum", 0.9), Norm.of(b, node)

    def moved(old: ir.Value, new: ir.Value, axes: Sequence[int] = ()) -> ir.Value:
        """A variance over `axes` may be wanted unbiased."""
        share: Operand = 1 - momentum
        if axes and (UNBIASED_KEY in node.metadata_props or PER_INSTANCE_KEY in node.metadata_props):
            count = product([_size_at_source(b, x, axis) for axis in axes])
            if isinstance(count, int):
                share *= count / max(count - 1, 1)
            else:
                items = b.cast_like(count.value, new)
                share = b.Add(b.Div(share, b.Max(b.Sub(items, 1), 1)), share)
        return b.cast_like(b.Add(b.Mul(b.cast_like(old, new), momentum), b.Mul(new, share)), old)

    spatial = range(2, rank_of(x))
    if PER_INSTANCE_KEY in node.metadata_props:  # It stands for an InstanceNorm with running statistics.
        means = b.reduce("ReduceMean", norm.x, spatial, keepdims=True)
        centred = b.Sub(norm.x, means)
        mean, variance = (b.reduce("ReduceMean", v, [0, *spatial]) for v in (means, b.Mul(centred, centred)))
        y = b.InstanceNormalization(x, scale, bias, epsilon=norm.epsilon)
        return y, moved(old_mean, mean), moved(old_variance, variance, spatial)
    y, mean, inverse, variance = norm.forward(b)
    saved = b.cast_like(mean, old_mean), b.cast_like(inverse, old_variance)
    return like(b, y, x), moved(old_mean, mean), moved(old_variance, variance, [0, *spatial]), *saved


def _size_at_source(b: Builder, x: ir.Value, axis: int) -> Size:
    """Asks the graph's input, if the size is one of its own. All layers then share the arithmetic."""
    dim, source = dims_of(x)[axis], x
    while isinstance(dim, str) and (node := source.producer()) and (first := optional_input(node, 0)):
        source = first
    dims = dims_of(source)
    return b.size(source, dims.index(dim)) if dim is not None and dims.count(dim) == 1 else b.size(x, axis)
