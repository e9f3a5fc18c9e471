"""Standard ONNX for the gradient and fused nodes, pooling aside, that stock runtimes lack."""

from __future__ import annotations

from onnx_poolgrad.graph.editing import Rule
from onnx_poolgrad.graph.nodes import OpKey
from onnx_poolgrad.rewrites.read.lowering import (
    activations,
    arithmetic,
    aten,
    convolution,
    indexing,
    losses,
    normalization,
    optimizers,
    quantization,
    recurrent,
    relu,
    resize,
)

_FAMILIES = (
    *(activations, arithmetic, aten, convolution, indexing, losses, normalization, optimizers),
    *(quantization, recurrent, relu, resize),
)
LOWERINGS: dict[OpKey, Rule] = {key: rule for family in _FAMILIES for key, rule in family.RULES.items()}
