"""Finds the stored weight behind a dense or convolutional layer, in floats or quantised."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.autodiff.detaching import is_detach
from onnx_poolgrad.autodiff.fused_nodes import put_definition_in_place
from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import is_float, static_shape
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, op_key, optional_input, tensor_of
from onnx_poolgrad.graph.walking import reads_items

_REARRANGING = traits.CASTS | traits.VIEWS | {"Slice", "Split", "Transpose"}
_FUSED = {(MICROSOFT, op_type) for op_type in ("Attention", "FusedConv", "FusedGemm", "FusedMatMul")}
_PACKED = ("MatMulBnb4", "MatMulNBits")
_ON_FLOATS = (*_PACKED, "DynamicQuantizeMatMul")
_MOST_DECODING_VALUES = 64
_ON_LEVELS = ("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention")


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    weight: ir.Value
    """As stored."""
    sizes: Sequence[int]
    """Of the weight that the stored one stands for."""
    axis: int
    """The axis of `sizes` that holds the outputs."""
    floats: ir.Value
    """The weight in floats if the graph has it, or else the layer's input before any quantisation."""
    end: ir.Node | None = None
    """Where the graph has no such weight, the node that gives the layer's result in floats."""


def stored_source(value: ir.Value | None, also_through: Collection[str] = ()) -> ir.Value | None:
    """The stored tensor whose items a value holds, in whatever order or type."""
    while value is not None and (node := value.producer()) is not None:
        is_passed = node.op_type in _REARRANGING or node.op_type in also_through
        value = optional_input(node, 0) if is_passed else None
    return value if value is not None and value.const_value is not None else None


def view_flips(node: ir.Node) -> bool | None:
    """Whether the node transposes a matrix or hands its input on as it lies; None if it does neither."""
    if node.domain or is_detach(node):
        return None
    if node.op_type == "Transpose" and (shape := node.outputs[0].shape) is not None and len(shape) == 2:
        return list(attributes(node).get("perm", (1, 0))) == [1, 0]
    return False if node.op_type in (*traits.CASTS, "Identity") else None


def before_views(value: ir.Value) -> tuple[ir.Value, bool]:
    """The value that this one is a view of, and whether it is that transposed."""
    flipped = False
    while (node := value.producer()) and (flips := view_flips(node)) is not None and node.inputs[0]:
        value, flipped = node.inputs[0], flipped != flips
    return value, flipped


def readers_past_views(value: ir.Value, flipped: bool = False) -> Iterator[tuple[ir.Node, int, bool]]:
    """Each node that reads a weight's items, at which input, and whether it gets them transposed."""
    for node, index in (use for use in value.uses() if reads_items(*use)):
        if (flips := view_flips(node)) is None:
            yield node, index, flipped
        else:
            yield from readers_past_views(node.outputs[0], flipped != flips)


def code_book(weight: ir.Value) -> list[ir.Value]:
    """The stored tensors from which the graph decodes a weight, the codes first. Else it is empty."""
    found, shape = [weight], static_shape(weight)
    for value in found:
        if (node := value.producer()) is not None:
            found += [x for x in node.inputs if x is not None and x not in found]
        if (
            shape is None
            or len(found) > _MOST_DECODING_VALUES
            or (node is None and not value.is_initializer())
        ):
            return []
    stored = sorted((x for x in found if x.is_initializer()), key=lambda x: -tensor_of(x).size)
    codes = [x for x in stored if dtype_of(x).is_integer() and dtype_of(x).bitwidth <= 16]
    # A mask of flags may prune a weight that is stored in floats.
    if not codes or any(is_float(x) and tensor_of(x).size == math.prod(shape or ()) for x in stored):
        return []
    return [codes[0], *(x for x in stored if x is not codes[0])]


def output_axis(layer: ir.Node, index: int) -> int:
    """The axis of the layer's input `index`, a weight, along which the layer's outputs lie."""
    if layer.op_type in (*traits.CONVOLUTIONS, "FusedConv"):
        return int(layer.op_type == "ConvTranspose")
    return index ^ int(bool(attributes(layer).get("transB" if index else "transA")))


def layers_of(graph: ir.Graph) -> Iterator[Layer]:
    """Those whose weight is a matrix or a filter that the graph itself stores."""
    for node in graph.all_nodes():
        found = [_weight_at(node, index) for index in _weight_inputs(node)]
        if node.op_type in (*_ON_FLOATS, *_ON_LEVELS):
            found.append(_whole_layer(node))
        yield from (x for x in found if x and x.weight.graph is graph and len(x.sizes) >= 2)


def opened(model: ir.Model, layer: Layer) -> ir.Node:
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


def _weight_inputs(node: ir.Node) -> tuple[int, ...]:
    if not node.domain and node.op_type in traits.PRODUCTS:
        return (1,) if node.op_type in traits.CONVOLUTIONS else (1, 0)
    return (1,) if op_key(node) in _FUSED else ()


def _weight_at(node: ir.Node, index: int) -> Layer | None:
    if (operand := optional_input(node, index)) is None:
        return None
    floats, flipped = before_views(operand)
    axis, weight = output_axis(node, index) ^ flipped, stored_source(floats)
    if (maker := floats.producer()) and maker.op_type == "DequantizeLinear":
        weight = _unquantized(maker.inputs[0]) or maker.inputs[0]
    elif maker and weight:  # The layer reads a part of it, or another shape.
        floats, axis = weight, 0
    if maker and (weight is None or weight.const_value is None) and (stored := code_book(floats)):
        return Layer(node, stored[0], static_shape(floats) or (), axis, floats) if is_float(floats) else None
    if weight is None or weight.const_value is None or not is_float(floats):
        return None
    return Layer(node, weight, weight.const_value.shape.numpy(), axis, floats)


def _whole_layer(node: ir.Node) -> Layer | None:
    x = node.inputs[0] if node.op_type in _ON_FLOATS else _unquantized(node.inputs[0])
    weight, end = optional_input(node, 1), node if node.domain else _rescaling(node)
    if x is None or end is None or weight is None or weight.const_value is None:
        return None
    given, is_convolution = attributes(node), node.op_type == "ConvInteger"
    sizes = (given["K"], given["N"]) if node.op_type in _PACKED else weight.const_value.shape.numpy()
    if given.get("group", 1) != 1 or not given.get("transB", 1) or (len(sizes) != 2 and not is_convolution):
        return None
    return Layer(node, weight, sizes, int(not is_convolution), x, end)


def _rescaling(node: ir.Node) -> ir.Node | None:
    """The Mul that follows the Cast of an integer product, perhaps after the Add of a bias."""
    for op_type in ("Add", "Cast", "Mul"):
        readers = node.outputs[0].consumers()
        if len(readers) == 1 and readers[0].op_type == op_type:
            node = readers[0]
        elif op_type != "Add":
            return None
    return node
