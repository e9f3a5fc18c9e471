"""Moves the averages of the weights in place, as the step graph's last nodes do."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.export.recipe.averages import moved_average
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.recipe import EMA_RATE
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.trainer.state_values import Kind

_OPSET, _IR_VERSION = 17, 8


def averaging_graph(weights: Mapping[str, str], kinds: Mapping[str, Kind], has_kernel: bool) -> ir.Model:
    """`weights` names the tensor that each average follows."""
    b, rate = Builder(_OPSET, "average"), _input(EMA_RATE, (ir.DataType.FLOAT, ()))
    pairs = [[_input(name, kinds[name]) for name in pair] for pair in weights.items()]
    if has_kernel and all(average.dtype == ir.DataType.FLOAT for average, _ in pairs):
        # A step of SGD by the gradient -weight, with a weight decay of 1, takes one pass over the memory.
        rest = [b.absent(rate), rate, b.constant(0.0), b.constant(1.0)]
        ports = [b.constant(True), b.constant(-1.0), *(x for pair in pairs for x in (*pair, *rest))]
        b.nodes.append(node := ir.Node(DOMAIN, "SgdUpdates", ports, num_outputs=2 * len(pairs)))
        results = list(node.outputs[::2])
    else:
        results = [moved_average(b, average, weight, rate) for average, weight in pairs]
    for result, (average, _) in zip(results, pairs, strict=True):
        result.name, result.type, result.shape = f"{average.name}{NEXT_SUFFIX}", average.type, average.shape
    inputs, opsets = [rate, *(x for pair in pairs for x in pair)], {node.domain: 1 for node in b.nodes}
    graph = ir.Graph(inputs, results, nodes=b.nodes, name="averages", opset_imports=opsets | {"": _OPSET})
    settle_names(graph)
    return ir.Model(graph, ir_version=_IR_VERSION)


def _input(name: str, kind: Kind) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(kind[0]), shape=ir.Shape(kind[1]))
