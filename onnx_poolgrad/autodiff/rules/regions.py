"""Pooling over boxes. As in torchvision, the boxes themselves get no gradient."""

from __future__ import annotations

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN


@rule("RoiAlign", inert=[1])
def _roi_align(b: Builder, n: Backward) -> Gradients:
    given = {name: value for name, value in n.attributes.items() if not name.startswith("output_")}
    if b.opset < 16:
        given["coordinate_transformation_mode"] = "output_half_pixel"
    return b.op("RoiAlignGrad", n.dy, *n.inputs, domain=DOMAIN, **given)


@rule("MaxRoiPool", inert=[1])
def _max_roi_pool(b: Builder, n: Backward) -> Gradients:
    return b.op(
        "MaxRoiPoolGrad", n.dy, *n.inputs, domain=DOMAIN, spatial_scale=n.attributes.get("spatial_scale")
    )
