"""RoiAlignGrad: the gradient of RoiAlign as onnxruntime computes that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.regions.taps import INT64, Boxes, Taps
from onnx_poolgrad.operators.registry import Operator, Valid, in_any_type, one_of

_MOST_SAMPLES = 1024
_VALID = {
    "mode": one_of(("avg", "max")),
    "coordinate_transformation_mode": one_of(("half_pixel", "output_half_pixel")),
    "sampling_ratio": Valid(lambda count: count in range(_MOST_SAMPLES + 1), f"0 to {_MOST_SAMPLES}"),
}


def _standard_form(b: Builder, node: ir.Node) -> ir.Value:
    (_, x, rois, images), given = required_inputs(node, 4), attributes(node)
    corners = b.Mul(b.cast(rois, b.accumulator_type(x)), given.get("spatial_scale", 1.0))
    boxes = Boxes(b, node, corners, images)
    (rows, row_samples), (columns, column_samples) = (_taps(boxes, axis, given) for axis in (0, 1))
    joined = boxes.joined(rows, columns)
    if given.get("mode") == "max":
        # Samples in row-major order, and within each its four corners.
        pairs = b.Concat([0, 0, 0], b.Div(b.Slice(b.shape(joined.cells), [3], [4]), 2), [2], axis=0)
        shape = b.Concat(pairs, b.Div(b.Slice(b.shape(joined.cells), [4], [5]), 2), [2], axis=0)
        ordered = [b.Transpose(b.Reshape(table, shape), perm=[0, 1, 2, 3, 5, 4, 6]) for table in joined]
        cells, weights, _ = boxes.winners(boxes.by_bin(ordered))
        return boxes.gradient(cells, b.Where(b.Equal(weights, 0), 0, b.Mul(boxes.dy, weights)))
    counts = b.Unsqueeze(b.Max(b.Mul(row_samples, column_samples), 1), [3, 4])
    taps = boxes.by_bin([joined.cells, b.Div(joined.weights, counts), joined.is_real])
    places = b.Transpose(b.NonZero(b.Greater(taps.weights, 0)), perm=[1, 0])
    cells, weights = (b.Unsqueeze(b.GatherND(table, places), [1]) for table in taps[:2])
    return boxes.gradient(cells, b.Mul(b.Gather(boxes.dy, b.Gather(places, b.constant(0), axis=1)), weights))


def _taps(boxes: Boxes, axis: int, given: Mapping[str, Any]) -> tuple[Taps, ir.Value]:
    """The two cells around each sample, and each box's number of samples in a bin."""
    b, size, bins = boxes.b, boxes.spatial[axis], boxes.bins[axis]
    is_centred = given.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    start, end = (b.Sub(boxes.side(index - axis), 0.5 * is_centred) for index in (1, 3))
    step = b.Div(b.Sub(end, start) if is_centred else b.Max(b.Sub(end, start), 1), bins)
    ratio = given.get("sampling_ratio")
    count = b.Add(b.Mul(step, 0), ratio) if ratio else b.Max(b.Ceil(step), 0)
    samples = boxes.count_to_most(count)
    bin_starts = b.Add(start, b.Mul(b.Unsqueeze(b.cast_like(b.arange(bins), step), [1]), step))
    place = b.Add(bin_starts, b.Div(b.Mul(b.Add(samples, 0.5), step), b.Max(count, 1)))
    is_real = b.Expand(b.Less(samples, count), b.shape(place))
    is_inside = b.And(b.GreaterOrEqual(place, -1), b.LessOrEqual(place, size))
    counts = b.cast_like(b.And(is_real, is_inside), place)
    place = b.Min(b.Max(place, 0), size - 1)
    low = b.Floor(place)
    fraction = b.Sub(place, low)

    def paired(first: ir.Value, second: ir.Value) -> ir.Value:
        both = b.Concat(b.Unsqueeze(first, [3]), b.Unsqueeze(second, [3]), axis=3)
        return b.reshape(both, [b.size(place, 0), bins, b.size(samples, 0) * 2])

    cells = b.cast(paired(low, b.Min(b.Add(low, 1), size - 1)), INT64)
    weights = paired(b.Mul(b.Sub(1, fraction), counts), b.Mul(fraction, counts))
    return Taps(cells, weights, paired(is_real, is_real)), count


OPERATORS = [
    Operator(
        "RoiAlignGrad",
        ("dY", "X", "rois", "batch_indices"),
        ("dX",),
        ("mode", "sampling_ratio", "spatial_scale", "coordinate_transformation_mode"),
        like(1),
        _standard_form,
        _VALID,
        in_any_type,
    )
]
