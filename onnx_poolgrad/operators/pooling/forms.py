"""Our eight operators in standard ones. The stock pools written here are made explicit afterwards."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import output_is_used
from onnx_poolgrad.graph.window import NO_POSITION, Window
from onnx_poolgrad.operators.guards import checked, range_faults
from onnx_poolgrad.operators.pooling import maxima, sums
from onnx_poolgrad.operators.pooling.operands import Operands
from onnx_poolgrad.operators.pooling.pairs import reads_winners_of
from onnx_poolgrad.operators.pooling.sweeps import WindowSweep, adaptive_sweeps, over, times, window_sweeps

ADDING_SCATTER_OPSET = 16


def average_pool_grad(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    sweeps = _window_sweeps(op)
    include_pad, divisor = (op.attributes.get(name, 0) for name in ("count_include_pad", "divisor_override"))
    dy = op.dy([sweep.output for sweep in sweeps])
    return op.result(sums.average_gradient(b, dy, op.x_sizes[:2], sweeps, bool(include_pad), divisor))


def adaptive_average_pool(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    outputs = op.attributes["output_size"]
    sweeps = adaptive_sweeps(b, op.spatial, outputs)
    if (window := _tiling(op, outputs)) is not None:
        return op.result(b.AveragePool(op.x(), **window.attributes()))
    return op.result(sums.divided_by_counts(b, sums.window_sums(b, op.x(), sweeps), sweeps))


def adaptive_average_pool_grad(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    outputs = op.dy_sizes()
    sweeps, dy = adaptive_sweeps(b, op.spatial, outputs), op.dy(outputs)
    if (window := _tiling(op, outputs)) is not None:
        tiles = window_sweeps(b, window, op.spatial)
        return op.result(sums.average_gradient(b, dy, op.x_sizes[:2], tiles))
    return op.result(sums.spread_by_gathers(b, sums.divided_by_counts(b, dy, sweeps), sweeps))


def adaptive_max_pool(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    y, coordinates = maxima.maxima(b, op.x(), adaptive_sweeps(b, op.spatial, op.attributes["output_size"]))
    return op.result(y), op.to_stored(maxima.flat_indices(b, coordinates, op.x_sizes, op.stored_axes))


def takes_indices(b: Builder, node: ir.Node) -> bool:
    """Whether a MaxPoolGrad becomes a scatter at MaxPool's indices, which an empty window does not have."""
    if not b.engine.index_orders or b.opset < ADDING_SCATTER_OPSET:
        return False
    return not any(sweep.may_be_empty for sweep in _window_sweeps(Operands(b, node)))


def max_pool_grad(
    b: Builder, node: ir.Node, shared: Mapping[ir.Node, Sequence[ir.Value]] | None = None
) -> Replacement:
    """`shared` has the winners of the forward pools that are at hand: Indices, or those of each axis."""
    op = Operands(b, node)
    sweeps = _window_sweeps(op)
    dy = op.dy([sweep.output for sweep in sweeps])
    winners = (shared or {}).get(node)
    if not takes_indices(b, node):
        stages = winners or maxima.staged_maxima(b, op.x(), sweeps)[1]
        return op.result(maxima.gradient_from_stages(b, dy, stages, sweeps))
    (indices,) = winners or b.multi("MaxPool", op.x(), outputs=2, **sweeps[0].window.attributes())[1:]
    indices = b.Max(indices, maxima.first_indices(b, op.x_sizes, sweeps))
    return op.result(maxima.scattered(b, dy, indices, op.x_sizes))


def max_pool_grad_from_indices(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    indices, outputs = op.inputs["Indices"], op.dy_sizes()
    pool = made_by(indices, "AdaptiveMaxPool", domain=DOMAIN)
    if pool is not None and not reads_winners_of(node, pool):
        pool = None
    if b.opset < ADDING_SCATTER_OPSET:
        if pool is None:
            raise UnsupportedError(f"it needs an adding scatter, which opset {b.opset} lacks; write opset 16")
        sweeps = adaptive_sweeps(b, op.spatial, outputs)
        stages = maxima.staged_maxima(b, Operands(b, pool).x(), sweeps)[1]
        return op.result(maxima.gradient_from_stages(b, op.dy(outputs), stages, sweeps))

    dy, sizes = op.stored_dy(outputs), op.stored(op.x_sizes)
    if pool is None:
        dy = checked(b, dy, range_faults(b, indices, product(sizes)), "index_out_of_range")
    if not op.attributes.get("storage_order") or op.rank == 3:
        return b.cast(maxima.scattered(b, dy, indices, sizes), op.dtype)
    # These indices number the cells as if the spatial axes were stored in reverse.
    order = list(range(op.rank))
    spatial = slice(1, -1) if op.channels_last else slice(2, None)
    order[spatial] = reversed(order[spatial])
    reversed_dx = maxima.scattered(b, dy, indices, [sizes[axis] for axis in order])
    return b.cast(b.Transpose(reversed_dx, perm=order), op.dtype)


def max_pool_with_positions(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    sweeps = _window_sweeps(op)
    given = sweeps[0].window.attributes()
    if not output_is_used(node, 1):
        # Left in its own type, so that the gradient can find it and share its indices.
        x = op.x() if op.dtype == ir.DataType.BFLOAT16 else op.to_first(op.inputs["X"])
        return op.result(b.MaxPool(x, **given))

    if b.engine.index_orders and not any(sweep.may_be_empty for sweep in sweeps):
        y, indices = b.multi("MaxPool", op.x(), outputs=2, **given)
        # Counted from the window's first cell, as OpenVINO divides only small integers exactly.
        offsets = b.Max(b.Sub(indices, maxima.first_indices(b, op.x_sizes, sweeps)), 0)
        coordinates = [
            b.cast(b.Add(step, sweep.aligned(sweep.first_cells)), maxima.INT32)
            for sweep, step in zip(sweeps, _unravelled(b, offsets, op.spatial), strict=True)
        ]
    else:
        y, coordinates = maxima.maxima(b, op.x(), sweeps)
    positions = None
    for sweep, cell in zip(sweeps, coordinates, strict=True):
        tap = over(b, b.Sub(cell, sweep.aligned(b.cast(sweep.starts, maxima.INT32))), sweep.dilation)
        positions = tap if positions is None else b.Add(times(b, positions, sweep.kernel), tap)
    assert positions is not None
    positions = maxima.where_not_empty(b, positions, sweeps, NO_POSITION)
    y = maxima.where_not_empty(b, y, sweeps, -math.inf)
    return op.result(y), b.cast(op.to_stored(positions), ir.DataType.UINT8)


def max_pool_grad_from_positions(b: Builder, node: ir.Node) -> Replacement:
    op = Operands(b, node)
    sweeps = _window_sweeps(op)
    dy = op.dy([sweep.output for sweep in sweeps])
    positions = op.to_first(b.cast(op.inputs["Positions"], maxima.INT32))
    has_none = b.Equal(positions, NO_POSITION)

    coordinates, is_bad = [], [b.GreaterOrEqual(positions, sweeps[0].window.taps)]
    for sweep, tap in zip(sweeps, _unravelled(b, positions, sweeps[0].window.kernel_shape), strict=True):
        cell = b.Add(times(b, tap, sweep.dilation), sweep.aligned(b.cast(sweep.starts, maxima.INT32)))
        coordinates.append(b.Min(b.Max(cell, 0), sweep.size - 1))
        is_bad.append(b.Not(b.Equal(cell, coordinates[-1])))
    bad = b.cast(b.And(functools.reduce(b.Or, is_bad), b.Not(has_none)), ir.DataType.FLOAT)
    faults = b.cast(b.Greater(b.ReduceSum(b.Reshape(bad, [-1]), keepdims=1), 0), maxima.INT64)
    dy = b.Where(has_none, 0, checked(b, dy, [faults], "position_out_of_range"))
    if b.opset < ADDING_SCATTER_OPSET:
        return op.result(maxima.route_by_masks(b, dy, coordinates, sweeps))
    return op.result(maxima.scattered(b, dy, maxima.flat_indices(b, coordinates, op.x_sizes), op.x_sizes))


def _window_sweeps(op: Operands) -> list[WindowSweep]:
    return window_sweeps(op.b, Window.from_attributes(op.attributes), op.spatial)


def _tiling(op: Operands, outputs: Sequence[Size]) -> Window | None:
    """The ordinary window that adaptive ones amount to, where static sizes divide."""
    kernel = []
    for size, output in zip(op.spatial, outputs, strict=True):
        if not isinstance(size, int) or not isinstance(output, int) or size % output:
            return None
        kernel.append(size // output)
    return Window.from_attributes({"kernel_shape": kernel, "strides": kernel})


def _unravelled(b: Builder, numbers: ir.Value, sizes: Sequence[Size]) -> list[ir.Value]:
    """The last coordinates of row-major numbers."""
    coordinates: list[ir.Value] = []
    for size in reversed(sizes):
        quotients = over(b, numbers, size)
        coordinates.insert(0, b.Sub(numbers, times(b, quotients, size)))
        numbers = quotients
    return coordinates
