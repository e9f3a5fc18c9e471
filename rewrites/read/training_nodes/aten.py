"""ORTModule's ATen nodes, pools aside. Each calls a PyTorch function, with its arguments as inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward
from onnx_poolgrad.autodiff.rules.composite import through
from onnx_poolgrad.errors import GeometryError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.editing import Form, Replacement, Rule, as_rule
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, detach, optional_input, rank_of, required_inputs
from onnx_poolgrad.operators.indexing import embedding_shares, gather_gradient, listed_sizes, scatter_add
from onnx_poolgrad.operators.normalization import channels_first, normalized
from onnx_poolgrad.operators.stock_norms import stored_norm_gradients

ATEN = ("org.pytorch.aten", "ATen")
_INT64, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT


def aten_rule(node: ir.Node) -> Rule | None:
    given = attributes(node)
    name, overload = given.get("operator"), given.get("overload_name")
    form = _OPERATORS.get(f"{name}.{overload}" if overload else str(name))
    return form and as_rule(form)


def _number(node: ir.Node, index: int, name: str, default: int | None = None) -> int:
    if (value := optional_input(node, index)) is None and default is not None:
        return default
    if (listed := constant_list(value)) is None or len(listed) != 1:
        raise UnsupportedError(f"its {name} is not one constant")
    return int(listed[0])


def _axis(node: ir.Node, index: int, name: str, rank: int) -> int:
    if not -rank <= (axis := _number(node, index, name)) < rank:
        raise GeometryError(f"{name} is {axis}, and the tensor has {rank} axes")
    return axis % rank


def _transposed(
    b: Builder, linear: Callable[[ir.Value], ir.Value], x_shape: ir.Value, dy: ir.Value
) -> ir.Value:
    """dX by our own rules, for a linear function of an X of which only the shape is at hand."""
    forward = ir.Node("", "Linear", [b.zeros(listed_sizes(b, x_shape), dy)])
    try:
        (dx,) = through(lambda b, n: [linear(n.x)], b, Backward(forward, [dy], [True]))
    finally:
        detach(forward)
    assert dx is not None
    return dx


def _embedding_backward(b: Builder, node: ir.Node) -> ir.Value:
    dy, rows, listed, padding = required_inputs(node, 4)
    (count,), by_frequency = b.unpack(b.Reshape(listed, [1]), 1), _number(node, 4, "scale_grad_by_freq", 0)
    skipped = None if constant_list(padding) == [-1] else b.reshape(padding, [])
    shares = embedding_shares(b, dy, rows, count, skipped, bool(by_frequency))
    return gather_gradient(b, shares, rows, b.vector([count, b.size(dy, -1)]))


def _diagonal(b: Builder, x: ir.Value, node: ir.Node, first: int) -> ir.Value:
    sizes, offset = b.sizes(x), _number(node, first, "offset")
    axes = [_axis(node, first + index, f"dim{index}", len(sizes)) for index in (1, 2)]
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    (rows, columns), row, column = (sizes[axis] for axis in axes), max(-offset, 0), max(offset, 0)
    count = b.maximum(b.minimum(rows - row, columns - column), 0)
    flat = b.reshape(b.transpose(x, [*others, *axes]), [*(sizes[axis] for axis in others), rows * columns])
    cells = b.Add(b.Mul(b.Range(0, count, 1), columns + 1), columns * row + column)
    return b.Gather(flat, cells, axis=len(others))


def _unfold(b: Builder, x: ir.Value, node: ir.Node, first: int) -> ir.Value:
    rank = rank_of(x)
    axis = _axis(node, first, "dimension", rank)
    size, step = _number(node, first + 1, "size"), _number(node, first + 2, "step")
    if step < 1 or size < 0:
        raise GeometryError(f"its size is {size} and its step {step}, expected at least 0 and 1")
    starts = b.Mul(b.Range(0, (b.size(x, axis) - size) // step + 1, 1), step)
    windows = b.Gather(x, b.Add(b.Unsqueeze(starts, [1]), b.Range(0, size, 1)), axis=axis)
    return b.transpose(windows, [*range(axis + 1), *range(axis + 2, rank + 1), axis + 1])


def _and_backward(name: str, view: Callable[[Builder, ir.Value, ir.Node, int], ir.Value]) -> dict[str, Rule]:
    """The backward call takes dY and X's shape in X's place."""

    def backward(b: Builder, node: ir.Node) -> ir.Value:
        dy, x_shape = required_inputs(node, 2)
        return _transposed(b, lambda x: view(b, x, node, 2), x_shape, dy)

    return {name: lambda b, node: view(b, required_inputs(node, 1)[0], node, 1), f"{name}_backward": backward}


def _extreme_along(kind: str, b: Builder, node: ir.Node) -> Replacement:
    (x,) = required_inputs(node, 1)
    axis, keeps = _axis(node, 1, "dim", rank_of(x)), _number(node, 2, "keepdim", 0)
    places = b.op(f"Arg{kind}", x, axis=axis, keepdims=keeps)
    return b.reduce(f"Reduce{kind}", x, [axis], keepdims=bool(keeps)), places


def _selected_backward(b: Builder, node: ir.Node) -> ir.Value:
    dy, _, places, x_shape = required_inputs(node, 4)
    axis = _number(node, 1, "dim")
    if not _number(node, 4, "keepdim", 0):
        dy, places = b.Unsqueeze(dy, [axis]), b.Unsqueeze(places, [axis])
    return scatter_add(b, x_shape, places, dy, axis)


def _argmax(b: Builder, node: ir.Node) -> ir.Value:
    (x,), keeps = required_inputs(node, 1), _number(node, 2, "keepdim", 0)
    if optional_input(node, 1) is not None:
        return b.ArgMax(x, axis=_number(node, 1, "dim"), keepdims=keeps)
    return b.reshape(b.ArgMax(b.Reshape(x, [-1]), keepdims=0), [1] * rank_of(x) if keeps else [])


def _group_norm(b: Builder, node: ir.Node) -> Replacement:
    stored, groups = required_inputs(node, 3), _number(node, 6, "group")
    if (epsilon := constant_list(optional_input(node, 7))) is None:
        raise UnsupportedError("its eps is not a constant")
    x, scale, bias = (b.cast(value, b.accumulator_type(stored[0])) for value in stored)
    settings = {"over": "group", "groups": groups, "epsilon": float(epsilon[0]), **channels_first(x)}
    y, mean, inverse, _ = normalized(b, x, scale, bias, **settings)
    statistics = (b.reshape(value, [b.size(x, 0), groups]) for value in (mean, inverse))
    return [b.cast_like(value, stored[0]) for value in (y, *statistics)]


def _group_norm_backward(b: Builder, node: ir.Node) -> Replacement:
    (dy, x, *statistics, scale), groups = required_inputs(node, 5), _number(node, 8, "group")
    return stored_norm_gradients(b, [dy, x, scale, *statistics], "group", groups=groups)


def _nearest(b: Builder, x: ir.Value, sizes: Sequence[Size], _: int) -> ir.Value:
    for axis, size in enumerate(sizes, 2):
        source = b.size(x, axis)
        # In float32, as PyTorch rounds.
        ratio = b.Div(b.cast(b.scalar(source), _FLOAT), b.cast(b.scalar(size), _FLOAT))
        cells = b.cast(b.Floor(b.Mul(b.cast(b.Range(0, size, 1), _FLOAT), ratio)), _INT64)
        x = b.Gather(x, b.Min(cells, source - 1), axis=axis)
    return x


def _bicubic(b: Builder, x: ir.Value, sizes: Sequence[Size], aligns: int) -> ir.Value:
    mode = "align_corners" if aligns else "half_pixel"
    whole = b.vector([*b.sizes(x)[:2], *sizes])
    return b.Resize(x, None, None, whole, mode="cubic", coordinate_transformation_mode=mode)


def _upsampling(name: str, rank: int) -> dict[str, Rule]:
    is_cubic = "bicubic" in name
    resample = _bicubic if is_cubic else _nearest

    def forward(b: Builder, node: ir.Node) -> ir.Value:
        (x,), listed = required_inputs(node, 1), optional_input(node, 1)
        factors = optional_input(node, 2 + is_cubic)
        sizes = b.unpack(listed, rank) if listed else _scaled(b.sizes(x, rank + 2)[2:], factors)
        return resample(b, x, sizes, is_cubic and _number(node, 2, "align_corners"))

    def backward(b: Builder, node: ir.Node) -> ir.Value:
        dy, _, x_shape = required_inputs(node, 3)
        if any(node.inputs[3 + is_cubic :]):
            raise UnsupportedError("it is given scales, which ORTModule never does")
        aligns = is_cubic and _number(node, 3, "align_corners")
        return _transposed(b, lambda x: resample(b, x, b.sizes(dy, rank + 2)[2:], aligns), x_shape, dy)

    return {f"{name}.vec": forward, f"{name}_backward": backward}


def _scaled(sizes: Sequence[Size], listed: ir.Value | None) -> list[Size]:
    if (factors := constant_list(listed)) is None or len(factors) != len(sizes):
        raise UnsupportedError("it needs an output size, or a constant scale factor for each axis")
    scaled: list[Size] = []
    for size, factor in zip(sizes, factors, strict=True):
        if isinstance(size, int) and size * factor % 1 == 0:
            scaled.append(int(size * factor))
        elif factor % 1 == 0:
            scaled.append(size * int(factor))
        else:
            raise UnsupportedError(
                f"its scale factor {factor:g} may give no whole size, and ORTModule's gradient is then that "
                "of another operation; give an output size"
            )
    return scaled


_OPERATORS: dict[str, Form] = {
    "argmax": _argmax,
    "bitwise_or.Tensor": lambda b, x, y: b.op("Or" if x.dtype == ir.DataType.BOOL else "BitwiseOr", x, y),
    "embedding": lambda b, table, rows: b.Gather(table, rows),
    "embedding_backward": _embedding_backward,
    "max": lambda b, x: b.ReduceMax(x, keepdims=0),
    "max.dim": functools.partial(_extreme_along, "Max"),
    "min": lambda b, x: b.ReduceMin(x, keepdims=0),
    "min.dim": functools.partial(_extreme_along, "Min"),
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    "numpy_T": lambda b, x: b.Transpose(x),
    "value_selecting_reduction_backward": _selected_backward,
    **_and_backward("diagonal", _diagonal),
    **_and_backward("unfold", _unfold),
    **_upsampling("upsample_nearest1d", 1),
    **_upsampling("upsample_nearest2d", 2),
    **_upsampling("upsample_nearest3d", 3),
    **_upsampling("upsample_bicubic2d", 2),
}
