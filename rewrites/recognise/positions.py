"""Finds rotary embeddings, and the products with tables of relative positions that DeBERTa's scores have."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.matching import (
    SCALED,
    Match,
    Matcher,
    Pattern,
    factor_of,
    match,
    op,
    readers,
    value_that,
)
from onnx_poolgrad.graph.nodes import attributes, transposition
from onnx_poolgrad.operators.positions import SWAP_LAST_TWO
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter
from onnx_poolgrad.rewrites.recognise.scores import fits, has_ranks, with_rank


def _on_last_axis(node: ir.Node) -> bool:
    return attributes(node).get("axis", 0) in (-1, len(dims_of(node.outputs[0])) - 1)


def _joined(first: Pattern, second: Pattern | str) -> Pattern:
    return op.Concat(first, second, when=lambda node: len(node.inputs) == 2 and _on_last_axis(node))


_TURNED = op.Add(op.Mul("x", "cos"), op.Mul(_joined(op.Neg("second"), "first"), "sin"))
_TURNED_IN_HALVES = _joined(
    op.Sub(op.Mul("first", "cos"), op.Mul("second", "sin")),
    op.Add(op.Mul("second", "cos"), op.Mul("first", "sin")),
)

_OF_RANK_3 = value_that(lambda value: len(dims_of(value)) == 3)
_PICKED = op.GatherElements(
    op.MatMul(_OF_RANK_3.named("x"), _OF_RANK_3.named("columns")),
    "all",
    when=_on_last_axis,
)
_GATHERED = op.GatheredProduct(domain=DOMAIN).named("product")


def recognise_positions(rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
    recogniser = _Recogniser(rewriter, wrt)
    rewriter.apply(recogniser.rotation, "Add", "Concat")
    rewriter.apply(recogniser.gathered_product, "GatherElements")
    rewriter.apply(recogniser.after_gathered_product, "Transpose", "Div", "Mul")


class _Recogniser:
    def __init__(self, rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
        values = {y for node in rewriter.graph for y in node.outputs}.union(
            rewriter.graph.inputs, rewriter.graph.initializers.values()
        )
        self._fixed = values.difference(find_dependents(rewriter.graph, wrt))
        self._matcher = Matcher(
            lambda x: x.producer() if x not in rewriter.kept and len(readers(x)) == 1 else None
        )

    def rotation(self, b: Builder, end: ir.Node) -> ir.Value | None:
        is_whole = end.op_type == "Add"
        for m in self._matcher.matches(_TURNED if is_whole else _TURNED_IN_HALVES, end):
            x, tables = _halved(m), [m["cos"], m["sin"]]
            if x is None or (is_whole and m["x"] is not x) or not self._fixed.issuperset(tables):
                continue
            dims, half = dims_of(m["cos"]), b.size(m["first"], 3)
            met = dims_of(x if is_whole else m["first"])
            if dims != dims_of(m["sin"]) or dims[-1:] != met[-1:] or not fits(met, dims):
                continue
            assert isinstance(half, int)
            cos, sin = (with_rank(b, y if is_whole else b.Concat(y, y, axis=-1), 4) for y in tables)
            operands = x, cos, b.Mul(sin, [-1.0] * half + [1.0] * half)
            # Before a Transpose, so that attention can still take that in.
            order = found[1] if (found := transposition(x)) and found[1][3] == 3 else [0, 1, 2, 3]
            back = [order.index(axis) for axis in range(4)]
            return b.transpose(
                b.op("Rotation", *(b.transpose(y, back) for y in operands), domain=DOMAIN), order
            )
        return None

    def gathered_product(self, b: Builder, end: ir.Node) -> ir.Value | None:
        m = self._matcher.match(_PICKED, end)
        if not m or not (spread := match(op.Expand("indices", "shape"), m["all"])) or not has_ranks(spread):
            return None
        x, table, shape = m["x"], b.transpose(m["columns"], SWAP_LAST_TWO), spread["shape"]
        if dims_of(spread["indices"])[:-2] not in ([], [1]) or dims_of(x)[0] != dims_of(table)[0]:
            return None
        indices = with_rank(b, spread["indices"], 3)
        indices = b.cast(b.Squeeze(indices, [0]), ir.DataType.INT64)
        if dims_of(indices) != dims_of(m["all"])[1:]:
            indices = b.Expand(indices, b.Slice(shape, [-2], [3]))
        if dims_of(m["all"])[:2] != dims_of(x)[:2]:  # GatherElements leaves out what lies beyond its indices.
            count = b.as_size(b.Gather(b.Concat([1, 1, 1], shape, axis=0), -3))
            x, table = b.Slice(x, [0, 0], [count, b.size(indices, 0)]), b.Slice(table, [0], [count])
        return b.op("GatheredProduct", x, table, indices, domain=DOMAIN)

    def after_gathered_product(self, b: Builder, node: ir.Node) -> ir.Value | None:
        if node.op_type == "Transpose":
            m = self._matcher.match(op.Transpose(_GATHERED), node)
            if not m or list(attributes(node).get("perm", ())) != SWAP_LAST_TWO:
                return None
            product = m.node("product")
            return b.copy(product, *product.inputs, transposed=not attributes(product).get("transposed"))[0]
        for m in self._matcher.matches(SCALED, node):
            is_fixed = self._fixed.issuperset(y for name, y in m.values.items() if name != "x")
            if (
                is_fixed
                and len(dims_of(node.outputs[0])) == 3
                and (found := self._matcher.match(_GATHERED, m["x"]))
            ):
                product = found.node("product")
                scale = attributes(product).get("scale", 1.0) * factor_of(m)
                return b.copy(product, *product.inputs, scale=scale)[0] if 1e-9 < abs(scale) < 1e9 else None
        return None


def _halved(found: Match) -> ir.Value | None:
    """The tensor of four axes whose rows were split into "first" and "second"."""
    halves, split = (found["first"], found["second"]), found["first"].producer()
    if (
        split is None
        or split.op_type != "Split"
        or tuple(split.outputs) != halves
        or not _on_last_axis(split)
    ):
        return None
    first, second = map(dims_of, halves)
    is_even = len(first) == 4 and isinstance(first[3], int) and first[3] == second[3]
    return split.inputs[0] if is_even else None
