"""Finds the layers whose weights are quantised, and the floats that go in and come out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.autodiff.fused_nodes import put_definition_in_place
from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.layers import output_axis, view_flips, weight_inputs
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, optional_input

_PACKED = ("MatMulBnb4", "MatMulNBits")
_ON_FLOATS = (*_PACKED, "DynamicQuantizeMatMul")
_ON_LEVELS = ("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention")


@dataclass(frozen=True)
class QuantizedLayer:
    node: ir.Node
    weight: ir.Value
    """As stored."""
    sizes: Sequence[int]
    """Of the weight that the stored one stands for."""
    axis: int
    """The axis of `sizes` that holds the outputs."""
    floats: ir.Value
    """The dequantised weight if the graph has it, or else the layer's input before any quantisation."""
    end: ir.Node | None = None
    """Where the graph has no dequantised weight, the node that gives the layer's result in floats."""


def quantized_layers(graph: ir.Graph) -> Iterator[QuantizedLayer]:
    for node in graph:
        if node.op_type == "DequantizeLinear":
            yield from _readers(node)
        elif node.op_type in (*_ON_FLOATS, *_ON_LEVELS) and (layer := _whole_layer(node)):
            yield layer


def opened(model: ir.Model, layer: QuantizedLayer) -> ir.Node:
    """The layer's end. A QAttention is spelt out first, since its product ends inside it."""
    end, others = layer.end, set(layer.weight.consumers())
    if layer.node.op_type == "QAttention" and (definition := RULES[op_key(layer.node)].expansion):
        put_definition_in_place(model, layer.node, definition, set())
        end = next((_rescaling(node) for node in layer.weight.consumers() if node not in others), None)
    if end is None:
        raise UnsupportedError(f"{describe(layer.node)} has a form that cannot take an adapter")
    return end


def _unquantized(levels: ir.Value | None) -> ir.Value | None:
    maker = levels and levels.producer()
    return maker.inputs[0] if maker and maker.op_type.endswith("QuantizeLinear") else None


def _readers(dequantizer: ir.Node) -> Iterator[QuantizedLayer]:
    weight = _unquantized(dequantizer.inputs[0]) or dequantizer.inputs[0]
    if weight is None or weight.const_value is None or len(sizes := weight.const_value.shape.numpy()) < 2:
        return
    views = [(dequantizer.outputs[0], False)]
    for view, flipped in views:
        for reader, index in view.uses():
            if (flips := view_flips(reader)) is not None:
                views.append((reader.outputs[0], flipped != flips))
            elif index in weight_inputs(reader):
                yield QuantizedLayer(reader, weight, sizes, output_axis(reader, index) ^ flipped, views[0][0])


def _whole_layer(node: ir.Node) -> QuantizedLayer | None:
    x = node.inputs[0] if node.op_type in _ON_FLOATS else _unquantized(node.inputs[0])
    weight, end = optional_input(node, 1), node if node.domain else _rescaling(node)
    if x is None or end is None or weight is None or weight.const_value is None:
        return None
    given, is_convolution = attributes(node), node.op_type == "ConvInteger"
    sizes = (given["K"], given["N"]) if node.op_type in _PACKED else weight.const_value.shape.numpy()
    if given.get("group", 1) != 1 or not given.get("transB", 1) or (len(sizes) != 2 and not is_convolution):
        return None
    return QuantizedLayer(node, weight, sizes, int(not is_convolution), x, end)


def _rescaling(node: ir.Node) -> ir.Node | None:
    """The Mul that follows the Cast of an integer product, perhaps after the Add of a bias."""
    for op_type in ("Add", "Cast", "Mul"):
        readers = node.outputs[0].consumers()
        if len(readers) == 1 and readers[0].op_type == op_type:
            node = readers[0]
        elif op_type != "Add":
            return None
    return node
