"""Operators that the CUDA provider hands to the CPU, refuses or gets wrong in some cases."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.editing import Replacement, forms_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, optional_input, rank_of, required_inputs

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_LOW_DIGITS = 2**24
"""Splits a 64-bit integer into two parts, whose sums float64 holds exactly."""


def _conv_transpose(b: Builder, node: ir.Node) -> Replacement | None:
    """cuDNN crops both ends of an axis alike, and then gives back fewer cells than a stride."""
    (x, w), bias, given = required_inputs(node, 2), optional_input(node, 2), attributes(node)
    begins, ends = _crops(b, node)
    if not begins:
        return None
    strides = given.get("strides") or [1] * len(begins)
    extras = [begin - end for begin, end in zip(begins, ends, strict=True)]
    bare = dict.fromkeys(("auto_pad", "output_padding", "output_shape", "pads"))
    if all(isinstance(extra, int) and 0 <= extra < step for extra, step in zip(extras, strides, strict=True)):
        if _is_explicit(node) and [*given.get("pads", begins * 2)] == begins * 2:
            return None
        return b.copy(node, x, w, bias, **bare | {"pads": begins * 2, "output_padding": extras})
    (full,) = b.copy(node, x, w, **bare)
    y = b.Pad(full, [0, 0, *(-size for size in begins), 0, 0, *(-size for size in ends)])
    return y if bias is None else b.Add(y, b.Unsqueeze(bias, list(range(1, len(begins) + 1))))


def _is_explicit(node: ir.Node) -> bool:
    given = attributes(node)
    return not (given.get("output_shape") or given.get("auto_pad", "").startswith("SAME"))


def _crops(b: Builder, node: ir.Node) -> tuple[list[Size], list[Size]]:
    """What a ConvTranspose takes from each end of the cells that its windows cover. It may add some."""
    (x, w), given = required_inputs(node, 2), attributes(node)
    if _is_explicit(node):
        pads, extras = given.get("pads"), given.get("output_padding")
        rank = len(pads) // 2 if pads else len(extras or ())
        pads, extras = pads or [0] * 2 * rank, extras or [0] * rank
        return list(pads[:rank]), [pad - extra for pad, extra in zip(pads[rank:], extras, strict=True)]
    begins, ends, rank = [], [], rank_of(w) - 2
    for axis, kernel in enumerate(b.sizes(w)[2:]):
        stride, dilation = ((given.get(name) or [1] * rank)[axis] for name in ("strides", "dilations"))
        extra = (given.get("output_padding") or [0] * rank)[axis]
        total = (kernel - 1) * dilation + 1 + extra - stride
        if shape := given.get("output_shape"):
            total = total + b.size(x, 2 + axis) * stride - shape[axis - rank]
        padding = b.maximum(total, 0)
        begins.append(padding // 2 if given.get("auto_pad") == "SAME_UPPER" else padding - padding // 2)
        ends.append((total if shape else padding) - begins[-1] - extra)
    return begins, ends


def _scatter(b: Builder, node: ir.Node) -> Replacement | None:
    """With a reduction, ScatterND throws on all but two types, and ScatterElements takes any for a float."""
    (x, indices, updates), given = required_inputs(node, 3), attributes(node)
    if (reduction := given.get("reduction", "none")) == "none" or (dtype := dtype_of(x)) == _FLOAT:
        return None
    wide = _FLOAT if dtype.bitwidth <= 16 else _DOUBLE
    if node.op_type == "ScatterND" and wide == _DOUBLE:
        return _by_elements(b, x, indices, updates, reduction)
    if dtype == _DOUBLE:
        return None

    def scattered(into: ir.Value, items: ir.Value) -> ir.Value:
        return b.cast(b.copy(node, b.cast(into, wide), indices, b.cast(items, wide))[0], dtype)

    if dtype.bitwidth < 64:
        return scattered(x, updates)
    picked = functools.partial(b.GatherElements, axis=given.get("axis", 0))
    return _in_two_parts(b, x, updates, reduction, scattered, lambda y: picked(y, indices))


def _by_elements(b: Builder, x: ir.Value, indices: ir.Value, updates: ir.Value, reduction: str) -> ir.Value:
    sizes, (*counts, depth) = b.sizes(x), b.sizes(indices)
    if not isinstance(depth, int):
        raise UnsupportedError("on CUDA the last size of its indices must be static in this type")
    places = b.Where(b.Less(indices, 0), b.Add(indices, sizes[:depth]), indices)
    steps = [product(sizes[axis + 1 : depth]) for axis in range(depth)]
    rows = b.reshape(b.reduce("ReduceSum", b.Mul(places, steps), [len(counts)]), [product(counts), 1])
    shape = [product(counts), product(sizes[depth:])]
    table = b.reshape(x, [product(sizes[:depth]), shape[1]])
    y = b.ScatterElements(table, b.Expand(rows, shape), b.reshape(updates, shape), reduction=reduction)
    return b.reshape(y, sizes)


def _in_two_parts(
    b: Builder,
    x: ir.Value,
    updates: ir.Value,
    reduction: str,
    scattered: Callable[[ir.Value, ir.Value], ir.Value],
    picked: Callable[[ir.Value], ir.Value],
) -> ir.Value:
    if reduction == "mul":
        raise UnsupportedError("CUDA has no exact scatter that multiplies 64-bit integers; use int32")
    x_low, low = (b.Mod(value, _LOW_DIGITS) for value in (x, updates))
    x_high, high = b.Div(b.Sub(x, x_low), _LOW_DIGITS), b.Div(b.Sub(updates, low), _LOW_DIGITS)
    y_high = scattered(x_high, high)
    if reduction != "add":  # The low part only breaks ties.
        loser = 0 if reduction == "max" else _LOW_DIGITS
        x_low = b.Where(b.Equal(x_high, y_high), x_low, loser)
        low = b.Where(b.Equal(high, picked(y_high)), low, loser)
    return b.Add(b.Mul(y_high, _LOW_DIGITS), scattered(x_low, low))


form = forms_of(ConvTranspose=_conv_transpose, ScatterElements=_scatter, ScatterND=_scatter)
