"""Output types and shapes of onnxruntime's fused and quantised operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import Dim, Fact, input_fact
from onnx_poolgrad.graph.nodes import OpKey, attributes, optional_input

_FLOAT = ir.DataType.FLOAT


def _size(node: ir.Node, index: int, axis: int) -> Dim:
    dims = input_fact(node, index).dims
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None


def _share(size: Dim, numerator: int, denominator: int) -> Dim:
    return size * numerator // denominator if isinstance(size, int) and denominator else None


def _with_width(node: ir.Node, dtype: ir.DataType | None, width: Dim) -> Fact:
    dims = input_fact(node, 0).dims
    return Fact(dtype, [*dims[:-1], width] if dims else None)


def _simplified_norm(node: ir.Node) -> list[Fact]:
    x, axis = input_fact(node, 0), attributes(node).get("axis", -1)
    reduced = x.dims and [*x.dims[:axis], *[1] * len(x.dims[axis:])]
    return [Fact(input_fact(node, 1).dtype, x.dims), Fact(_FLOAT, reduced)]


def _skip_norm(node: ir.Node) -> list[Fact]:
    statistic = _with_width(node, _FLOAT, 1)
    return [input_fact(node, 0), statistic, statistic, input_fact(node, 0)]


def _embedding_norm(node: ir.Node) -> list[Fact]:
    dtype = _FLOAT if node.op_type.startswith("Q") else input_fact(node, 2).dtype
    y = Fact(dtype, [_size(node, 0, 0), _size(node, 0, 1), _size(node, 2, 1)])
    return [y, Fact(ir.DataType.INT32, [_size(node, 0, 0)]), y]


def _attention(node: ir.Node) -> list[Fact]:
    dtype = input_fact(node, 2 if node.op_type == "QAttention" else 0).dtype
    widths, heads = attributes(node).get("qkv_hidden_sizes"), attributes(node).get("num_heads", 0)
    width = widths[-1] if widths else _share(_size(node, 1, 1), 1, 3)
    present = Fact(dtype, [2, _size(node, 0, 0), heads, None, _share(width, 1, heads)])
    return [Fact(dtype, [_size(node, 0, 0), _size(node, 0, 1), width]), present]


def _attention_of_three(node: ir.Node) -> list[Fact]:
    dtype, heads = input_fact(node, 0).dtype, attributes(node).get("num_heads", 0)
    shared, batch = attributes(node).get("kv_num_heads", heads), _size(node, 0, 0)

    def head_size(index: int) -> Dim:
        if optional_input(node, index) is None:
            return _share(_size(node, 0, 2), 1, heads + 2 * shared) if "Group" in node.op_type else None
        return _size(node, index, 3) or _share(_size(node, index, 2), 1, shared)

    present = [Fact(dtype, [batch, shared, None, head_size(index)]) for index in (1, 2)]
    return [Fact(dtype, [batch, _size(node, 0, 1), _share(head_size(2), heads, 1)]), *present]


def _product(node: ir.Node) -> list[Fact]:
    """Of two tensors, either of which may be transposed, or quantised."""
    given, shapes = attributes(node), []
    dtype = input_fact(node, 2 if node.op_type == "MatMulIntegerToFloat" else 0).dtype
    for index, side in enumerate("AB"):
        dims = list(input_fact(node, index).dims or ())
        if len(dims) < 2:
            return [Fact(dtype)]
        if given.get(f"transBatch{side}"):
            dims = [*dims[1:-1], dims[0], dims[-1]]
        shapes.append([*dims[:-2], dims[-1], dims[-2]] if given.get(f"trans{side}") else dims)
    rank = max(map(len, shapes))
    left, right = ([*[1] * (rank - len(dims)), *dims] for dims in shapes)
    batch = [a if b in (1, a) else b if a == 1 else None for a, b in zip(left[:-2], right, strict=False)]
    return [Fact(dtype, [*batch, left[-2], right[-1]])]


def _packed_product(node: ir.Node) -> list[Fact]:
    given = attributes(node)
    return [_with_width(node, input_fact(node, 0).dtype, given.get("N" if given.get("transB", 1) else "K"))]


def _quantized_gather(node: ir.Node) -> list[Fact]:
    table, indices, dtype = input_fact(node, 0), input_fact(node, 1).dims, input_fact(node, 2).dtype
    if not table.dims or indices is None:
        return [Fact(dtype)]
    given, dims = attributes(node), list(table.dims)
    if table.dtype == ir.DataType.UINT8:
        dims[-1] = _share(dims[-1], 8, given.get("bits", 4))
    axis = given.get("gather_axis", 0) % len(dims)
    return [Fact(dtype, [*dims[:axis], *indices, *dims[axis + 1 :]])]


def _retyped(index: int, default: ir.DataType | None) -> Callable[[ir.Node], list[Fact]]:
    return lambda node: [Fact(input_fact(node, index).dtype or default, input_fact(node, 0).dims)]


FUSED_SHAPES: dict[OpKey, Callable[[ir.Node], Sequence[Fact]]] = {
    ("", "SimplifiedLayerNormalization"): _simplified_norm,
    **{
        (MICROSOFT, op_type): rule
        for op_types, rule in (
            (("Attention", "QAttention"), _attention),
            (("DequantizeLinear",), _retyped(1, None)),
            (("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _product),
            (("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding_norm),
            (("FusedGemm", "FusedMatMul", "TransposeMatMul"), _product),
            (("GatherBlockQuantized",), _quantized_gather),
            (("GroupQueryAttention", "MultiHeadAttention"), _attention_of_three),
            (("MatMulBnb4", "MatMulNBits"), _packed_product),
            (("QuantizeLinear",), _retyped(2, ir.DataType.UINT8)),
            (("RotaryEmbedding",), _retyped(0, None)),
            (("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
        )
        for op_type in op_types
    },
}
