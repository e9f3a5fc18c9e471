"""Convolution and its two gradients. Weights have ONNX's layout.

Activations have their channels last, as the kernels need. Gradient rules write `channels_last=0`, which
fusion or the standard form takes away again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Fact, fact_of, input_fact, listed_dims
from onnx_poolgrad.graph.nodes import attributes, describe, is_absent, required_inputs
from onnx_poolgrad.graph.shape_rules import shaped_by, window_count
from onnx_poolgrad.graph.window import Window
from onnx_poolgrad.operators.convolution.geometry import Convolution
from onnx_poolgrad.operators.convolution.gradients import bias_gradient, fitting
from onnx_poolgrad.operators.convolution.inputs import convolve, convolve_transposed
from onnx_poolgrad.operators.convolution.products import gradient_and_input, plus, rows_of
from onnx_poolgrad.operators.convolution.weights import weight_gradient
from onnx_poolgrad.operators.registry import POSITIVE, PRECISION, SCHEMAS, Operator, in_float32

_ATTRIBUTES = (
    "kernel_shape",
    "strides",
    "pads",
    "dilations",
    "auto_pad",
    "group",
    "channels_last",
    *PRECISION,
)
_T = TypeVar("_T")


def _window(node: ir.Node) -> Window:
    return Window.from_attributes(attributes(node), describe(node))


def _is_last(node: ir.Node) -> bool:
    return bool(attributes(node).get("channels_last", 1))


def _is_dense(node: ir.Node) -> bool:
    """Whether it is a matrix product over the last axis, which needs to know no size."""
    return _is_last(node) and _window(node).is_pointwise and attributes(node).get("group", 1) == 1


def _parted(node: ir.Node, sizes: Sequence[_T]) -> tuple[_T, _T, list[_T]]:
    """The batch, the channels and the spatial sizes."""
    batch, *rest = sizes
    return (batch, rest[-1], rest[:-1]) if _is_last(node) else (batch, rest[0], rest[1:])


def _as_onnx(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    return b.channels_first(x) if _is_last(node) else x


def _as_stored(b: Builder, node: ir.Node, y: ir.Value) -> ir.Value:
    return b.channels_last(y) if _is_last(node) else y


def _geometry(
    b: Builder, node: ir.Node, x_sizes: list[Size], filters: Size, group_channels: Size | None = None
) -> Convolution:
    (batch, channels, spatial), groups = _parted(node, x_sizes), attributes(node).get("group", 1)
    group_channels = channels // groups if group_channels is None else group_channels
    return Convolution.over(b, _window(node), groups, batch, group_channels, filters, spatial)


def _fitting_gradient(b: Builder, node: ir.Node, conv: Convolution, dy: ir.Value) -> ir.Value:
    """dY as ONNX has it. With channels last, the kernel checks its shape."""
    return b.channels_first(dy) if _is_last(node) else fitting(b, dy, conv.narrow_shape)


def _forward(b: Builder, node: ir.Node) -> Replacement:
    x, w, addend = required_inputs(node, 3)
    if _is_dense(node):
        return plus(b, b.MatMul(x, b.Transpose(b.Flatten(w), perm=[1, 0])), addend)
    conv = _geometry(b, node, b.sizes(x, _window(node).rank + 2), b.size(w, 0), b.size(w, 1))
    return plus(b, _as_stored(b, node, convolve(b, conv, _as_onnx(b, node, x), w)), addend)


def _input_gradient(b: Builder, node: ir.Node) -> Replacement:
    dy, w, x_shape, addend = required_inputs(node, 4)
    if _is_dense(node):
        return plus(b, b.MatMul(dy, b.Flatten(w)), addend)
    conv = _geometry(b, node, b.unpack(x_shape, _window(node).rank + 2), b.size(w, 0), b.size(w, 1))
    dx = convolve_transposed(b, conv, _fitting_gradient(b, node, conv, dy), w)
    return plus(b, _as_stored(b, node, dx), addend)


def _weight_gradient(b: Builder, node: ir.Node) -> Replacement:
    (dy, x), rank = gradient_and_input(b, node), _window(node).rank
    if _is_dense(node):
        dw = b.Unsqueeze(b.Gemm(rows_of(b, dy), rows_of(b, x), transA=1), list(range(2, rank + 2)))
    else:
        conv = _geometry(b, node, b.sizes(x, rank + 2), b.size(dy, -1 if _is_last(node) else 1))
        dw = weight_gradient(b, conv, _as_onnx(b, node, x), _fitting_gradient(b, node, conv, dy))
    if not attributes(node).get("with_bias"):
        return dw, b.absent(dy)
    return dw, b.reduce("ReduceSum", rows_of(b, dy), [0]) if _is_last(node) else bias_gradient(b, dy, rank)


def _forward_shapes(node: ir.Node) -> list[Fact]:
    x, window = input_fact(node, 0), _window(node)
    dims = x.dims or [None] * (window.rank + 2)
    if len(dims) != window.rank + 2:
        raise GeometryError(f"{describe(node)}: X has rank {len(dims)}, expected {window.rank + 2}")
    (batch, _, sizes), filters = _parted(node, dims), (input_fact(node, 1).dims or [None])[0]
    spatial = [window_count(window, index, size, describe(node)) for index, size in enumerate(sizes)]
    return [Fact(x.dtype, [batch, *spatial, filters] if _is_last(node) else [batch, filters, *spatial])]


def _weight_gradient_shapes(node: ir.Node) -> list[Fact]:
    dy, given = input_fact(node, 0), attributes(node)
    filters, channels = (_parted(node, fact.dims or [None, None])[1] for fact in (dy, input_fact(node, 1)))
    per_group = channels // given.get("group", 1) if isinstance(channels, int) else None
    return [
        Fact(dy.dtype, [filters, per_group, *given["kernel_shape"]]),
        Fact(dy.dtype, [filters if given.get("with_bias") else 0]),
    ]


def _assumed(node: ir.Node) -> list[Fact]:
    """The static sizes, by which the fastest form is chosen."""
    facts = []
    for name, value in zip(
        SCHEMAS[node.op_type].inputs, required_inputs(node, len(node.inputs)), strict=True
    ):
        dims = listed_dims(value) if name == "x_shape" else fact_of(value).dims
        dims = [None] * (_window(node).rank + 2) if dims is None else dims
        is_open = (_is_dense(node) or name == "Addend") and not is_absent(value)
        facts.append(Fact(value.dtype, [None] * len(dims) if is_open else dims))
    return facts


_TRAITS: dict[str, Any] = {
    "valid": {"group": POSITIVE, **PRECISION},
    "has_kernel": lambda node: in_float32(node) and _is_last(node),
    "assumed": _assumed,
}

OPERATORS = [
    Operator("Convolution", ("X", "W", "Addend"), ("Y",), _ATTRIBUTES, _forward_shapes, _forward, **_TRAITS),
    Operator(
        "ConvolutionInputGrad",
        ("dY", "W", "x_shape", "Addend"),
        ("dX",),
        _ATTRIBUTES,
        shaped_by(2),
        _input_gradient,
        **_TRAITS,
    ),
    Operator(
        "ConvolutionWeightGrad",
        ("dY", "X"),
        ("dW", "dB"),
        (*_ATTRIBUTES, "with_bias"),
        _weight_gradient_shapes,
        _weight_gradient,
        **_TRAITS,
    ),
]
