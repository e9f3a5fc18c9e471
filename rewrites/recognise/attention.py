"""Finds attention and dropout in a forward model, for the native kernels that store no mask and no scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.attention import after_past, attention_bias
from onnx_poolgrad.graph.builder import Builder, Size
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of
from onnx_poolgrad.graph.matching import (
    ANY,
    SCALED,
    Match,
    Matcher,
    Pattern,
    factor_of,
    look_through,
    made_by,
    match,
    op,
    readers,
    single_number,
)
from onnx_poolgrad.graph.nodes import (
    attributes,
    is_used,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
    transposition,
)
from onnx_poolgrad.operators.attention import ATTENTIONS, SWAP_TIME_AND_HEADS
from onnx_poolgrad.operators.dropout import random_key
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter
from onnx_poolgrad.rewrites.recognise.scores import STEP, Scores, has_ranks, is_regrouping, may_stretch

_PRODUCT = op.MatMul("q", "keys")
_SWAPPED_AS_A_STACK = op.Reshape(
    op.Transpose(
        op.Reshape("k").named("stack"), when=lambda node: list(attributes(node).get("perm", ())) == [0, 2, 1]
    )
)
_REPEATED = op.Reshape(op.Expand(op.Unsqueeze("source").named("spaced")).named("copied"))
_REGROUPED = op.Reshape("x", when=is_regrouping)
_ZEROS_FOR_NAN = op.Where(op.IsNaN("x", when=lambda node: len(node.outputs[0].uses()) == 1), 0, "x")


def _maybe_wrapped(weights: Pattern, name: str) -> Pattern:
    """Perhaps with zeros for NaN, under this name, and then perhaps in other leading axes."""
    inner = op.Where(ANY, ANY, weights, when=lambda node: match(_ZEROS_FOR_NAN, node)).named(name) | weights
    return op.Reshape(inner, when=is_regrouping) | inner


_SOFTMAX = _maybe_wrapped(op.Softmax("scores").named("softmax"), "guard")
_DROPPED = op.Dropout(_SOFTMAX, when=lambda node: _ratio(node) is not None).named("dropout")
_WEIGHTED_SUM = op.MatMul((_maybe_wrapped(_DROPPED, "last_guard") | _SOFTMAX).named("weights"), "v")
_STOCK_SETTINGS = ("softcap", "left_window_size", "right_window_size")


def recognise_attention(rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
    recogniser = _Recogniser(rewriter, wrt)
    rewriter.apply(recogniser.attention, "Attention", "MatMul")
    rewriter.apply(_without_views, "Reshape")
    rewriter.apply(recogniser.dropout, "Dropout")


class _Recogniser:
    def __init__(self, rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
        self._kept = rewriter.kept
        self._dependents = find_dependents(rewriter.graph, wrt)
        self._known = {y for node in rewriter.graph for y in node.outputs}
        self._has_images = any(node.op_type in traits.CONVOLUTIONS for node in rewriter.graph)
        self._matcher = Matcher(self._inner_node)

    def attention(self, b: Builder, node: ir.Node) -> Replacement | None:
        return self._stock(b, node) if node.op_type == "Attention" else self._spelt_out(b, node)

    def dropout(self, b: Builder, node: ir.Node) -> ir.Value | None:
        (x,), ratio = required_inputs(node, 1), _ratio(node)
        if not ratio or x.shape is None:
            return None
        # The mask follows the order in memory, so it must be drawn in the layout that images will have.
        is_image = self._has_images and rank_of(x) > 3
        inputs = b.channels_last(x) if is_image else x, random_key(b, attributes(node).get("seed"))
        y = b.op("SeededDropout", *inputs, b.absent(x), domain=DOMAIN, ratio=ratio)
        return b.channels_first(y) if is_image else y

    def _is_trained(self, value: ir.Value) -> bool:
        """Whether a gradient may be wanted for it. It may be newer than the search for those values."""
        if value in self._known or (node := value.producer()) is None or value.dtype != ir.DataType.FLOAT:
            return value in self._dependents
        return node.domain == DOMAIN or any(self._is_trained(x) for x in node.inputs if x)

    def _stock(self, b: Builder, node: ir.Node) -> Replacement | None:
        given, operands, mask = attributes(node), required_inputs(node, 3), optional_input(node, 3)
        known = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale"}
        if (
            given.keys() - {*known, *_STOCK_SETTINGS, "softmax_precision"}
            or given.get("softmax_precision", 0) not in (0, ir.DataType.FLOAT)
            or any(map(is_used, node.outputs[3:]))
            or (ranks := {len(dims_of(x)) for x in operands}) not in ({3}, {4})
            or (mask is not None and mask.shape is None)
            or operands[2].dtype != ir.DataType.FLOAT
        ):
            return None
        if ranks == {3}:
            heads = given["q_num_heads"], given["kv_num_heads"], given["kv_num_heads"]
            split = [b.Reshape(x, [0, 0, count, -1]) for x, count in zip(operands, heads, strict=True)]
            operands = tuple(b.transpose(x, SWAP_TIME_AND_HEADS) for x in split)
        if not isinstance(width := b.size(operands[0], 3), int):
            return None
        q, (k, v) = operands[0], after_past(b, node.inputs[4:6], *operands[1:])
        scores = Scores(b, q, self._is_trained, given.get("scale") or width**-0.5)
        scores.softcap = max(given.get("softcap", 0), 0)
        settings = {"causal": given.get("is_causal") or None}
        settings |= {name: given[name] for name in _STOCK_SETTINGS[1:] if given.get(name, -1) >= 0}
        # A cache shifts the window. And a mask that is too short is padded, where ours would broadcast it.
        if any(node.inputs[4:]) or (mask is not None and dims_of(mask)[-1:] != [dims_of(k)[2]]):
            mask, settings = attention_bias(b, node, b.opset, q, b.size(k, 2)), {}
        elif mask is not None:
            is_flag = mask.dtype == ir.DataType.BOOL
            mask = b.Where(mask, b.constant(0.0), -math.inf) if is_flag else b.cast_like(mask, q)
        if mask is not None:
            scores.add(mask, [*dims_of(q)[:3], dims_of(k)[2]])
        if (y := self._fused(b, scores, k, v, node.outputs[0] if ranks == {4} else None, settings)) is None:
            return None
        y = y if ranks == {4} else b.Reshape(b.transpose(y, SWAP_TIME_AND_HEADS), [0, 0, -1])
        return [y, k, v] if any(map(is_used, node.outputs[1:])) else y

    def _spelt_out(self, b: Builder, end: ir.Node) -> ir.Value | None:
        if not (m := self._matcher.match(_WEIGHTED_SUM, end)) or not (chain := self._chain_to(m["scores"])):
            return None
        (product, *steps), v, weights = chain, m["v"], dims_of(m["weights"])
        rank = len(dims_of(product["q"]))
        if (
            min(rank, len(weights)) < 3
            or attributes(m.node("softmax")).get("axis", -1) not in (-1, len(dims_of(m["scores"])) - 1)
            or (len(dims_of(product["keys"])), len(dims_of(v))) != (rank, len(weights))
        ):
            return None
        (q, q_scale), (keys, k_scale) = self._unscaled(product["q"]), self._unscaled(product["keys"])
        k, inner_scale = self._unscaled(self._untransposed(b, keys))
        scores = Scores(b, q, self._is_trained, q_scale * k_scale * inner_scale)
        if not all(map(scores.take_in, steps)) or len(dims_of(scores.q)) != rank:
            return None
        is_guarded = "guard" in m or "last_guard" in m
        settings = {"plain_softmax": bool(scores.terms and not is_guarded) or None}
        dropout = m.node("dropout") if "dropout" in m else None
        is_viewed = any("view" in step for step in steps) or weights != dims_of(m["scores"])
        if not is_viewed and rank == len(weights) == 4:
            return self._fused(b, scores, k, v, end.outputs[0], settings, dropout)
        operands = [scores.q, k, v]
        if is_viewed or rank != 3 or len(weights) != 3:
            # Regrouped, no operand can be broadcast any more. The first size follows from the others.
            leads = [dims_of(x)[:-2] for x in operands]
            if (
                leads[0] != leads[1]
                or leads[2] not in (leads[0], weights[:-2])
                or leads[2][1:] != weights[1:-2]
            ):
                return None
        shapes = [dims_of(scores.q), dims_of(m["scores"]), *(dims_of(step["x"]) for step in steps)]
        heads = next((dims[-3] for dims in shapes if len(dims) > 3), 1)
        if not isinstance(heads, int) or not heads or not scores.regroup(heads):
            return None
        scores.q, k, v = (self._in_heads(b, x, heads) for x in operands)
        y = self._fused(b, scores, k, v, end.outputs[0], settings, dropout)
        if y is None or dims_of(v) == dims_of(m["v"]):
            return y
        lead: list[Size] = [-1, *b.sizes(m["v"])[1:-2]]
        return b.reshape(y, [*lead, *b.sizes(y)[2:]])

    def _in_heads(self, b: Builder, x: ir.Value, heads: int) -> ir.Value:
        """With two leading axes, of which the second has this size."""
        for found in (x, *(m["x"] for m in Matcher().matches(_REGROUPED, x))):
            if len(dims := dims_of(found)) == 4 and dims[1] == heads:
                return found
        return (
            b.Unsqueeze(x, [1])
            if (rank_of(x), heads) == (3, 1)
            else b.reshape(x, [-1, heads, *b.sizes(x)[-2:]])
        )

    def _fused(
        self,
        b: Builder,
        scores: Scores,
        k: ir.Value,
        v: ir.Value,
        old: ir.Value | None,
        settings: Mapping[str, Any],
        dropout: ir.Node | None = None,
    ) -> ir.Value | None:
        """The operands are [batch, heads, time, width]."""
        (few_k, k_copies), (few_v, v_copies) = self._unrepeated(k), self._unrepeated(v)
        operands = [scores.q, few_k, few_v] if k_copies == v_copies else [scores.q, k, v]
        q_dims, k_dims, v_dims = map(dims_of, operands)
        if (
            may_stretch(
                [q_dims[1], q_dims[1], k_dims[1], v_dims[1]], [dims_of(k)[1], k_dims[1], v_dims[1], k_dims[1]]
            )
            or (terms := scores.operands([*q_dims[:3], k_dims[2]])) is None
        ):
            return None
        if len({q_dims[0], k_dims[0], v_dims[0]}) > 1:  # A product would broadcast a batch of one.
            batch = functools.reduce(b.maximum, [b.size(x, 0) for x in operands])
            operands = [b.Expand(x, [batch, 1, 1, 1]) for x in operands]
        turned = [(transposition(x) or (x, []))[1] == SWAP_TIME_AND_HEADS for x in operands]
        turned.append(old is not None and _is_turned_next(old))
        order = SWAP_TIME_AND_HEADS if sum(turned) > 2 else [0, 1, 2, 3]
        ratio = None if dropout is None else _ratio(dropout)
        y, _ = b.multi(
            "FusedAttention" if terms.bias is None else "BiasedAttention",
            *(b.transpose(x, order) for x in operands),
            terms.mask or b.absent(k),
            random_key(b, attributes(dropout).get("seed")) if ratio and dropout else b.constant([]),
            terms.bias,
            outputs=2,
            domain=DOMAIN,
            scale=float(scores.scale),
            softcap=float(scores.softcap) or None,
            ratio=ratio or None,
            time_first=sum(turned) > 2 or None,
            **terms.settings,
            **settings,
        )
        return b.transpose(y, order)

    def _inner_node(self, value: ir.Value) -> ir.Node | None:
        """The node that gives a float32 value with one reader, beside a guard's test for NaN."""
        is_shared = sum(not _serves_a_guard(node) for node in readers(value)) > 1
        return (
            None if is_shared or value in self._kept or value.dtype != ir.DataType.FLOAT else value.producer()
        )

    def _chain_to(self, scores: ir.Value) -> list[Match]:
        """The product that the scores come from, and the steps after it. Empty if there is none."""
        if product := self._matcher.match(_PRODUCT, scores):
            return [product]
        chains = [
            [*earlier, step]
            for step in self._matcher.matches(STEP, scores)
            if has_ranks(step) and (earlier := self._chain_to(step["x"]))
        ]
        # A bias may be a product too, with fewer cells than the scores.
        return min(chains, key=lambda chain: _fixed_axes(chain[0]), default=[])

    def _unscaled(self, value: ir.Value) -> tuple[ir.Value, float]:
        for m in self._matcher.matches(SCALED, value):
            is_fixed = not any(self._is_trained(x) for name, x in m.values.items() if name != "x")
            if is_fixed and 0 < abs(factor_of(m)) < math.inf and fact_of(m["x"]) == fact_of(value):
                return m["x"], factor_of(m)
        return value, 1.0

    def _untransposed(self, b: Builder, keys: ir.Value) -> ir.Value:
        """PyTorch's exporter swaps the last two axes of a stack of matrices between two Reshapes."""
        (*outer, width, time), rank = dims_of(keys), rank_of(keys)
        m = self._matcher.match(_SWAPPED_AS_A_STACK, keys)
        if m and dims_of(m["k"]) == [*outer, time, width] and dims_of(m["stack"])[1:] == [time, width]:
            return m["k"]
        return b.transpose(keys, [*range(rank - 2), rank - 1, rank - 2])

    def _unrepeated(self, x: ir.Value) -> tuple[ir.Value, Dim]:
        """Keys or values before each head was copied for its group of queries, and the number of copies."""
        m = self._matcher.match(_REPEATED, x)
        if m and len(dims := dims_of(m["source"])) == 4 and len(wide := dims_of(m["copied"])) == 5:
            is_copy = dims_of(m["spaced"]) == [*dims[:2], 1, *dims[2:]] and [*wide[:2], *wide[3:]] == dims
            if is_copy and [dims_of(x)[0], *dims_of(x)[2:]] == [dims[0], *dims[2:]]:
                return m["source"], wide[2]
        return x, 1


def _without_views(b: Builder, node: ir.Node) -> ir.Value | None:
    """Reshapes that leave attention's result as it was would keep its Transpose from cancelling."""
    source = look_through(node.outputs[0], ["Reshape"])
    if fact_of(source) != fact_of(node.outputs[0]) or not (found := transposition(source)):
        return None
    return b.Transpose(found[0], perm=found[1]) if made_by(found[0], *ATTENTIONS, domain=DOMAIN) else None


def _serves_a_guard(node: ir.Node) -> bool:
    return node.op_type == "IsNaN" and any(match(_ZEROS_FOR_NAN, y) for y in node.outputs[0].consumers())


def _fixed_axes(product: Match) -> int:
    """Along how many of four axes a product would be broadcast."""
    shapes = [[1, 1, *dims_of(product[name])][-4:] for name in ("q", "keys")]
    return sum(dims.count(1) for dims in shapes)


def _is_turned_next(y: ir.Value) -> bool:
    return any(
        _is_turned_next(node.outputs[0])
        if node.op_type == "Reshape"
        else (transposition(node.outputs[0]) or (y, []))[1] == SWAP_TIME_AND_HEADS
        for node in readers(y)
    )


def _ratio(dropout: ir.Node) -> float | None:
    """The share that it drops, if that is known and nothing reads its mask."""
    ratio, training = optional_input(dropout, 1), optional_input(dropout, 2)
    share = 0.5 if ratio is None else single_number(ratio)
    is_active = 0.0 if training is None else single_number(training)
    if share is None or is_active is None or not 0 <= share < 1 or output_is_used(dropout, 1):
        return None
    return share * is_active
