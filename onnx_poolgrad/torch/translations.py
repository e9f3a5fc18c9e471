"""aten's pooling functions in ONNX. Each takes the number of spatial axes, then aten's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnx_poolgrad.torch.operators import op, ours

Sizes = int | Sequence[int]


def adaptive_average(rank: int, x: ir.Value, output_size: Sizes) -> Any:
    sizes = _for_each_axis(output_size, rank)
    if not all(isinstance(size, int) for size in sizes):
        for axis, size in enumerate(sizes, -rank):
            x = _average_along(x, axis, size)
        return x
    if set(sizes) == {1}:
        return op.ReduceMean(x, list(range(-rank, 0)))
    return ours("AdaptiveAveragePool", x, output_size=sizes)


def _average_along(x: ir.Value, axis: int, size: Any) -> Any:
    """A product with a matrix of windows, for an output size that an attribute cannot hold."""
    cells = op.Gather(op.Shape(x), axis)
    count = op.Constant(value_int=size) if isinstance(size, int) else op.Reshape(size, op.Shape(cells))
    # Cell c is in window w if the intervals [c, c + 1) / cells and [w, w + 1) / count overlap.
    cell_starts = op.Unsqueeze(op.Mul(op.Range(0, cells, 1), count), [1])
    offsets = op.Sub(cell_starts, op.Mul(op.Range(0, count, 1), cells))
    inside = op.CastLike(op.And(op.Less(offsets, cells), op.Greater(offsets, op.Neg(count))), x)
    weights = op.Div(inside, op.ReduceSum(inside, [0]))
    later = "ab"[: -axis - 1]
    return op.Einsum(x, weights, equation=f"...c{later},cw->...w{later}")


def adaptive_average_backward(rank: int, dy: ir.Value, x: ir.Value) -> Any:
    return ours("AdaptiveAveragePoolGrad", dy, op.Shape(x))


def adaptive_maximum(rank: int, x: ir.Value, output_size: Sizes) -> Any:
    y, indices = ours("AdaptiveMaxPool", x, output_size=_for_each_axis(output_size, rank))
    return y, op.Mod(indices, _plane_size(x))


def adaptive_maximum_backward(rank: int, dy: ir.Value, x: ir.Value, indices: ir.Value) -> Any:
    """PyTorch counts indices from the start of each plane, and ONNX from the start of the tensor."""
    planes = op.Shape(x, end=2)
    starts = op.Mul(op.Range(0, op.ReduceProd(planes, keepdims=0), 1), _plane_size(x))
    starts = op.Unsqueeze(op.Reshape(starts, planes, allowzero=1), list(range(2, rank + 2)))
    return ours("MaxPoolGradFromIndices", dy, op.Add(indices, starts), op.Shape(x))


def _plane_size(x: ir.Value) -> Any:
    return op.ReduceProd(op.Shape(x, start=2), keepdims=0)


def average(
    rank: int,
    x: ir.Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window = _window(rank, kernel_size, stride, padding, ceil_mode)
    if divisor_override is None:
        return op.AveragePool(x, count_include_pad=int(count_include_pad), **window)
    # ONNX has no fixed divisor. With every window whole, the mean only needs a factor.
    if ceil_mode:
        x = _pad_to_whole_windows(x, window["kernel_shape"], window["strides"], window["pads"][:rank])
        window = _window(rank, kernel_size, stride, 0, False)
    mean = op.AveragePool(x, count_include_pad=1, **window)
    factor = ir.tensor(math.prod(window["kernel_shape"]) / divisor_override, ir.DataType.DOUBLE)
    return op.Mul(mean, op.CastLike(op.Constant(value=factor), x))


def _pad_to_whole_windows(x: ir.Value, kernel: list[int], strides: list[int], pads: list[int]) -> Any:
    padded = op.Add(op.Shape(x, start=2), pads)
    # The last window starts as late as ceil_mode asks, but never in the right padding.
    slack = [
        min(pad - size + stride - 1, -1) for size, stride, pad in zip(kernel, strides, pads, strict=True)
    ]
    last_start = op.Mul(op.Div(op.Add(padded, slack), strides), strides)
    ends = op.Max(op.Sub(op.Add(last_start, kernel), padded), op.Constant(value_int=0))
    return op.Pad(x, op.Concat(op.Constant(value_ints=[0, 0, *pads, 0, 0]), ends, axis=0))


def average_backward(
    rank: int,
    dy: ir.Value,
    x: ir.Value,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Any:
    divisor = divisor_override or 0
    return ours(
        "AveragePoolGrad",
        op.Neg(dy) if divisor < 0 else dy,
        op.Shape(x),
        count_include_pad=int(count_include_pad),
        divisor_override=abs(divisor),
        **_window(rank, kernel_size, stride, padding, ceil_mode),
    )


def maximum_backward(rank: int, dy: ir.Value, x: ir.Value, *window_and_indices: Any) -> Any:
    return adaptive_maximum_backward(rank, dy, x, window_and_indices[-1])


def _for_each_axis(sizes: Sizes, rank: int) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * rank if len(listed) == 1 else listed


def _window(rank: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> dict[str, Any]:
    return {
        "kernel_shape": _for_each_axis(kernel_size, rank),
        "strides": _for_each_axis(stride or kernel_size, rank),
        "pads": _for_each_axis(padding, rank) * 2,
        "ceil_mode": int(ceil_mode),
    }


def _translation(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Binds the rank. PyTorch lets a pool's tensors lack the batch axis, so they are lent one."""

    def translate(first: Any, *arguments: Any, **named: Any) -> Any:
        if first.shape is None or len(first.shape) == rank + 2:
            return function(rank, first, *arguments, **named)
        batched = [op.Unsqueeze(x, [0]) if isinstance(x, ir.Value) else x for x in (first, *arguments)]
        results = function(rank, *batched, **named)
        if isinstance(results, tuple):
            return tuple(op.Squeeze(result, [0]) for result in results)
        return op.Squeeze(results, [0])

    return translate


_FUNCTIONS: dict[str, tuple[Callable[..., Any], Sequence[int]]] = {
    "adaptive_avg_pool{}d": (adaptive_average, (1, 2, 3)),
    "_adaptive_avg_pool{}d": (adaptive_average, (2, 3)),
    "_adaptive_avg_pool{}d_backward": (adaptive_average_backward, (2, 3)),
    "adaptive_max_pool{}d": (adaptive_maximum, (1, 2, 3)),
    "adaptive_max_pool{}d_backward": (adaptive_maximum_backward, (2, 3)),
    "avg_pool{}d": (average, (2, 3)),
    "avg_pool{}d_backward": (average_backward, (2, 3)),
    "max_pool{}d_with_indices_backward": (maximum_backward, (2, 3)),
}


def build_table() -> dict[Any, Callable[..., Any]]:
    return {
        getattr(torch.ops.aten, name.format(rank)).default: _translation(function, rank)
        for name, (function, ranks) in _FUNCTIONS.items()
        for rank in ranks
    }
