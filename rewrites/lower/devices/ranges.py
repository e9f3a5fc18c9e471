"""Bounds on the items of tensors, which prove that int64 arithmetic gives the same in fewer bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.matching import ANY, made_by, match, op
from onnx_poolgrad.graph.nodes import attributes, optional_input

_KEY = "onnx_poolgrad.range"


class Range(NamedTuple):
    """Both ends belong to it."""

    low: float = -math.inf
    high: float = math.inf

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


INT32 = Range(-(2**31), 2**31 - 1)
EXACT_IN_FLOAT32 = Range(-(2**24), 2**24)
_ZERO = Range(0, 0)
_SIZES = Range(0, 2**31 - 2)
"""No tensor on a device without int64 has more items."""


def of(value: ir.Value | None) -> Range:
    if value is None:
        return Range()
    if _KEY not in value.meta:
        value.meta[_KEY] = _of_constant(value) or _of_type(value.dtype)
    found: Range = value.meta[_KEY]
    return found


def promise(value: ir.Value, bounds: Range) -> None:
    known = of(value)
    value.meta[_KEY] = Range(max(known.low, bounds.low), min(known.high, bounds.high))


def track(node: ir.Node) -> None:
    """Call it for the nodes in their order."""
    if node.domain:
        return
    for index, output in enumerate(node.outputs):
        is_index = node.op_type in ("ArgMax", "ArgMin") or (node.op_type == "TopK" and index == 1)
        bounds = Range(0, _count(node, is_along_axis=True) - 1) if is_index else _of_result(node)
        # What outgrows an integer type wraps around.
        if bounds.within(_of_type(output.dtype)):
            promise(output, bounds)


def _of_type(dtype: ir.DataType | None) -> Range:
    if dtype == ir.DataType.BOOL:
        return Range(0, 1)
    return Range(int(dtype.min), int(dtype.max)) if dtype is not None and dtype.is_integer() else Range()


def _of_constant(value: ir.Value) -> Range | None:
    array = known_values.constant(value)
    if array is None and value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and not value.is_graph_input():
        node = made_by(value, "Constant")
        tensor = value.const_value if node is None else attributes(node).get("value")
        array = None if tensor is None else tensor.numpy()
    if array is None or not array.size or array.dtype.kind not in "iuf":
        return None
    low, high = array.min().item(), array.max().item()
    return Range(low, high) if low <= high else None


def _of_result(node: ir.Node) -> Range:
    name, given = node.op_type, [of(value) for value in node.inputs]
    if name in traits.MOVING or name in ("ReduceMax", "ReduceMin", "TopK"):
        return given[0]
    dtype = node.outputs[0].dtype
    if name in ("Clip", "Max", "Min", "RandomUniform") or (name in _RULES and dtype and dtype.is_integer()):
        return _RULES[name](node, *given)
    if name in ("Add", "Cast", "Mul", "Sub") and dtype == ir.DataType.FLOAT:
        # Rounding keeps the order of numbers, so the rounded bounds hold.
        with np.errstate(over="ignore"):
            return Range(*np.array(_RULES[name](node, *given), float).astype(np.float32).tolist())
    return Range()


def _count(node: ir.Node, is_along_axis: bool = False) -> float:
    """The most items that the node chooses among, or adds up."""
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    if shape is None:
        return math.inf
    axes = known_values.constant_list(optional_input(node, 1)) if node.op_type != "TopK" else None
    if is_along_axis:
        axes = [attributes(node).get("axis", -1 if node.op_type == "TopK" else 0)]
    sizes = [shape[axis] for axis in axes or range(len(shape))]
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes)


def _union(*parts: Range) -> Range:
    return Range(min(part.low for part in parts), max(part.high for part in parts))


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Range(min(corners), max(corners))


def _up_to(magnitude: float, *signs: Range) -> Range:
    return Range(0 if all(sign.low >= 0 for sign in signs) else -magnitude, magnitude)


def _clipped(node: ir.Node, x: Range, low: Range | None = None, high: Range | None = None) -> Range:
    if low and optional_input(node, 1):
        x = Range(max(x.low, low.low), max(x.high, low.high))
    return Range(min(x.low, high.low), min(x.high, high.high)) if high and optional_input(node, 2) else x


def _item_count(node: ir.Node, *_: Range) -> Range:
    """The product of a shape, or of some of its sizes."""
    return _SIZES if match(op.Shape(ANY) | op.Gather(op.Shape(ANY), ANY), node.inputs[0]) else Range()


def _scattered(node: ir.Node, x: Range, indices: Range, updates: Range) -> Range:
    only_picks = attributes(node).get("reduction", "none") in ("none", "max", "min")
    return _union(x, updates) if only_picks else Range()


_RULES: dict[str, Callable[..., Range]] = {
    "Abs": lambda node, x: Range(0, x.magnitude),
    "Add": lambda node, a, b: Range(a.low + b.low, a.high + b.high),
    **dict.fromkeys(("Cast", "CastLike", "Trilu"), lambda node, x, *_: _union(x, _ZERO)),
    **dict.fromkeys(("CumSum", "ReduceSum"), lambda node, x, *_: _product(x, Range(0, _count(node)))),
    "Clip": _clipped,
    "Concat": lambda node, *parts: _union(*parts),
    "ConstantOfShape": lambda node, shape: Range(*[attributes(node)["value"].numpy().item()] * 2),
    "Div": lambda node, a, b: _up_to(a.magnitude // max(b.low, 1), a, b),
    "Max": lambda node, *all_: Range(max(x.low for x in all_), max(x.high for x in all_)),
    "Min": lambda node, *all_: Range(min(x.low for x in all_), min(x.high for x in all_)),
    "Mod": lambda node, a, b: _up_to(b.magnitude - 1, a if attributes(node).get("fmod") else b),
    "Mul": lambda node, a, b: _product(a, b),
    "Neg": lambda node, x: Range(-x.high, -x.low),
    "Pad": lambda node, x, *_: _union(x, of(filler) if (filler := optional_input(node, 2)) else _ZERO),
    "RandomUniform": lambda node: Range(attributes(node).get("low", 0.0), attributes(node).get("high", 1.0)),
    "Range": lambda node, start, limit, step: _union(start, limit),
    "ReduceProd": _item_count,
    "ScatterElements": _scattered,
    "ScatterND": _scattered,
    "Shape": lambda node, x: _SIZES,
    "Sign": lambda node, x: Range(-1, 1),
    "Size": lambda node, x: _SIZES,
    "Sub": lambda node, a, b: Range(a.low - b.high, a.high - b.low),
    "Where": lambda node, condition, a, b: _union(a, b),
}
