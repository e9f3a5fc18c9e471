"""The operators that are not in XLA's table, in others that are. Most of these forms exist for other uses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.batch_norms import batch_norm_in_training
from onnx_poolgrad.autodiff.registry import DEFINITIONS, Forward
from onnx_poolgrad.autodiff.rules.activations import smooth_activation
from onnx_poolgrad.autodiff.rules.indexing import cache_places
from onnx_poolgrad.autodiff.rules.quantization import centred, real, spread
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import Form, Replacement, Rule, as_rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import (
    OpKey,
    attributes,
    dtype_of,
    op_key,
    optional_input,
    rank_of,
    required_inputs,
)
from onnx_poolgrad.graph.opsets import has_definition, spell_out
from onnx_poolgrad.operators.draws import DRAWS
from onnx_poolgrad.operators.stock_norms import Norm, layer_norm, like
from onnx_poolgrad.rewrites.lower.devices.substitutes import substitute
from onnx_poolgrad.rewrites.lower.half_types import in_float32
from onnx_poolgrad.rewrites.lower.quantized_tables import looked_up_rows

_FLOAT, _INT64, _ML = ir.DataType.FLOAT, ir.DataType.INT64, "ai.onnx.ml"
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPED_BY_THEIR_INPUTS = ("CastLike", "DequantizeLinear", "SequenceMap")
_SUBSTITUTED = ("Col2Im", "IsInf", "LRN", "Mean", "OneHot", "SpaceToDepth")


def _defined(b: Builder, node: ir.Node) -> Replacement:
    pairs = zip(DEFINITIONS[op_key(node)](b, Forward(node)), node.outputs, strict=False)
    return [new and (b.cast(new, old.dtype) if old.dtype else new) for new, old in pairs]


def _activation(b: Builder, node: ir.Node) -> ir.Value:
    (x,), bias = required_inputs(node, 1), optional_input(node, 1)
    x = x if bias is None else b.Add(x, bias)
    return b.op("Activation", x, b.absent(x), domain=DOMAIN, **smooth_activation(node))


def _channel_norm(b: Builder, node: ir.Node) -> Replacement:
    if attributes(node).get("training_mode"):
        return batch_norm_in_training(b, node)
    return like(b, Norm.of(b, node).forward(b)[0], required_inputs(node, 1)[0])


def _layer_norm(b: Builder, node: ir.Node) -> Replacement:
    return [b.cast_like(new, old) for new, old in zip(layer_norm(b, node), node.outputs, strict=False)]


def _global_lp_pool(b: Builder, x: ir.Value, *, p: int = 2) -> ir.Value:
    sums = b.reduce("ReduceSum", b.Pow(b.Abs(b.widened(x)), float(p)), range(2, rank_of(x)), keepdims=True)
    return b.cast_like(b.Pow(sums, b.constant_like(1 / p, sums)), x)


def _lp_norm(b: Builder, x: ir.Value, *, axis: int = -1, p: int = 2) -> ir.Value:
    norm = b.reduce(f"ReduceL{p}", x, [axis], keepdims=True)
    return b.Where(b.Equal(norm, 0), 0, b.Div(x, norm))


def _affine_grid(b: Builder, theta: ir.Value, size: ir.Value, *, align_corners: int = 0) -> ir.Value | None:
    """ONNX's own body fails on a batch of one."""
    if (sizes := constant_list(size)) is None:
        return None
    counts, wide = sizes[2:], b.widened(theta)
    columns = [b.constant_like(1, wide)]
    for axis, count in enumerate(counts):
        steps = b.Sub(b.Mul(b.cast_like(b.arange(count), wide), 2), count - 1)
        places = b.Div(steps, max(count - 1, 1) if align_corners else count)
        places = b.Sub(places, 1) if align_corners and count == 1 else places
        columns.append(b.reshape(places, [count, *[1] * (len(counts) - 1 - axis)]))
    cells = b.Concat(*(b.Reshape(b.Expand(x, counts), [-1, 1]) for x in reversed(columns)), axis=1)
    grid = b.MatMul(cells, b.Transpose(wide, perm=[0, 2, 1]))
    return b.cast_like(b.reshape(grid, [b.size(theta, 0), *counts, len(counts)]), theta)


def _unpool(b: Builder, node: ir.Node) -> ir.Value:
    (x, indices), given, shape = required_inputs(node, 2), attributes(node), optional_input(node, 2)
    sizes, rank = b.sizes(x), rank_of(x) - 2
    strides, pads = given.get("strides", [1] * rank), given.get("pads", [0] * 2 * rank)
    for axis, kernel in enumerate(given["kernel_shape"]):
        sizes[2 + axis] = (sizes[2 + axis] - 1) * strides[axis] + kernel - pads[axis] - pads[rank + axis]
    zeros = b.zeros(shape or sizes, x)
    return b.reshape(b.ScatterElements(*(b.Reshape(v, [-1]) for v in (zeros, indices, x))), b.shape(zeros))


def _cache_update(b: Builder, node: ir.Node) -> ir.Value:
    cache, update = required_inputs(node, 2)
    places, axis = cache_places(b, Forward(node), wraps=attributes(node).get("mode") == "circular")
    return b.ScatterElements(cache, places, update, axis=axis)


def _drawn(b: Builder, node: ir.Node) -> Replacement | None:
    if not is_random(node):
        return substitute(b, node)
    seed = attributes(node).get("seed", 0)
    return DRAWS[node.op_type](b, node, lambda shape: b.op("Uniform", shape, domain=DOMAIN, seed=int(seed)))


def _levels(
    b: Builder, steps: ir.Value, zero: ir.Value | None, dtype: ir.DataType, saturate: int | None = None
) -> ir.Value:
    steps = b.Round(steps) if dtype.is_integer() else steps
    steps = steps if zero is None else b.Add(steps, zero)
    if dtype.is_integer():
        return b.cast(b.Clip(steps, float(dtype.min), float(dtype.max)), dtype)
    return b.Cast(steps, to=int(dtype), saturate=saturate)


def _level_type(node: ir.Node, zero: ir.Value | None) -> ir.DataType:
    return ir.DataType(
        attributes(node).get("output_dtype") or (dtype_of(zero) if zero else ir.DataType.UINT8)
    )


def _quantize(b: Builder, node: ir.Node) -> ir.Value:
    (x, scale), zero, given = required_inputs(node, 2), optional_input(node, 2), attributes(node)
    layout = given.get("axis", 1), given.get("block_size", 0)
    steps = b.Div(b.cast(x, _FLOAT), spread(b, scale, x, *layout))
    return _levels(
        b, steps, zero and spread(b, zero, x, *layout), _level_type(node, zero), given.get("saturate")
    )


def _dequantize(b: Builder, node: ir.Node) -> ir.Value:
    given = attributes(node)
    y = real(b, node.inputs, given.get("axis", 1), given.get("block_size", 0))
    return b.cast(y, ir.DataType(given.get("output_dtype") or dtype_of(required_inputs(node, 2)[1])))


def _quantize_to_own_range(b: Builder, x: ir.Value) -> Replacement:
    """ONNX's own body gives NaN if all is zero."""
    low, high = b.Min(b.ReduceMin(x, keepdims=0), 0), b.Max(b.ReduceMax(x, keepdims=0), 0)
    scale = b.Where(b.Equal(low, high), 1, b.Div(b.Sub(high, low), 255))
    zero = _levels(b, b.Div(b.Neg(low), scale), None, ir.DataType.UINT8)
    return b.QuantizeLinear(x, scale, zero), scale, zero


def _requantized(b: Builder, node: ir.Node) -> ir.Value:
    """QLinearMatMul or QLinearConv."""
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = required_inputs(node, 8)
    if node.op_type == "QLinearConv":
        bias, axes = optional_input(node, 8), (1, 1)
        factors = centred(b, x, x_zero, 1), centred(b, w, w_zero, 0)
        sums = b.Conv(*factors, bias and b.cast(bias, _FLOAT), **attributes(node))
    else:
        sums, axes = b.MatMul(centred(b, x, x_zero, -2), centred(b, w, w_zero, -1)), (-2, -1)
    step = b.Div(b.Mul(spread(b, x_scale, x, axes[0]), spread(b, w_scale, x, axes[1])), b.cast(scale, _FLOAT))
    return _levels(b, b.Mul(sums, step), b.cast(zero, _FLOAT), dtype_of(zero))


def _quantized_rows(b: Builder, node: ir.Node) -> ir.Value:
    """GatherBlockQuantized. Only the rows that it picks are dequantised."""
    (table, indices, scales), zeros, given = (
        required_inputs(node, 3),
        optional_input(node, 3),
        attributes(node),
    )
    axis, blocked = (
        given.get(f"{x}_axis", default) % rank_of(table) for x, default in (("gather", 0), ("quantize", 1))
    )
    block, flat = given.get("block_size", 128), b.Reshape(indices, [-1])
    if table.dtype == ir.DataType.UINT8:
        return looked_up_rows(b, node)
    blocks = b.Div(b.Mod(b.cast(flat, _INT64), b.size(table, axis)), block) if axis == blocked else flat
    rows = [
        x and b.Gather(b.cast(x, _FLOAT), at, axis=axis)
        for x, at in ((table, flat), (scales, blocks), (zeros, blocks))
    ]
    y, sizes = real(b, rows, blocked, 1 if axis == blocked else block), b.sizes(table)
    return b.cast_like(b.reshape(y, [*sizes[:axis], *b.sizes(indices), *sizes[axis + 1 :]]), scales)


def _quantized_embedding(b: Builder, node: ir.Node) -> Replacement:
    """QEmbedLayerNormalization has a scale and a zero point for each of its five tensors."""
    inputs = [*node.inputs, *[None] * 18]
    tensors = [inputs[i] and real(b, [inputs[i], inputs[i + 6], inputs[i + 11]], -1) for i in range(2, 7)]
    operands = *inputs[:2], *tensors, inputs[7]
    return b.multi("EmbedLayerNormalization", *operands, outputs=2, domain=MICROSOFT, **attributes(node))


def _scaler(
    b: Builder, x: ir.Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)
) -> ir.Value:
    x = x if x.dtype == ir.DataType.DOUBLE else b.cast(x, _FLOAT)
    return b.cast(b.Mul(b.Sub(x, list(offset)), list(scale)), _FLOAT)


def _imputer(b: Builder, x: ir.Value, **given: Any) -> ir.Value:
    kind = "int64" if dtype_of(x).is_integer() else "float"
    missing, values = given.get(f"replaced_value_{kind}", 0), given[f"imputed_value_{kind}s"]
    is_missing = b.IsNaN(x) if math.isnan(missing) else b.Equal(x, missing)
    return b.Where(is_missing, list(values if len(values) == b.size(x, -1) else values[:1]), x)


def _normalizer(b: Builder, x: ir.Value, *, norm: str = "MAX") -> ir.Value:
    x = b.cast(x, _FLOAT)
    size = b.reduce("ReduceMax" if norm == "MAX" else f"Reduce{norm}", x, [-1], keepdims=True)
    return b.Where(b.Equal(size, 0), x, b.Div(x, size))


def _one_hot_encoder(b: Builder, x: ir.Value, *, cats_int64s: Sequence[int], zeros: int = 1) -> ir.Value:
    is_hot = b.Equal(b.Unsqueeze(b.cast(x, _INT64), [-1]), list(cats_int64s))
    y = b.cast(is_hot, _FLOAT)
    if zeros:
        return y
    count = b.cast(b.Greater(b.ReduceSum(b.Sub(1, b.reduce("ReduceMax", y, [-1]))), 0), _INT64)
    one = b.op("Check", b.constant(1.0), b.Add(count, 1), domain=DOMAIN, complaint="a category is unknown")
    return b.Mul(y, one)


def _label_encoder(b: Builder, node: ir.Node) -> ir.Value:
    (x,), given, dtype = required_inputs(node, 1), attributes(node), dtype_of(node.outputs[0])
    found = {
        name.partition("_")[0]: np.array(v.numpy() if "tensor" in name else v) for name, v in given.items()
    }
    keys, x = b.constant(found["keys"], dtype_of(x)), b.Unsqueeze(x, [-1])
    matches = (
        b.Equal(x, keys)
        if dtype_of(x).is_integer()
        else b.Or(b.Equal(x, keys), b.And(b.IsNaN(x), b.IsNaN(keys)))
    )
    kind = "int64" if dtype.is_integer() else "float"
    default = (
        given["default_tensor"].numpy()
        if "default_tensor" in given
        else given.get(f"default_{kind}", -1 * dtype.is_integer())
    )
    numbers = b.Where(matches, b.arange(len(found["keys"])), len(found["keys"]))
    return b.Gather(
        b.constant(np.append(found["values"], default), dtype), b.reduce("ReduceMin", numbers, [-1])
    )


def _feature_vectorizer(b: Builder, *parts: ir.Value, inputdimensions: Sequence[int]) -> ir.Value:
    rows = [b.Flatten(b.cast(x, _FLOAT), axis=int(rank_of(x) > 1)) for x in parts]
    pairs = zip(rows, inputdimensions, strict=True)
    return b.Concat(*(b.Pad(x, [0, 0, 0, width - b.size(x, 1)]) for x, width in pairs), axis=1)


def _in(domain: str, **forms: Form) -> dict[OpKey, Rule]:
    return {(domain, op_type): as_rule(form) for op_type, form in forms.items()}


_QUANTIZERS = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
_FORMS: dict[OpKey, Rule] = {
    # Later entries replace those that leave the rounding out.
    **dict.fromkeys(DEFINITIONS, _defined),
    **_in(
        "",
        **dict.fromkeys(_SUBSTITUTED, substitute),
        **dict.fromkeys(DRAWS, _drawn),
        **dict.fromkeys(("BatchNormalization", "GroupNormalization"), _channel_norm),
        **dict.fromkeys(("InstanceNormalization", "LayerNormalization", "RMSNormalization"), _layer_norm),
        **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _requantized),
        **_QUANTIZERS,
        AffineGrid=_affine_grid,
        CastLike=lambda b, x, like, **given: b.Cast(x, to=int(dtype_of(like)), **given),
        DynamicQuantizeLinear=_quantize_to_own_range,
        GlobalLpPool=_global_lp_pool,
        LpNormalization=_lp_norm,
        MaxUnpool=_unpool,
        TensorScatter=_cache_update,
    ),
    **_in(
        MICROSOFT,
        **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu"), _activation),
        **_QUANTIZERS,
        GatherBlockQuantized=_quantized_rows,
        QEmbedLayerNormalization=_quantized_embedding,
    ),
    **_in(
        _ML,
        Binarizer=lambda b, x, *, threshold=0.0: b.cast_like(b.Greater(x, threshold), x),
        FeatureVectorizer=_feature_vectorizer,
        Imputer=_imputer,
        LabelEncoder=_label_encoder,
        Normalizer=_normalizer,
        OneHotEncoder=_one_hot_encoder,
        Scaler=_scaler,
    ),
}


def _as_onnx_defines(b: Builder, node: ir.Node) -> Replacement:
    """Some old operators got their bodies only in opset 18."""
    return spell_out(b, node, max(b.opset, 18))


def form_of(node: ir.Node) -> Rule | None:
    if node.domain:
        return _FORMS.get(op_key(node))
    form = _FORMS.get(op_key(node), _as_onnx_defines if has_definition(node.op_type) else None)
    halves = (x for x in node.inputs if x and isinstance(x.type, ir.TensorType) and x.dtype in _HALVES)
    return in_float32 if form and any(halves) and node.op_type not in _TYPED_BY_THEIR_INPUTS else form
