"""Finds dense layers, and among them those whose weights are dequantised from bytes."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import dims_of, static_shape
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs, transposition
from onnx_poolgrad.operators.quantized_product import ALL_ROWS, quantized_product

_BYTES = ir.DataType.INT8, ir.DataType.UINT8


class Dense(NamedTuple):
    """x @ w + bias, with a row of `w` for each output if it is `transposed`."""

    x: ir.Value
    w: ir.Value
    transposed: bool
    bias: ir.Value | None


def dense_layer(node: ir.Node) -> Dense | None:
    """Takes a MatMul or a Gemm."""
    (x, w), given = required_inputs(node, 2), attributes(node)
    is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
    if not is_plain or len(dims_of(w)) != 2 or len(dims_of(x)) < 2:
        return None
    w, order = transposition(w) or (w, [0, 1])
    return Dense(x, w, bool(order[0]) != bool(given.get("transB")), optional_input(node, 2))


def dequantizing_product(b: Builder, node: ir.Node) -> ir.Value | None:
    if (layer := dense_layer(node)) is None or (maker := made_by(layer.w, "DequantizeLinear")) is None:
        return None
    (levels, scales), given = required_inputs(maker, 2), attributes(maker)
    shape, scale_shape = static_shape(levels), static_shape(scales)
    if levels.dtype not in _BYTES or levels.producer() or not shape or 0 in shape or scale_shape is None:
        return None
    block, axis = [ALL_ROWS, shape[1]], given.get("axis", 1)
    if size := given.get("block_size"):
        block = [1, 1]
        block[axis] = size
    elif scale_shape not in ((), (1,)):
        block[axis] = 1
    zeros = optional_input(maker, 2)
    if zeros is None and levels.dtype == ir.DataType.UINT8:
        zeros = b.zeros(b.shape(scales), scales)
    settings = {"columns": shape[1], "block_rows": block[0], "block_columns": block[1]}
    y = quantized_product(b, layer.x, levels, scales, zeros, transposed=layer.transposed, **settings)
    return y if layer.bias is None else b.Add(y, layer.bias)
