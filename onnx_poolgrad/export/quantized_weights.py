"""Keeps frozen quantised weights small while a step runs.

Left alone, a runtime dequantises them as it loads the graph, or all at the start of a step, and keeps each
copy for the backward pass. So each reader gets a copy of its own, which waits for the reader's other operand.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.quantized import is_level_type
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import needed_for
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import label, subgraphs
from onnx_poolgrad.graph.waiting import delayed, ordering_token


def dequantize_late(model: ir.Model, trained: Collection[ir.Value]) -> None:
    """Takes an inferred, sorted graph with its backward pass. What it leaves unread stays in the graph."""
    graph = model.graph
    fixed = {None, *graph.initializers.values()} - set(trained)
    packed = {value for value in fixed if value is not None and _is_packed(value)}
    if not packed:
        return
    unpacking: list[ir.Node] = []
    unpacked: set[ir.Value] = set()
    places: dict[ir.Node | None, int] = {None: -1}
    for place, node in enumerate(list(graph)):
        places[node] = place
        if fixed.issuperset(node.inputs) and not subgraphs(node) and not is_random(node):
            fixed.update(node.outputs)
            if any(x in packed or x in unpacked for x in node.inputs):
                unpacking.append(node)
                unpacked.update(node.outputs)
            continue
        operands = [x for x in node.inputs if x is not None and x not in fixed and x.shape]
        for index, value in enumerate(node.inputs):
            if value in unpacked and value is not None and operands:
                b = Builder(model.opset_imports[""], stem(node) or label(node))
                # A gradient's x_shape is at hand from the forward pass on.
                latest = max(operands, key=lambda x: (x.dtype != ir.DataType.INT64, places[x.producer()]))
                node.replace_input_with(
                    index, _copy(b, needed_for(unpacking, [value]), packed, latest)[value]
                )
                graph.insert_before(node, b.nodes)


def _is_packed(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or not is_level_type(tensor.dtype):
        return False
    return tensor.dtype.bitwidth < 32 and tensor.size > known_values.LARGEST_TRACKED


def _copy(
    b: Builder, nodes: list[ir.Node], packed: Collection[ir.Value], awaited: ir.Value
) -> dict[ir.Value | None, ir.Value]:
    token = ordering_token(b, awaited)
    copies: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        inputs = [copies.get(x, x) for x in node.inputs]
        # Not every runtime reshapes 4-bit types, so there the scale does the waiting.
        stored = (
            [1] if node.op_type == "DequantizeLinear" else [i for i, x in enumerate(inputs) if x in packed]
        )
        inputs = [delayed(b, x, token) if x and index in stored else x for index, x in enumerate(inputs)]
        made = b.copy(node, *inputs)
        copies |= {old: b.shaped_like(new, old) for old, new in zip(node.outputs, made, strict=True)}
    return copies
