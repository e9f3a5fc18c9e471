"""Normalization and its gradient: batch, group, layer and RMS norms, with the sum and activation after.

Y is activation(norm * scale + bias + Addend). With `with_sum` the gradient also gives the Addend's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Dim, Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, rank_of, required_inputs
from onnx_poolgrad.operators.activations import (
    ACTIVATION_ATTRIBUTES,
    ACTIVATIONS,
    BY_PRODUCT,
    activated,
    before_activation,
)
from onnx_poolgrad.operators.registry import POSITIVE, Operator, in_float32, one_of

_VALID = {"activation": ACTIVATIONS, "over": one_of(("batch", "group", "last", "rms")), "groups": POSITIVE}
_SHARED = ("over", "groups", "channels_last", *ACTIVATION_ATTRIBUTES)


def normalized(
    b: Builder, x: ir.Value, scale: ir.Value | None, bias: ir.Value | None, *given: ir.Value, **settings: Any
) -> tuple[ir.Value, ...]:
    """Adds a Normalization node. `given` is nothing, or the mean and the inverse deviation."""
    inputs = (x, scale, bias, None, *(given or (None, None)))
    return b.multi("Normalization", *(v or b.absent(x) for v in inputs), outputs=4, domain=DOMAIN, **settings)


def normalization_gradients(
    b: Builder, dy: ir.Value, x: ir.Value, scale: ir.Value | None, *statistics: ir.Value, **settings: Any
) -> tuple[ir.Value, ...]:
    """Adds a NormalizationGrad node, and returns dX, dScale and dBias."""
    inputs = (dy, x, scale, None, None, *statistics, None)
    return b.multi(
        "NormalizationGrad", *(v or b.absent(x) for v in inputs), outputs=4, domain=DOMAIN, **settings
    )[:3]


def channels_first(x: ir.Value) -> dict[str, int]:
    """The layout attribute for a tensor as ONNX has it. A matrix has its channels last too."""
    return {"channels_last": int(rank_of(x) == 2)}


class _View:
    """X in a shape in which each statistic and each weight has axes of its own.

    The axes in `cells` share both. Those in `peers` share a statistic but not a weight.
    """

    def __init__(self, b: Builder, x: ir.Value, given: Mapping[str, Any]) -> None:
        self.b, self.over, self._x = b, given.get("over", "batch"), x
        sizes, self._is_last = b.sizes(x), _has_channels_last(given)
        channels, spatial = (sizes[-1], sizes[1:-1]) if self._is_last else (sizes[1], sizes[2:])
        groups = given.get("groups", 1)
        self.shape: list[Size]
        if self.over == "group" and self._is_last:
            self.shape = [sizes[0], product(spatial), groups, channels // groups]
            self.cells, self.peers = [1], [3]
        elif self.over == "group":
            self.shape = [sizes[0], groups, channels // groups, product(spatial)]
            self.cells, self.peers = [3], [2]
        elif self.over != "batch":
            self.shape, self.cells, self.peers = [product(sizes[:-1]), channels], [], [1]
        elif self._is_last:
            self.shape, self.cells, self.peers = [product(sizes[:-1]), channels], [0], []
        else:
            self.shape, self.cells, self.peers = [sizes[0], channels, product(spatial)], [0, 2], []
        lines = sizes[self.over == "group" : -2]
        self._rows = (product(lines), sizes[-2]) if self._is_last and len(sizes) > 3 else None
        self.count = product([self.shape[axis] for axis in self.cells + self.peers])

    def of(self, like_x: ir.Value) -> ir.Value:
        return self.b.reshape(like_x, self.shape)

    def restored(self, viewed: ir.Value) -> ir.Value:
        return self.b.reshape(viewed, self.b.shape(self._x))

    def weights(self, vector: ir.Value) -> ir.Value:
        return self._spread(vector, [0, *self.cells])

    def statistic(self, stored: ir.Value) -> ir.Value:
        return self._spread(stored, self.cells + self.peers)

    def stored(self, statistic: ir.Value) -> ir.Value:
        kept = [size for axis, size in enumerate(self.shape) if axis not in self.cells + self.peers]
        return self.b.reshape(statistic, kept)

    def mean(self, items: ir.Value) -> ir.Value:
        if not self.cells or not (self.peers or self._rows):
            return self.b.reduce("ReduceMean", items, self.cells + self.peers, keepdims=True)
        return self.share(self.sum_cells(items))

    def sum_cells(self, items: ir.Value) -> ir.Value:
        b = self.b
        if self._rows and self.cells:
            # onnxruntime would add all of an image's cells one after another, with a large rounding error.
            (axis,), (count, width) = self.cells, self._rows
            rows = b.reshape(items, [*self.shape[:axis], count, width, *self.shape[axis + 1 :]])
            items = b.reduce("ReduceSum", rows, [axis])
        return b.reduce("ReduceSum", items, self.cells, keepdims=True)

    def share(self, cell_sums: ir.Value) -> ir.Value:
        """The mean over all that share a statistic."""
        return self.b.Div(self.b.reduce("ReduceSum", cell_sums, self.peers, keepdims=True), self.count)

    def per_channel(self, cell_sums: ir.Value) -> ir.Value:
        return self.b.Reshape(
            self.b.reduce("ReduceSum", cell_sums, [] if self.over == "batch" else [0]), [-1]
        )

    def affine(self, items: ir.Value, factor: ir.Value, offset: ir.Value) -> ir.Value:
        b = self.b
        if self.over != "batch" or self._is_last:
            return b.Add(b.Mul(items, factor), offset)
        # With these statistics BatchNormalization does both in one pass.
        factor, offset = b.Reshape(factor, [-1]), b.Reshape(offset, [-1])
        zeros = b.zeros([self.shape[1]], factor)
        return b.BatchNormalization(items, factor, offset, zeros, zeros, epsilon=1.0)

    def _spread(self, values: ir.Value, ones: list[int]) -> ir.Value:
        return self.b.reshape(values, [1 if axis in ones else size for axis, size in enumerate(self.shape)])


def less_its_mean(b: Builder, x: ir.Value, mean: ir.Value, given: Mapping[str, Any]) -> ir.Value:
    view = _View(b, x, given)
    return x if view.over == "rms" else view.restored(b.Sub(view.of(x), view.statistic(mean)))


def _scaled_and_shifted(
    view: _View, centred: ir.Value, inverse: ir.Value, scale: ir.Value, bias: ir.Value
) -> ir.Value:
    b = view.b
    if not is_absent(scale):
        if view.cells:
            inverse = b.Mul(inverse, view.weights(scale))
        else:
            centred, inverse = b.Mul(centred, inverse), view.weights(scale)
    return b.Mul(centred, inverse) if is_absent(bias) else view.affine(centred, inverse, view.weights(bias))


def normalized_in_parts(b: Builder, node: ir.Node) -> list[ir.Value]:
    (x, scale, bias, addend, given_mean, given_inverse), given = required_inputs(node, 6), attributes(node)
    view = _View(b, x, given)
    centred = view.of(x)
    if is_absent(given_inverse):
        mean = None if view.over == "rms" else view.mean(centred)
        centred = centred if mean is None else b.Sub(centred, mean)
        variance = view.mean(b.Mul(centred, centred))
        inverse = b.Div(1, b.Sqrt(b.Add(variance, given.get("epsilon", 1e-5))))
        statistics = [
            view.stored(value) for value in (mean or b.zeros(b.shape(variance), x), inverse, variance)
        ]
    else:
        centred = centred if view.over == "rms" else b.Sub(centred, view.statistic(given_mean))
        inverse, statistics = view.statistic(given_inverse), [b.absent(x)] * 3
    y = view.restored(_scaled_and_shifted(view, centred, inverse, scale, bias))
    return [activated(b, y if is_absent(addend) else b.Add(y, addend), given), *statistics]


def _backward(b: Builder, node: ir.Node) -> Replacement:
    (dy, x, scale, bias, y, mean, inverse, addend), given = required_inputs(node, 8), attributes(node)
    view = _View(b, x, given)
    centred = view.of(x) if view.over == "rms" else b.Sub(view.of(x), view.statistic(mean))
    inverse = view.statistic(inverse)
    argument = _scaled_and_shifted(view, centred, inverse, scale, bias) if is_absent(y) else view.of(y)
    d_sum = before_activation(b, view.of(dy), argument, given)

    gain = inverse if is_absent(scale) else b.Mul(inverse, view.weights(scale))
    sums, dots = view.sum_cells(d_sum), view.sum_cells(b.Mul(d_sum, centred))
    dx = direct = b.Mul(d_sum, gain)
    if not given.get("frozen"):
        slope = b.Mul(
            view.share(b.Mul(dots, gain) if view.cells else b.Mul(direct, centred)), b.Mul(inverse, inverse)
        )
        offset = view.share(b.Mul(sums, gain) if view.cells else direct)
        dx = b.Sub(
            direct, b.Mul(centred, slope) if view.over == "rms" else view.affine(centred, slope, offset)
        )
    dx = view.restored(dx)
    return (
        dx if is_absent(addend) else b.Add(dx, addend),
        view.per_channel(b.Mul(dots, inverse)),
        view.per_channel(sums),
        view.restored(d_sum) if given.get("with_sum") else b.absent(x),
    )


def _has_channels_last(given: Mapping[str, Any]) -> bool:
    return bool(given.get("channels_last", 1)) or given.get("over") in ("last", "rms")


def _forward_shapes(node: ir.Node) -> list[Fact]:
    x, given = input_fact(node, 0), attributes(node)
    dims: list[Dim] = list(x.dims or [None, None])
    if input_fact(node, 5).dims == [0]:
        rows = [size for size in dims[:-1] if isinstance(size, int)]
        count = math.prod(rows) if rows == dims[:-1] else None
        by_kind = {
            "batch": [dims[-1 if _has_channels_last(given) else 1]],
            "group": [dims[0], given.get("groups", 1)],
        }
        return [x, *[Fact(x.dtype, by_kind.get(given.get("over", "batch"), [count]))] * 3]
    return [x, *[Fact(x.dtype, [0])] * 3]


def _backward_shapes(node: ir.Node) -> list[Fact]:
    x, given = input_fact(node, 1), attributes(node)
    weights = Fact(x.dtype, [(x.dims or [None, None])[-1 if _has_channels_last(given) else 1]])
    return [x, weights, weights, x if given.get("with_sum") else Fact(x.dtype, [0])]


def _has_kernel(node: ir.Node) -> bool:
    return in_float32(node) and bool(attributes(node).get("channels_last", 1))


OPERATORS = [
    Operator(
        "Normalization",
        ("X", "scale", "bias", "Addend", "given_mean", "given_inverse"),
        ("Y", "mean", "inverse", "variance"),
        (*_SHARED, "epsilon"),
        _forward_shapes,
        normalized_in_parts,
        _VALID,
        has_kernel=_has_kernel,
    ),
    Operator(
        "NormalizationGrad",
        ("dY", "X", "scale", "bias", "Y", "mean", "inverse", "Addend"),
        ("dX", "dScale", "dBias", "dSum"),
        (*_SHARED, "frozen", "with_sum", BY_PRODUCT),
        _backward_shapes,
        _backward,
        _VALID,
        has_kernel=_has_kernel,
    ),
]
