"""Rewrites the stock pools that an engine would compute by other rules than their gradients follow.

A pool gets explicit padding in floor mode where that says the same, and is spelled out with gathers where
it does not. Both leave nothing for a second rewrite to change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import GeometryError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import attributes, output_is_used, rank_of, required_inputs
from onnx_poolgrad.graph.window import Window, ceil_div
from onnx_poolgrad.operators.pooling import maxima, sums
from onnx_poolgrad.operators.pooling.operands import FLOAT_TYPES
from onnx_poolgrad.operators.pooling.sweeps import WindowSweep, window_sweeps

# The opset that settled ceil_mode. No onnxruntime that loads it gets ceil_mode wrong, or has GlobalLpPool.
_REVISED_POOLS_OPSET = 22
_DOUBLE, _BFLOAT16 = ir.DataType.DOUBLE, ir.DataType.BFLOAT16


def explicit_pool(node: ir.Node) -> Rule | None:
    if node.domain or node.op_type not in traits.POOLS:
        return None
    return _windowed_pool if node.op_type in traits.WINDOWED_POOLS else _global_pool


def _windowed_pool(b: Builder, node: ir.Node) -> Replacement | None:
    (x,), given = required_inputs(node, 1), attributes(node)
    try:
        window = Window.from_attributes(given)
        if x.shape is not None and len(x.shape) != window.rank + 2:
            return None
        x_sizes = b.sizes(x, window.rank + 2)
        sweeps = window_sweeps(b, window, x_sizes[2:])
    except GeometryError:
        return None  # Its gradient would be refused, so it cannot disagree with one.

    wants_indices = output_is_used(node, 1)
    has_kernel = node.op_type == "MaxPool" or (x.dtype != _DOUBLE and b.engine.has(node.op_type))
    if node.op_type == "AveragePool" and not b.engine.has_uneven_averages:
        has_kernel &= all(map(_is_even, sweeps))
    if len(node.outputs) > 1 and given.get("storage_order", 0) not in b.engine.index_orders:
        has_kernel = not wants_indices
    elif (
        has_kernel and x.dtype != _BFLOAT16 and not any(_departs(s, given, b.opset, b.engine) for s in sweeps)
    ):
        return None

    pads = [_floor_mode_pads(sweep) for sweep in sweeps]
    if has_kernel and None not in pads:
        wide = b.cast(x, ir.DataType.FLOAT) if x.dtype == _BFLOAT16 else x
        y, *indices = _with_explicit_pads(b, node, wide, sweeps, [pad for pad in pads if pad])
    elif node.op_type == "MaxPool":
        y, coordinates = maxima.maxima(b, b.widened(x), sweeps)
        y = maxima.where_not_empty(b, y, sweeps, _lowest(x))
        spatial = range(2, len(x_sizes))
        order = [0, 1, *(reversed(spatial) if given.get("storage_order") else spatial)]
        indices = [maxima.where_not_empty(b, maxima.flat_indices(b, coordinates, x_sizes, order), sweeps, -1)]
    elif node.op_type == "AveragePool":
        total, indices = sums.window_sums(b, b.widened(x), sweeps), []
        y = sums.divided_by_counts(b, total, sweeps, bool(given.get("count_include_pad")))
    else:
        y, indices = _p_norms(b, x, given.get("p", 2), lambda z: sums.window_sums(b, z, sweeps)), []
    return [b.cast_like(y, x), *indices]


def _global_pool(b: Builder, node: ir.Node) -> Replacement | None:
    """A reduction in place of a global pool for which the engine has no kernel."""
    (x,) = required_inputs(node, 1)
    is_dropped = node.op_type == "GlobalLpPool" and b.opset >= _REVISED_POOLS_OPSET
    if x.dtype not in (_DOUBLE, _BFLOAT16) and not is_dropped and b.engine.has(node.op_type):
        return None
    axes = list(range(2, rank_of(x)))
    if node.op_type == "GlobalLpPool":
        y = _p_norms(b, x, attributes(node).get("p", 2), lambda z: b.reduce("ReduceSum", z, axes, True))
    else:
        reduction = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
        y = b.reduce(reduction, b.widened(x), axes, keepdims=True)
    return b.cast_like(y, x)


def _is_even(sweep: WindowSweep) -> bool:
    is_alike = isinstance(sweep.begin, int) and isinstance(sweep.end, int) and sweep.begin == sweep.end
    return is_alike and sweep.dilation == 1 and not sweep.may_overhang


def _departs(sweep: WindowSweep, given: dict[str, Any], opset: int, engine: Engine) -> bool:
    """Whether, for some size that this axis may have, the engine refuses the pool or differs from us."""
    axis, window = sweep.static, sweep.window
    begin, end = window.pads[sweep.index :: window.rank]
    # onnxruntime refuses such a pad, and gives an empty window an index into another plane.
    if max(begin, end) >= sweep.kernel or sweep.may_be_empty:
        return True
    if window.is_same:
        skips_cells = axis.reach < axis.size if axis else sweep.stride > sweep.extent
        is_misread = window.auto_pad == "SAME_LOWER" and not engine.has_same_lower
        return skips_cells or sweep.dilation > 1 or is_misread
    if not given.get("ceil_mode") or sweep.stride == 1:
        return False
    if window.auto_pad == "VALID":
        return axis is None or axis.reach != axis.size
    if not engine.has_ceil_mode or opset >= _REVISED_POOLS_OPSET:
        return not engine.has_ceil_mode
    # Shape inference and onnxruntime 1.19 count the dropped window, and the latter counts the overhang.
    if axis is None:
        drops_window = end + sweep.stride > sweep.extent
    else:
        drops_window = ceil_div(axis.size + begin + end - axis.extent, axis.stride) + 1 > axis.output
    return drops_window or (sweep.may_overhang and bool(given.get("count_include_pad")))


def _floor_mode_pads(sweep: WindowSweep) -> tuple[int, int] | None:
    """Pads that give the same windows without ceil_mode or auto_pad, if a stock pool takes them."""
    begin, end = sweep.begin, sweep.end
    if not isinstance(begin, int) or not isinstance(end, int) or sweep.may_be_empty:
        return None
    if (axis := sweep.static) is not None:
        end = max(0, axis.reach - axis.pad_begin - axis.size)
    elif sweep.window.ceil_mode:
        end = min(end + sweep.stride - 1, sweep.extent - 1)
    return (begin, end) if max(begin, end) < sweep.kernel else None


def _with_explicit_pads(
    b: Builder, node: ir.Node, x: ir.Value, sweeps: Sequence[WindowSweep], pads: Sequence[tuple[int, int]]
) -> Sequence[ir.Value]:
    given: dict[str, Any] = {**attributes(node), "auto_pad": None, "ceil_mode": None}
    given["pads"] = [pad[side] for side in (0, 1) for pad in pads]
    if not given.get("count_include_pad") or not any(sweep.may_overhang for sweep in sweeps):
        return b.multi(node.op_type, x, outputs=1 + output_is_used(node, 1), **given)
    if not any(sweeps[0].window.pads):
        return [b.AveragePool(x, **{**given, "count_include_pad": None})]
    # The overhang is padding now and was counted, so the last windows are scaled back up.
    taps = sweeps[0].window.taps
    return [sums.divided_by_counts(b, b.AveragePool(b.widened(x), **given), sweeps, True, scale=taps)]


def _lowest(x: ir.Value) -> float:
    return -math.inf if x.dtype is None or x.dtype in FLOAT_TYPES else int(x.dtype.min)


def _p_norms(b: Builder, x: ir.Value, p: float, summed: Callable[[ir.Value], ir.Value]) -> ir.Value:
    power, root = (b.constant(exponent, b.accumulator_type(x)) for exponent in (p, 1 / p))
    return b.Pow(summed(b.Pow(b.Abs(b.widened(x)), power)), root)
