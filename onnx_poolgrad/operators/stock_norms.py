"""ONNX's normalisations as the operands of ours, for their gradient rules and for the custom target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.facts import dims_of, fact_of
from onnx_poolgrad.graph.nodes import attributes, optional_input, rank_of, required_inputs
from onnx_poolgrad.operators.normalization import channels_first, normalization_gradients, normalized


@dataclass
class Norm:
    """The half types have become float32."""

    x: ir.Value
    scale: ir.Value | None
    bias: ir.Value | None
    settings: dict[str, Any]
    epsilon: float
    given: list[ir.Value] = field(default_factory=list)

    @classmethod
    def of(cls, b: Builder, node: ir.Node) -> Norm:
        """A layer's or RMS norm's weights are left out unless they have the normalised axes' shape."""
        given, (stored,) = attributes(node), required_inputs(node, 1)
        x, scale, bias, *statistics = (
            v and b.cast(v, b.accumulator_type(stored)) for v in (*node.inputs, None, None)
        )
        assert x is not None
        epsilon = given.get("epsilon", 1e-5)
        if node.op_type in traits.LAYER_NORMS:
            axis, sizes = given.get("axis", -1) % rank_of(x), b.sizes(x)
            if not all(v is None or fact_of(v).dims == dims_of(x)[axis:] for v in (scale, bias)):
                scale = bias = None
            if axis < len(sizes) - 1:
                x = b.reshape(x, [*sizes[:axis], product(sizes[axis:])])
                scale, bias = (v and b.Reshape(v, [-1]) for v in (scale, bias))
            over = "last" if node.op_type == "LayerNormalization" else "rms"
            return cls(x, scale, bias, {"over": over}, epsilon)
        x = b.Unsqueeze(x, [1]) if rank_of(x) == 1 else x
        if node.op_type.startswith("BatchNorm"):
            mean, variance = statistics[:2]
            is_frozen = node.op_type == "BatchNormalization" and not given.get("training_mode")
            fixed = [mean, b.Div(1, b.Sqrt(b.Add(variance, epsilon)))] if mean and is_frozen else []
            return cls(x, scale, bias, channels_first(x), epsilon, fixed)
        assert scale is not None
        counts = given.get("num_groups"), b.size(x, 1), b.size(scale, 0)
        if (groups := next((count for count in counts if isinstance(count, int) and count), None)) is None:
            batch, channels, *spatial = b.sizes(x)  # Each plane is a row, and the weights come after.
            rows = b.reshape(x, [batch, channels, product(spatial)])
            return cls(rows, None, None, {"over": "last"}, epsilon)
        if node.op_type == "GroupNormalization" and b.opset < 21:  # A group had one scale.
            spread = [groups, b.size(x, 1) // groups]
            scale, bias = (b.Reshape(b.Expand(b.Unsqueeze(v, [1]), spread), [-1]) for v in (scale, bias))
        return cls(x, scale, bias, {"over": "group", "groups": groups, **channels_first(x)}, epsilon)

    def forward(self, b: Builder) -> tuple[ir.Value, ...]:
        """Y, the mean, the inverse deviation and the variance."""
        return normalized(
            b, self.x, self.scale, self.bias, *self.given, epsilon=self.epsilon, **self.settings
        )

    def gradients(self, b: Builder, dy: ir.Value) -> tuple[ir.Value, ...]:
        """Unless the mean and the inverse deviation are given, they are computed again."""
        dy, statistics = like(b, dy, self.x), self.given or self.forward(b)[1:3]
        return normalization_gradients(
            b, dy, self.x, self.scale, *statistics, frozen=bool(self.given) or None, **self.settings
        )


def layer_norm(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Y, the mean and the inverse deviation. It serves RMS and instance norms too."""
    (x, scale), bias, norm = required_inputs(node, 2), optional_input(node, 2), Norm.of(b, node)
    (y, *statistics, _), sizes = norm.forward(b), b.sizes(x)
    axis = 2 if node.op_type == "InstanceNormalization" else attributes(node).get("axis", -1)
    kept = [*sizes[:axis], *[1] * len(sizes[axis:])]
    if norm.scale is None:
        y = b.shaped_like(b.reshape(y, b.shape(x)), x)
        for op_type, weight in (("Mul", scale), ("Add", bias)):
            if weight and node.op_type == "InstanceNormalization":
                weight = b.reshape(weight, kept[1:])
            y = y if weight is None else b.op(op_type, y, b.cast_like(weight, y))
    return [like(b, y, x), *(b.reshape(value, kept) for value in statistics)]


def stored_norm_gradients(
    b: Builder, stored: Sequence[ir.Value], over: str, axis: int = -1, groups: int = 1
) -> list[ir.Value]:
    """dX, dScale and dBias, from dY, X, the scale, and the forward node's mean and inverse deviation."""
    dy, x, scale, *statistics = (b.cast(value, b.accumulator_type(stored[1])) for value in stored)
    if over == "batch":
        x = b.Unsqueeze(x, [1]) if rank_of(x) == 1 else x
        settings: dict[str, Any] = channels_first(x)
    elif over == "group":
        dy, settings = b.shaped_like(dy, x), {"over": over, "groups": groups, **channels_first(x)}
        statistics = [b.reshape(value, [b.size(x, 0), groups]) for value in statistics]
    else:
        sizes, axis, settings = b.sizes(x), axis % rank_of(x), {"over": over}
        if axis < len(sizes) - 1:
            x, scale = b.reshape(x, [*sizes[:axis], product(sizes[axis:])]), b.Reshape(scale, [-1])
        statistics = [b.Reshape(value, [-1]) for value in statistics]
    gradients = normalization_gradients(b, like(b, dy, x), x, scale, *statistics, **settings)
    return [like(b, gradient, stored[index]) for gradient, index in zip(gradients, (1, 2, 2), strict=True)]


def like(b: Builder, value: ir.Value, model: ir.Value) -> ir.Value:
    """The value in the type and the shape of another that has as many items."""
    same_rank = value.shape is not None and len(value.shape) == rank_of(model)
    return b.cast_like(value if same_rank else b.reshape(value, b.shape(model)), model)
