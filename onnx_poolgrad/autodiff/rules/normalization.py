"""The normalizations."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.broadcasting import unbroadcast
from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import from_front, norm_slope, over_norm
from onnx_poolgrad.builder import Builder, Size, product
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.schemas import MICROSOFT

_EPSILON = 1e-5


@rule("BatchNormInternal", domain=MICROSOFT, settings=[3, 4], all_outputs=True)
def _batch_norm(b: Builder, n: Backward) -> Gradients:
    dy, d_mean, d_variance, *others = n.output_gradients
    if any(others):
        raise UnsupportedError("gradients do not pass through its saved statistics")
    inputs = (dy or b.zeros(b.shape(n.x), n.x), n.x, n.input(1), n.outputs[3], n.outputs[4])
    epsilon, momentum = n.attributes.get("epsilon"), n.attributes.get("momentum", 0.9)
    dx, *d_weights = b.multi("BatchNormalizationGrad", *inputs, outputs=3, domain=MICROSOFT, epsilon=epsilon)
    if d_mean or d_variance:
        batch, channels, *spatial = b.sizes(n.x)
        share = b.Div(1 - momentum, b.scalar(batch * product(spatial), n.x))

        def per_channel(vector: ir.Value) -> ir.Value:
            return b.reshape(b.cast_like(vector, n.x), [channels, *[1] * len(spatial)])

        if d_mean:
            dx = b.Add(dx, b.Mul(per_channel(d_mean), share))
        if d_variance:
            centred = b.Sub(n.x, per_channel(n.outputs[3]))
            dx = b.Add(dx, b.Mul(centred, b.Mul(per_channel(d_variance), b.Add(share, share))))
    d_running = [
        b.Mul(gradient, momentum) if gradient else b.zeros(b.shape(old), old)
        for gradient, old in ((d_mean, n.input(3)), (d_variance, n.input(4)))
    ]
    return [dx, *d_weights, *d_running]


@rule("BatchNormalization", settings=[3, 4])
def _frozen_batch_norm(b: Builder, n: Backward) -> Gradients:
    """The driver has turned the training-mode nodes into BatchNormInternal."""
    wide, rank = b.accumulator_type(n.x), rank_of(n.x)
    dy, x, scale, mean, variance = (b.cast(v, wide) for v in (n.dy, n.x, *map(n.input, (1, 3, 4))))
    others = [axis for axis in range(rank) if axis != 1]

    def along_channels(vector: ir.Value) -> ir.Value:
        return b.Unsqueeze(vector, list(range(1, rank - 1))) if rank > 2 else vector

    def total(items: ir.Value) -> ir.Value:
        return b.reduce("ReduceSum", items, others, keepdims=rank == 1)

    variance = b.Add(variance, n.attributes.get("epsilon", _EPSILON))
    deviation = b.Sqrt(variance)
    gain = b.Div(scale, deviation)
    d_bias = total(dy)
    d_scale = b.Div(total(b.Mul(dy, b.Sub(x, along_channels(mean)))), deviation)
    d_mean = b.Neg(b.Mul(d_bias, gain))
    d_variance = b.Div(b.Mul(b.Mul(d_scale, scale), -0.5), variance)
    return _in_input_types(b, n, [b.Mul(dy, along_channels(gain)), d_scale, d_bias, d_mean, d_variance])


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(b: Builder, n: Backward) -> Gradients:
    """Works on [batch, groups, scales in a group, cells], so that few steps touch tensors of X's size."""
    wide = b.accumulator_type(n.x)
    batch, channels, *spatial = b.sizes(n.x)
    groups: Size = n.attributes.get("num_groups", channels)
    # Before opset 21 a group has one scale.
    scales = channels // groups if n.node.op_type == "GroupNormalization" and b.opset >= 21 else 1
    count = product(spatial) * (channels // groups if "num_groups" in n.attributes else 1)
    dy, x = (b.reshape(b.cast(v, wide), [batch, groups, scales, count // scales]) for v in (n.dy, n.x))
    scale = b.reshape(b.cast(n.input(1), wide), [groups, scales, 1])

    def group_mean(per_scale: ir.Value) -> ir.Value:
        return b.Div(b.reduce("ReduceSum", per_scale, [] if scales == 1 else [2], keepdims=True), count)

    def cell_sum(items: ir.Value) -> ir.Value:
        return b.reduce("ReduceSum", items, [3], keepdims=True)

    centred = b.Sub(x, group_mean(cell_sum(x)))
    variance = b.Add(group_mean(cell_sum(b.Mul(centred, centred))), n.attributes.get("epsilon", _EPSILON))
    deviation = b.Sqrt(variance)
    gain = b.Div(scale, deviation)
    dy_sum, dy_dot = cell_sum(dy), cell_sum(b.Mul(dy, centred))
    along_centred = b.Mul(centred, b.Div(group_mean(b.Mul(dy_dot, gain)), variance))
    dx = b.Sub(b.Sub(b.Mul(dy, gain), along_centred), group_mean(b.Mul(dy_sum, gain)))
    d_scale, d_bias = (
        b.Reshape(b.reduce("ReduceSum", v, [0]), [-1]) for v in (b.Div(dy_dot, deviation), dy_sum)
    )
    return _in_input_types(b, n, [b.reshape(dx, b.shape(n.x)), d_scale, d_bias])


@rule("LayerNormalization", broadcasts=True)
def _layer_norm(b: Builder, n: Backward) -> Gradients:
    (axis,) = from_front([n.attributes.get("axis", -1)], rank_of(n.x))
    dims, scale = list(fact_of(n.x).dims or ()), n.input(1)
    statistic = Fact(
        ir.DataType(n.attributes.get("stash_type", 1)), [*dims[:axis], *[1] * (len(dims) - axis)]
    )
    mean, inverse = (demand_output(n.node, index, statistic) for index in (1, 2))

    def gradients(dy: ir.Value, weights: ir.Value) -> Sequence[ir.Value]:
        inputs = (dy, n.x, weights, mean, inverse)
        return b.multi("LayerNormalizationGrad", *inputs, outputs=3, domain=MICROSOFT, axis=axis)

    if all(v is None or fact_of(v).dims == dims[axis:] for v in n.inputs[1:]):
        return gradients(n.dy, scale)
    # The gradient node takes only a scale with the shape of the normalized axes.
    ones = b.Expand(b.constant_like(1, scale), b.sizes(n.x)[axis:])
    normalized = b.Mul(b.Sub(n.x, b.cast_like(mean, n.x)), b.cast_like(inverse, n.x))
    return gradients(b.shaped_like(b.Mul(n.dy, scale), n.x), ones)[0], b.Mul(n.dy, normalized), n.dy


@rule("RMSNormalization")
def _rms_norm(b: Builder, n: Backward) -> Gradients:
    wide, rank = b.accumulator_type(n.x), rank_of(n.x)
    axes = range(rank)[n.attributes.get("axis", -1) :]
    dy, x, scale = (b.cast(v, wide) for v in (n.dy, n.x, n.input(1)))
    square = b.reduce("ReduceMean", b.Mul(x, x), axes, keepdims=True)
    root = b.Sqrt(b.Add(square, n.attributes.get("epsilon", _EPSILON)))
    normalized, d_normalized = b.Div(x, root), b.Mul(dy, scale)
    overlap = b.reduce("ReduceMean", b.Mul(d_normalized, normalized), axes, keepdims=True)
    dx = b.Div(b.Sub(d_normalized, b.Mul(normalized, overlap)), root)
    return _in_input_types(b, n, [dx, unbroadcast(b, b.Mul(dy, normalized), scale)])


@rule("LpNormalization")
def _lp_norm(b: Builder, n: Backward) -> Gradients:
    p, axes = n.attributes.get("p", 2), [n.attributes.get("axis", -1)]
    norm = b.reduce(f"ReduceL{p}", n.x, axes, keepdims=True)
    overlap = b.reduce("ReduceSum", b.Mul(n.dy, n.y), axes, keepdims=True)
    return over_norm(b, b.Sub(n.dy, b.Mul(norm_slope(b, n.y, p), overlap)), norm, 2)


@rule("LRN")
def _local_response(b: Builder, n: Backward) -> Gradients:
    size, alpha, beta = n.attributes["size"], n.attributes.get("alpha", 1e-4), n.attributes.get("beta", 0.75)
    batch, channels, *spatial = b.sizes(n.x)
    dy, x, y = (b.reshape(v, [batch, 1, channels, product(spatial)]) for v in (n.dy, n.x, n.y))
    before, after = (size - 1) // 2, size // 2

    def neighbour_mean(items: ir.Value, low: int, high: int) -> ir.Value:
        return b.AveragePool(items, kernel_shape=[size, 1], pads=[low, 0, high, 0], count_include_pad=1)

    base = b.Add(b.Mul(neighbour_mean(b.Mul(x, x), before, after), alpha), n.attributes.get("bias", 1.0))
    through_base = b.Mul(neighbour_mean(b.Div(b.Mul(dy, y), base), after, before), b.Mul(x, 2 * alpha * beta))
    direct = b.Mul(dy, b.Pow(base, b.constant_like(-beta, base)))
    return b.reshape(b.Sub(direct, through_base), b.shape(n.x))


def _in_input_types(b: Builder, n: Backward, gradients: Sequence[ir.Value]) -> list[ir.Value]:
    return [b.cast_like(gradient, n.input(index)) for index, gradient in enumerate(gradients)]
