"""What onnxruntime-training's nodes give, for the readers that work before they are converted."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.facts import Fact, fact_of, input_fact, listed_dims
from onnx_poolgrad.graph.nodes import attributes, optional_input
from onnx_poolgrad.graph.shape_rules import ShapeRule, like, shaped_by


def _conv_grad(node: ir.Node) -> list[Fact]:
    dy = input_fact(node, 0)
    return [input_fact(node, 1), input_fact(node, 2), Fact(dy.dtype, dy.dims[1:2] if dy.dims else [None])]


def _concat_training(node: ir.Node) -> list[Fact]:
    parts, axis = [fact_of(value) for value in node.inputs], attributes(node).get("axis", 0)
    lengths = Fact(ir.DataType.INT64, [len(parts)])
    shapes = [
        part.dims for part in parts if part.dims is not None and -len(part.dims) <= axis < len(part.dims)
    ]
    if not shapes:
        return [Fact(input_fact(node, 0).dtype), lengths]
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int)]
    joined = list(shapes[0])
    joined[axis] = sum(sizes) if len(sizes) == len(parts) else None
    return [Fact(parts[0].dtype, joined), lengths]


SHAPES: dict[str, ShapeRule] = {
    **dict.fromkeys(("BiasFastGeluGrad_dX", "BiasGeluGrad_dX", "DropoutGrad", "Scale"), like(0)),
    **dict.fromkeys(("LogSoftmaxGrad", "LogSoftmaxGrad_13", "SoftmaxGrad", "SoftmaxGrad_13"), like(0)),
    **dict.fromkeys(("FastGeluGrad", "GeluGrad", "QuickGeluGrad", "ResizeGrad"), like(1)),
    **dict.fromkeys(("LeakyReluGrad", "ReluGrad", "SigmoidGrad", "TanhGrad"), like(1)),
    **dict.fromkeys(("SoftmaxCrossEntropyLossGrad", "SoftmaxCrossEntropyLossInternalGrad"), like(1)),
    **dict.fromkeys(("BatchNormalizationGrad", "LayerNormalizationGrad"), like(1, 2, 2)),
    **dict.fromkeys(("ConvGrad", "ConvTransposeGrad"), _conv_grad),
    **dict.fromkeys(("GatherElementsGrad", "SliceGrad"), shaped_by(1)),
    "ConcatTraining": _concat_training,
    "GatherGrad": lambda node: [Fact(input_fact(node, 2).dtype, listed_dims(optional_input(node, 0)))],
    "SimplifiedLayerNormalizationGrad": like(1, 2),
}
