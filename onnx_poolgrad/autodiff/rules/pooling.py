"""ONNX's pools and ours."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.autodiff.rules.common import keep, mean_share, norm_slope, over_norm
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, rank_of
from onnx_poolgrad.graph.window import Window


def _window(n: Backward) -> dict[str, Any]:
    return Window.from_attributes(n.attributes, "its window").attributes()


@rule("AveragePool")
def _average(b: Builder, n: Backward) -> Gradients:
    include_pad = n.attributes.get("count_include_pad")
    return b.AveragePoolGrad(n.dy, b.shape(n.x), domain=DOMAIN, count_include_pad=include_pad, **_window(n))


@rule("MaxPool")
def _maximum(b: Builder, n: Backward) -> Gradients:
    return b.op("MaxPoolGrad", n.dy, n.x, domain=DOMAIN, **_window(n))


@rule("GlobalAveragePool")
def _global_average(b: Builder, n: Backward) -> Gradients:
    return b.Expand(mean_share(b, n.dy, b.scalar(product(b.sizes(n.x)[2:]))), b.shape(n.x))


@rule("LpPool", "GlobalLpPool")
def _norm(b: Builder, n: Backward) -> Gradients:
    p = n.attributes.get("p", 2)
    shares = over_norm(b, n.dy, n.y, p)
    if n.node.op_type == "LpPool":
        shares = b.AveragePoolGrad(shares, b.shape(n.x), domain=DOMAIN, divisor_override=1, **_window(n))
    return b.Mul(shares, norm_slope(b, n.x, p))


@rule("GlobalMaxPool")
def _global_maximum(b: Builder, n: Backward) -> Gradients:
    whole = [1] * (rank_of(n.x) - 2)
    _, indices = b.multi("AdaptiveMaxPool", n.x, outputs=2, domain=DOMAIN, output_size=whole)
    return b.op("MaxPoolGradFromIndices", n.dy, indices, b.shape(n.x), domain=DOMAIN)


@rule("MaxUnpool")
def _unpool(b: Builder, n: Backward) -> Gradients:
    indices = b.Reshape(n.input(1), [-1])
    dx = b.Gather(b.Reshape(n.dy, [-1]), indices)
    if not _are_distinct(n.input(1)):
        # Of the values sent to one cell only the last is kept.
        order = b.Range(0, b.Size(indices), 1)
        last = b.ScatterElements(b.zeros(b.Unsqueeze(b.Size(n.y), [0]), order), indices, order)
        dx = keep(b, b.Equal(b.Gather(last, indices), order), dx)
    return b.reshape(dx, b.shape(n.x))


def _are_distinct(indices: ir.Value) -> bool:
    if (pool := made_by(indices, "MaxPool")) is None:
        return False
    window = Window.from_attributes(attributes(pool))
    return all(extent <= stride for extent, stride in zip(window.extents, window.strides, strict=True))


@rule("MaxPoolWithPositions", domain=DOMAIN)
def _maximum_with_positions(b: Builder, n: Backward) -> Gradients:
    positions = demand_output(n.node, 1, Fact(ir.DataType.UINT8, fact_of(n.y).dims))
    return b.op("MaxPoolGradFromPositions", n.dy, positions, b.shape(n.x), domain=DOMAIN, **n.attributes)


@rule("AdaptiveAveragePool", "AdaptiveMaxPool", domain=DOMAIN)
def _adaptive(b: Builder, n: Backward) -> Gradients:
    layout = n.attributes.get("channels_last")
    if n.node.op_type == "AdaptiveAveragePool":
        return b.AdaptiveAveragePoolGrad(n.dy, b.shape(n.x), domain=DOMAIN, channels_last=layout)
    indices = demand_output(n.node, 1, Fact(ir.DataType.INT64, fact_of(n.y).dims))
    return b.MaxPoolGradFromIndices(n.dy, indices, b.shape(n.x), domain=DOMAIN, channels_last=layout)


@rule("RoiAlign", inert=[1])
def _roi_align(b: Builder, n: Backward) -> Gradients:
    """As in torchvision, the boxes themselves get no gradient."""
    given = {name: value for name, value in n.attributes.items() if not name.startswith("output_")}
    if b.opset < 16:
        given["coordinate_transformation_mode"] = "output_half_pixel"
    return b.op("RoiAlignGrad", n.dy, *n.inputs, domain=DOMAIN, **given)


@rule("MaxRoiPool", inert=[1])
def _max_roi_pool(b: Builder, n: Backward) -> Gradients:
    return b.MaxRoiPoolGrad(n.dy, *n.inputs, domain=DOMAIN, spatial_scale=n.attributes.get("spatial_scale"))
