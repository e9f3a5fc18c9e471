"""Reductions and running sums and products."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.registry import Backward, Gradients, rule, rules
from onnx_poolgrad.autodiff.rules.common import comparable, keep, mean_share, norm_slope, over_norm
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.known_values import constant_list


class _Reduction:
    """A forward reduction's axes, be they an attribute, a constant or known only at run time."""

    def __init__(self, b: Builder, n: Backward) -> None:
        self._b, self._n = b, n
        given = n.optional(1)
        known = n.attributes.get("axes", []) if given is None else constant_list(given)
        length = fact_of(given).dims
        if known is None and length == [0]:
            known = []
        if known is None and not (length and isinstance(length[0], int)):
            raise UnsupportedError("the number of its axes must be known")
        self._known = None if known is None else list(known)
        self._axes = given if known is None else list(known) or None
        self._is_noop = self._axes is None and bool(n.attributes.get("noop_with_empty_axes"))

    def aligned(self, reduced: ir.Value) -> ir.Value:
        """Something of Y's shape, in one that broadcasts against X."""
        if self._axes is None or self._n.attributes.get("keepdims", 1):
            return reduced
        return self._b.Unsqueeze(reduced, self._axes)

    def spread(self, reduced: ir.Value) -> ir.Value:
        return self._b.Expand(self.aligned(reduced), self._b.shape(self._n.x))

    def sum(self, items: ir.Value) -> ir.Value:
        """Sums something of X's shape, and keeps the axes."""
        return items if self._is_noop else self._b.ReduceSum(items, self._axes, keepdims=1)

    def again(self, op_type: str, items: ir.Value) -> ir.Value:
        """Like `sum`, for the reductions whose axes became an input later."""
        if self._known:
            return self._b.reduce(op_type, items, self._known, keepdims=True)
        return items if self._is_noop else self._b.op(op_type, items, self._axes, keepdims=1)

    def count(self) -> ir.Value:
        """The number of items in each result, as an int64 scalar."""
        b, x = self._b, self._n.x
        if self._axes is None:
            return b.constant(1) if self._is_noop else b.Size(x)
        if self._known:
            return b.scalar(product([b.size(x, axis) for axis in self._known]))
        return b.ReduceProd(b.Gather(b.shape(x), self._axes), keepdims=0)


rules(
    ReduceSum=lambda b, n: _Reduction(b, n).spread(n.dy),
    ReduceSumSquare=lambda b, n: b.Mul(n.x, _Reduction(b, n).aligned(b.Mul(n.dy, 2))),
)


@rule("ReduceMean")
def _mean(b: Builder, n: Backward) -> Gradients:
    reduction = _Reduction(b, n)
    return reduction.spread(mean_share(b, n.dy, reduction.count()))


@rule("ReduceL1", "ReduceL2")
def _norm(b: Builder, n: Backward) -> Gradients:
    p = int(n.node.op_type[-1])
    return b.Mul(norm_slope(b, n.x, p), _Reduction(b, n).aligned(over_norm(b, n.dy, n.y, p)))


@rule("ReduceLogSum")
def _log_of_sum(b: Builder, n: Backward) -> Gradients:
    reduction = _Reduction(b, n)
    return b.Expand(b.Div(reduction.aligned(n.dy), reduction.sum(n.x)), b.shape(n.x))


@rule("ReduceLogSumExp")
def _log_sum_exp(b: Builder, n: Backward) -> Gradients:
    reduction = _Reduction(b, n)
    return b.Mul(b.Exp(b.Sub(n.x, reduction.aligned(n.y))), reduction.aligned(n.dy))


@rule("ReduceMax", "ReduceMin")
def _extreme(b: Builder, n: Backward) -> Gradients:
    """Items that tie share the gradient, but in PyTorch's `max(dim)` the first one gets it all."""
    reduction, x = _Reduction(b, n), comparable(b, n.x)
    best = reduction.aligned(n.y) if x is n.x else reduction.again(n.node.op_type, x)
    winners = b.cast_like(b.Equal(x, best), x)
    if n.call.function in ("max.dim", "min.dim"):
        earlier = b.CumSum(winners, b.constant(n.call.argument(1, "dim")), exclusive=1)
        winners = keep(b, b.Equal(earlier, 0), winners)
    return b.Mul(b.cast_like(b.Div(winners, reduction.sum(winners)), n.x), reduction.aligned(n.dy))


@rule("ReduceProd")
def _product(b: Builder, n: Backward) -> Gradients:
    """The product of the other items, found without dividing by a zero."""
    reduction = _Reduction(b, n)
    is_zero = b.Equal(n.x, 0)
    zeros, nonzero = b.cast_like(is_zero, n.x), b.Where(is_zero, 1, n.x)
    others = b.Div(reduction.again("ReduceProd", nonzero), nonzero)
    return b.Mul(keep(b, b.Equal(reduction.sum(zeros), zeros), others), reduction.aligned(n.dy))


@rule("CumSum")
def _running_sum(b: Builder, n: Backward) -> Gradients:
    reverse = not n.attributes.get("reverse")
    return b.CumSum(n.dy, n.input(1), exclusive=n.attributes.get("exclusive"), reverse=reverse)


@rule("CumProd")
def _running_product(b: Builder, n: Backward) -> Gradients:
    """Nothing is divided by a zero: the first one is taken as 1, and later items have no effect."""
    axis, reverse, is_zero = n.input(1), bool(n.attributes.get("reverse")), b.Equal(n.x, 0)

    def from_here_on(products: ir.Value) -> ir.Value:
        return b.CumSum(
            b.Mul(n.dy, products), axis, exclusive=n.attributes.get("exclusive"), reverse=not reverse
        )

    is_first = b.And(is_zero, b.Equal(b.CumSum(b.cast(is_zero, ir.DataType.INT64), axis, reverse=reverse), 1))
    at_first = from_here_on(b.CumProd(b.Where(is_first, 1, n.x), axis, **n.attributes))
    return b.Where(is_first, at_first, b.Div(from_here_on(n.y), b.Where(is_zero, 1, n.x)))
