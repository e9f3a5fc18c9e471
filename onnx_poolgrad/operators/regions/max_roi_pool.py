"""MaxRoiPoolGrad: the gradient of MaxRoiPool as onnxruntime computes that."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import attributes, required_inputs
from onnx_poolgrad.graph.shape_rules import like
from onnx_poolgrad.operators.regions.taps import INT64, Boxes, Taps
from onnx_poolgrad.operators.registry import Operator, in_any_type


def _standard_form(b: Builder, node: ir.Node) -> ir.Value:
    rois = b.cast(required_inputs(node, 3)[2], ir.DataType.FLOAT)
    corners = b.Mul(b.Slice(rois, [1], [5], [1]), attributes(node).get("spatial_scale", 1.0))
    boxes = Boxes(b, node, corners, b.cast(b.Gather(rois, b.constant(0), axis=1), INT64))
    cells, _, best = boxes.winners(boxes.by_bin(boxes.joined(_taps(boxes, 0), _taps(boxes, 1))))
    assert best.dtype is not None
    return boxes.gradient(cells, b.Where(b.Greater(best, best.dtype.min), boxes.dy, 0))


def _taps(boxes: Boxes, axis: int) -> Taps:
    b, size, bins = boxes.b, boxes.spatial[axis], boxes.bins[axis]

    def rounded(x: ir.Value) -> ir.Value:
        """Halves go away from zero, where ONNX's Round takes the even neighbour."""
        whole = b.Floor(b.Abs(x))
        return b.Mul(b.Sign(x), b.Add(whole, b.cast_like(b.GreaterOrEqual(b.Sub(b.Abs(x), whole), 0.5), x)))

    start, end = (rounded(boxes.side(index - axis)) for index in (1, 3))
    step = b.Div(b.Max(b.Add(b.Sub(end, start), 1), 1), bins)
    numbers = b.Unsqueeze(b.cast_like(b.arange(bins), step), [1])
    edges = b.Floor(b.Mul(numbers, step)), b.Ceil(b.Mul(b.Add(numbers, 1), step))
    first, stop = (b.Min(b.Max(b.Add(edge, start), 0), size) for edge in edges)
    cells = b.Add(first, boxes.count_to_most(b.Sub(stop, first)))
    return Taps(b.cast(b.Min(cells, size - 1), INT64), b.Add(b.Mul(cells, 0), 1), b.Less(cells, stop))


OPERATORS = [
    Operator(
        "MaxRoiPoolGrad",
        ("dY", "X", "rois"),
        ("dX",),
        ("spatial_scale",),
        like(1),
        _standard_form,
        has_kernel=in_any_type,
    )
]
