"""The loss of an embedding model: among a batch's second samples, each first one must pick out its own."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.losses.axes import batch_axis
from onnx_poolgrad.export.losses.embeddings import feature_axis, mean_pooled
from onnx_poolgrad.format.interface import PAIRED, Interface, name_of
from onnx_poolgrad.format.loss_notes import Pairs, add_note
from onnx_poolgrad.graph.bodies import replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import Dim, Fact, dims_of, fact_of
from onnx_poolgrad.graph.nodes import dtype_of, inner_nodes
from onnx_poolgrad.graph.shape_inference import declare, declared, refresh
from onnx_poolgrad.inference.eval_patch import named_by_eval_patch, repeat_eval_patch

_SCALE = 20.0
"""On the cosines, as in sentence-transformers."""
_LEAST_SQUARE = 1e-24


def contrastive_loss(
    b: Builder, interface: Interface, data: Sequence[ir.Value], output: ir.Value
) -> ir.Value:
    """The net runs once for each side, so that short questions are not padded to the length of answers."""
    pooled = mean_pooled(b, output, feature_axis(interface.graph, output))
    if dims_of(pooled)[0] == 1:
        raise UnsupportedError("the contrastive loss needs several pairs, but the batch size is fixed at 1")
    square = b.reduce("ReduceSum", b.Mul(pooled, pooled), [1], keepdims=True)
    first = b.Div(pooled, b.Sqrt(b.Max(square, _LEAST_SQUARE)))
    interface.add_nodes(b)
    second = _on_paired_inputs(interface, data, first, dims_of(output)[batch_axis(data, output)])
    add_note(interface.model, Pairs(_SCALE))
    similarity = b.Gemm(first, second, transB=1, alpha=_SCALE)
    return b.SoftmaxCrossEntropyLoss(similarity, b.arange(b.size(first, 0)))


def _on_paired_inputs(
    interface: Interface, data: Sequence[ir.Value], result: ir.Value, batch: Dim
) -> ir.Value:
    """Adds a twin of each input, and of the nodes that give the result. Both sides share the weights."""
    model, b = interface.model, Builder(interface.opset)
    batches = {batch, *(dims_of(x)[0] for x in data if dims_of(x) and batch_axis(data, x) == 0)}

    def paired(dim: Dim) -> Dim:
        return PAIRED + dim if isinstance(dim, str) and dim not in batches else dim

    stored = {name_of(x): x for x in (*model.graph.inputs, *model.graph.initializers.values())}
    for x in data:
        dims = fact_of(x).dims and list(map(paired, dims_of(x)))
        stored[name_of(x)] = interface.add_input(PAIRED + name_of(x), dtype_of(x), dims)
    patched = list(dict.fromkeys(named_by_eval_patch(model)))
    net = extract(model, [name_of(result), *patched]).graph
    net.inputs[:] = dict.fromkeys([*net.inputs, *net.initializers.values()])
    twin, *others = replay(b, net, [stored[name_of(x)] for x in net.inputs])
    for name, value in zip(patched, others, strict=True):
        if value.producer() is not None:
            interface.claim(PAIRED + name, value)
            value.name = PAIRED + name
    repeat_eval_patch(
        model, {old: name_of(x) for old, x in zip(patched, others, strict=True) if x.name != old}
    )
    interface.add_nodes(b)
    for node in b.nodes:
        for y in (y for each in (node, *inner_nodes(node)) for y in each.outputs):
            dtype, dims = declared(y)
            declare(y, Fact(dtype, dims and list(map(paired, dims))))
        refresh(node, model)
    return twin
