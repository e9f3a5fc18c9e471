"""The normalizations."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.batch_norms import batch_norm_in_training
from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import from_front, norm_slope, over_norm
from onnx_poolgrad.autodiff.rules.composite import defines, through
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.graph.facts import Fact, dims_of, fact_of
from onnx_poolgrad.graph.nodes import is_absent, rank_of
from onnx_poolgrad.operators.normalization import normalization_gradients, normalized_in_parts
from onnx_poolgrad.operators.stock_norms import Norm, layer_norm, like, stored_norm_gradients

# The driver spells this one out, as it does a BatchNormalization in training mode.
defines("BatchNormInternal", domain=MICROSOFT, settings=[3, 4])(
    lambda b, n: batch_norm_in_training(b, n.node)
)


@rule("BatchNormalization", settings=[3, 4])
def _frozen_batch_norm(b: Builder, n: Backward) -> Gradients:
    norm = Norm.of(b, n.node)
    dx, d_scale, d_bias = norm.gradients(b, n.dy)
    gain = b.Mul(norm.scale, inverse := norm.given[1])
    d_variance = b.Mul(b.Mul(d_scale, gain), b.Mul(inverse, -0.5))
    return _in_input_forms(b, n, [dx, d_scale, d_bias, b.Neg(b.Mul(d_bias, gain)), d_variance])


@rule("InstanceNormalization", "GroupNormalization", "RMSNormalization")
def _other_norm(b: Builder, n: Backward) -> Gradients:
    if (norm := Norm.of(b, n.node)).scale is None:
        return through(_in_steps, b, n)
    dx, *d_weights = norm.gradients(b, n.dy)
    if (groups := n.attributes.get("num_groups")) and b.opset < 21:
        d_weights = [b.reduce("ReduceSum", b.Reshape(d, [groups, -1]), [1]) for d in d_weights]
    return _in_input_forms(b, n, [dx, *d_weights][: len(n.inputs)])


@rule("Normalization", domain=DOMAIN, all_outputs=True)
def _our_norm(b: Builder, n: Backward) -> Gradients:
    if "activation" in n.attributes or not all(is_absent(n.input(index)) for index in (3, 4, 5)):
        raise UnsupportedError("it has a rule only without an activation, a sum and given statistics")
    if any(n.output_gradients[1:]):
        return through(lambda b, n: normalized_in_parts(b, n.node), b, n)
    settings = {name: value for name, value in n.attributes.items() if name != "epsilon"}
    return normalization_gradients(b, n.dy, n.x, n.input(1), *n.outputs[1:3], **settings)


@rule("LayerNormalization", all_outputs=True)
def _layer_norm(b: Builder, n: Backward) -> Gradients:
    (axis,), dims = from_front([n.attributes.get("axis", -1)], rank_of(n.x)), dims_of(n.x)
    if any(n.output_gradients[1:]) or any(v and fact_of(v).dims != dims[axis:] for v in n.inputs[1:]):
        return through(_in_steps, b, n)
    stash_type = ir.DataType(n.attributes.get("stash_type", 1))
    statistic = Fact(stash_type, [*dims[:axis], *[1] * (len(dims) - axis)])
    mean, inverse = (demand_output(n.node, index, statistic) for index in (1, 2))
    return stored_norm_gradients(b, (n.dy, n.x, n.input(1), mean, inverse), "last", axis)


def _in_steps(b: Builder, n: Forward) -> list[ir.Value]:
    """For a gradient through the statistics, or weights that broadcast in a way that our operator lacks."""
    return [b.cast_like(new, old) for new, old in zip(layer_norm(b, n.node), n.outputs, strict=False)]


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


def _in_input_forms(b: Builder, n: Backward, gradients: Sequence[ir.Value]) -> list[ir.Value]:
    return [like(b, gradient, n.input(index)) for index, gradient in enumerate(gradients)]
