"""Resize."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Forward, Gradients, rule
from onnx_poolgrad.autodiff.rules.composite import through
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.operators.resampling import resize_gradient

_POLICY, _MAPPING = "keep_aspect_ratio_policy", "coordinate_transformation_mode"


@rule("Resize", settings=[1, 2])
def _resize(b: Builder, n: Backward) -> Gradients:
    sizes = n.optional(3)
    has_sizes = sizes is not None and sizes.shape != [0]
    if has_sizes and n.attributes.get(_POLICY, "stretch") != "stretch":
        return through(_with_one_scale, b, n)[:1]
    return resize_gradient(b, n.node, n.dy, n.x, n.optional(1), None if has_sizes else n.optional(2))


def _with_one_scale(b: Builder, n: Forward) -> list[ir.Value]:
    """A policy rounds the sizes where a scale rounds them down, so X is extended and the result cut."""
    settings, rank = {name: value for name, value in n.attributes.items() if name != _POLICY}, rank_of(n.x)
    is_plain = settings.get(_MAPPING, "half_pixel") in ("half_pixel", "asymmetric")
    if not is_plain or settings.get("antialias") or settings.get("exclude_outside"):
        raise UnsupportedError(
            f"a {_POLICY} has a rule only for half_pixel and asymmetric, without antialias or exclude_outside"
        )
    axes = [axis % rank for axis in settings.get("axes", range(rank))]
    old, wanted = (b.cast(sizes, ir.DataType.FLOAT) for sizes in (b.Gather(b.shape(n.x), axes), n.input(3)))
    scale = b.op("ReduceMin" if n.attributes[_POLICY] == "not_larger" else "ReduceMax", b.Div(wanted, old))
    new = b.Floor(b.Add(b.Mul(old, scale), 0.5))
    # onnxruntime merely copies when no size changes.
    is_copy = b.Equal(b.ReduceMax(b.Abs(b.Sub(new, old))), 0)
    (extra,) = b.unpack(b.cast(b.Where(is_copy, 0, b.Ceil(b.Reciprocal(scale))), ir.DataType.INT64), 1)
    extended = b.Pad(n.x, [*[0] * rank, *(extra if axis in axes else 0 for axis in range(rank))], mode="edge")
    resized = b.Resize(extended, None, b.Expand(b.Where(is_copy, 1, scale), [len(axes)]), **settings)
    return [b.Slice(resized, [0] * len(axes), b.cast(new, ir.DataType.INT64), axes)]
