"""onnxruntime's GatherBlockQuantized in standard operators."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.operators.quantized_product import dequantized


def looked_up_rows(b: Builder, node: ir.Node) -> ir.Value:
    (table, indices, scales), zeros, given = (
        required_inputs(node, 3),
        optional_input(node, 3),
        attributes(node),
    )
    block, axis, blocked = (
        given.get("block_size", 128),
        given.get("gather_axis", 0),
        given.get("quantize_axis", 1),
    )
    if table.dtype != ir.DataType.UINT8:  # Gather takes no 4-bit type.
        return b.Gather(
            b.DequantizeLinear(table, scales, zeros, axis=blocked, block_size=block), indices, axis=axis
        )
    if table.shape is None or len(table.shape) != 2 or axis:
        raise UnsupportedError("it has a standard form only for the rows of a matrix")
    (count, width), bits, flat = table.shape.numpy(), given.get("bits", 4), b.Reshape(indices, [-1])

    def rows(x: ir.Value) -> ir.Value:
        return b.Gather(b.Reshape(x, [count, -1]), flat)

    factors, columns = b.widened(rows(scales)), width * 8 // bits
    stored = rows(table), factors, b.absent(factors) if zeros is None else rows(zeros), b.absent(factors)
    y = dequantized(b, stored, {"bits": bits, "columns": columns, "block_columns": block})
    return b.cast_like(b.reshape(y, [*b.sizes(indices), columns]), scales)
