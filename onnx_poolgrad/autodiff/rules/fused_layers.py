"""The norms, embeddings and products that onnxruntime's optimisers write."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Forward
from onnx_poolgrad.autodiff.rules.common import plus, scaled
from onnx_poolgrad.autodiff.rules.composite import fused
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.attention import by_heads, heads_joined, rotated
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.experimental import EXPERIMENTAL
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import rank_of

_BERT_EPSILON = 1e-12
_INT32 = ir.DataType.INT32
_ACTIVATION_SETTINGS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}


def rms_norm(b: Builder, x: ir.Value, scale: ir.Value, epsilon: float, axis: int = -1) -> list[ir.Value]:
    """The result, and the root by which it was divided."""
    wide, axes = b.widened(x), range(axis % rank_of(x), rank_of(x))
    root = b.Sqrt(b.Add(b.reduce("ReduceMean", b.Mul(wide, wide), axes, keepdims=True), epsilon))
    return [b.Mul(b.cast_like(b.Div(wide, root), scale), scale), root]


def _layer_norm(b: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float) -> ir.Value:
    if b.opset >= 17:
        return b.LayerNormalization(x, scale, bias, epsilon=epsilon)
    centred = b.Sub(x, b.reduce("ReduceMean", x, [-1], keepdims=True))
    return plus(b, rms_norm(b, centred, scale, epsilon)[0], bias)


@fused("SimplifiedLayerNormalization", domain="", inputs=2, attributes=("axis", "epsilon", "stash_type"))
def _simplified_norm(b: Builder, n: Forward) -> list[ir.Value]:
    y, root = rms_norm(b, n.x, n.input(1), n.attributes.get("epsilon", 1e-5), n.attributes.get("axis", -1))
    return [y, b.Reciprocal(root)]


@fused("SkipLayerNormalization", inputs=5, attributes=["epsilon"])
@fused("SkipSimplifiedLayerNormalization", inputs=4, attributes=["epsilon"])
def _skip_norm(b: Builder, n: Forward) -> list[ir.Value | None]:
    is_rms, epsilon = "Simplified" in n.node.op_type, n.attributes.get("epsilon", _BERT_EPSILON)
    total = b.shaped_like(b.Add(plus(b, n.x, n.optional(3 if is_rms else 4)), n.input(1)), n.x)
    if is_rms:
        return [rms_norm(b, total, n.input(2), epsilon)[0], None, None, total]
    return [_layer_norm(b, total, n.input(2), n.optional(3), epsilon), None, None, total]


@fused("EmbedLayerNormalization", inputs=9, attributes=("epsilon", "mask_index_type"))
def _embedding_norm(b: Builder, n: Forward) -> list[ir.Value]:
    batch, length = b.sizes(n.x, 2)
    words, mask = b.Gather(n.input(2), n.x), n.optional(7)
    places = b.Gather(n.input(3), n.optional(8) or b.arange(length))
    total = b.shaped_like(b.Add(words, places), words)
    if n.optional(1) is not None:
        total = b.shaped_like(b.Add(total, b.Gather(n.input(4), n.input(1))), words)
    if mask is None:
        lengths = b.Expand(b.constant(0, _INT32), [batch])
    else:
        lengths = b.reduce("ReduceSum", b.cast(b.Equal(mask, 1), _INT32), [1])
    epsilon = n.attributes.get("epsilon", _BERT_EPSILON)
    return [_layer_norm(b, total, n.input(5), n.input(6), epsilon), lengths, total]


@fused("SwiGLU", domain="", inputs=2, attributes=["alpha"])
def _gated_swish(b: Builder, n: Forward) -> list[ir.Value]:
    """ONNX defines it by Swish, which onnxruntime lacks at the opsets that have SwiGLU."""
    return [b.Mul(b.Mul(n.x, b.Sigmoid(scaled(b, n.x, n.attributes.get("alpha", 1)))), n.input(1))]


@fused(
    "RotaryEmbedding",
    inputs=4,
    attributes=("interleaved", "num_heads", "rotary_embedding_dim", "scale"),
    settings=[2, 3],
)
def _rotary(b: Builder, n: Forward) -> list[ir.Value]:
    if n.attributes.get("scale", 1) != 1:
        raise UnsupportedError("it has a rule only with the scale 1")
    x, places, tables = n.x, n.input(1), [n.input(2), n.input(3)]
    if turned := n.attributes.get("rotary_embedding_dim"):
        if turned % 2:
            raise UnsupportedError("its rotary_embedding_dim is odd")
        tables = [_in_rows_of(b, table, turned // 2) for table in tables]
    if rank_of(x) == 3:
        heads = n.attributes.get("num_heads") if turned else b.size(x, 2) // (2 * b.size(tables[0], 1))
        if heads in (None, 0):
            raise ModelError("it has rotary_embedding_dim, so it needs num_heads")
        x = by_heads(b, x, heads)
    if rank_of(places) < 2:
        places = b.Add(places, b.arange(b.size(x, 2)))
    y = rotated(b, x, [b.Gather(table, places) for table in tables], n.attributes.get("interleaved") == 1)
    return [y if x is n.x else heads_joined(b, y)]


def _in_rows_of(b: Builder, table: ir.Value, width: int) -> ir.Value:
    """onnxruntime steps through a table by the number of pairs that it turns, even if the rows are wider."""
    rows, columns = b.sizes(table, 2)
    if columns == width:
        return table
    return b.reshape(b.Slice(b.Reshape(table, [-1]), [0], [rows * width]), [rows, width])


@fused(
    "FusedMatMul",
    "TransposeMatMul",
    inputs=2,
    attributes=("alpha", "transA", "transB", "transBatchA", "transBatchB"),
)
def transposing_product(b: Builder, n: Forward) -> list[ir.Value]:
    is_plain = not n.attributes.get("transBatchA") and not n.attributes.get("transBatchB")
    if is_plain and n.attributes.get("transA") and all(len(dims_of(x)) == 2 for x in n.inputs):
        return [b.Gemm(*n.inputs, **{name: n.attributes.get(name) for name in _GEMM})]
    return [scaled(b, b.MatMul(*(_arranged(b, n, side) for side in (0, 1))), n.attributes.get("alpha", 1))]


def _arranged(b: Builder, n: Forward, side: int) -> ir.Value:
    x = n.input(side)
    flips, flips_batch = (n.attributes.get(kind + "AB"[side]) for kind in ("trans", "transBatch"))
    order = list(range(rank_of(x))) if flips or flips_batch else []
    if flips_batch:
        order = [*order[1:-1], 0, order[-1]]
    if flips:
        order[-2:] = order[-2:][::-1]
    return x if order == sorted(order) else b.Transpose(x, perm=order)


def _activated(b: Builder, n: Forward, x: ir.Value, settings: list[Any]) -> list[ir.Value]:
    name = n.attributes.get("activation")
    if name == "Clip":
        return [b.Clip(x, *settings)]
    if name and name not in _ACTIVATION_SETTINGS:
        raise UnsupportedError(f"its activation {name} has no rule")
    if not name:
        return [x]
    given = dict(zip(_ACTIVATION_SETTINGS[name], settings, strict=False))
    return [EXPERIMENTAL[name](b, x, **given) if name in EXPERIMENTAL else b.op(name, x, **given)]


_GEMM = ("alpha", "beta", "transA", "transB")
_CONV = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


@fused(
    "FusedGemm",
    inputs=3,
    attributes=(*_GEMM, "activation", "activation_alpha", "activation_beta", "activation_gamma"),
)
def _gemm_and_activation(b: Builder, n: Forward) -> list[ir.Value]:
    y = b.Gemm(*n.inputs, **{name: n.attributes.get(name) for name in _GEMM})
    names = _ACTIVATION_SETTINGS.get(n.attributes.get("activation", ""), ())
    return _activated(b, n, y, [n.attributes.get(f"activation_{name}") for name in names])


@fused("FusedConv", inputs=4, attributes=(*_CONV, "activation", "activation_params"))
def _convolution_and_activation(b: Builder, n: Forward) -> list[ir.Value]:
    y = b.Conv(*n.inputs[:3], **{name: n.attributes.get(name) for name in _CONV})
    return _activated(b, n, plus(b, y, n.optional(3)), list(n.attributes.get("activation_params", ())))
