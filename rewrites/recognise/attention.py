"""Finds attention and dropout in a forward model, for the native kernels that store no mask and no scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of
from onnx_poolgrad.graph.matching import (
    ANY,
    SCALED,
    Match,
    Matcher,
    Pattern,
    factor_of,
    match,
    number,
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
from onnx_poolgrad.operators.attention import SWAP_TIME_AND_HEADS
from onnx_poolgrad.operators.dropout import random_key
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter

_HIDING = number(lambda fill: fill <= -1e4).named("fill")
"""A score that is overwritten with one this low is taken for masked."""
_STEP_ON_SCORES = (
    op.Add("x", "bias")
    | SCALED.where(lambda m: 0 < factor_of(m) < math.inf)
    | op.Where("is_seen", "x", _HIDING)
    | op.Where("is_hidden", _HIDING, "x")
)
_PRODUCT = op.MatMul("q", "keys")
_SWAPPED_AS_A_STACK = op.Reshape(
    op.Transpose(
        op.Reshape("k").named("stack"), when=lambda node: list(attributes(node).get("perm", ())) == [0, 2, 1]
    )
)
_REPEATED = op.Reshape(op.Expand(op.Unsqueeze("source").named("spaced")).named("copied"))
_ZEROS_FOR_NAN = op.Where(op.IsNaN("x", when=lambda node: len(node.outputs[0].uses()) == 1), 0, "x")


def _maybe_guarded(weights: Pattern, name: str) -> Pattern:
    return op.Where(ANY, ANY, weights, when=lambda node: match(_ZEROS_FOR_NAN, node)).named(name) | weights


_SOFTMAX = _maybe_guarded(op.Softmax("scores").named("softmax"), "guard")
_DROPPED = op.Dropout(_SOFTMAX, when=lambda node: _ratio(node) is not None).named("dropout")
_WEIGHTED_SUM = op.MatMul(_maybe_guarded(_DROPPED | _SOFTMAX, "last_guard").named("weights"), "v")


@dataclass
class _Attention:
    """Its tensors are [batch, heads, time, width]."""

    q: ir.Value
    k: ir.Value
    v: ir.Value
    scale: float = 1.0
    bias: ir.Value | None = None
    is_causal: bool = False
    dropout: ir.Node | None = None
    fills: list[float | None] = field(default_factory=list)
    """For each mask, the number that it overwrites scores with, or None if it is added."""

    @property
    def overwrites(self) -> bool:
        return len(self.fills) == 1 and self.fills[0] is not None

    def take_in(self, b: Builder, step: Match) -> None:
        """Says a step on the scores as a scale and a bias."""
        if "bias" in step:
            self.bias = step["bias"] if self.bias is None else b.Add(self.bias, step["bias"])
            self.fills.append(None)
        elif "fill" in step:
            is_seen = step["is_seen"] if "is_seen" in step else b.Not(step["is_hidden"])
            self.bias = b.Where(is_seen, self.bias or b.constant(0.0), step.number("fill"))
            self.fills.append(step.number("fill"))
        else:
            self.scale *= factor_of(step)
            self.bias = self.bias and b.Mul(self.bias, factor_of(step))


def recognise_attention(rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
    recogniser = _Recogniser(rewriter, wrt)
    rewriter.apply(recogniser.attention, "Attention", "MatMul")
    rewriter.apply(recogniser.dropout, "Dropout")


class _Recogniser:
    def __init__(self, rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
        self._kept, self._dependents = rewriter.kept, find_dependents(rewriter.graph, wrt)
        self._has_images = any(node.op_type in traits.CONVOLUTIONS for node in rewriter.graph)
        self._matcher = Matcher(self._inner_node)

    def attention(self, b: Builder, node: ir.Node) -> ir.Value | None:
        y = self._stock(b, node) if node.op_type == "Attention" else self._spelt_out(b, node)
        if y is not None:
            self._dependents.add(y)
        return y

    def dropout(self, b: Builder, node: ir.Node) -> ir.Value | None:
        (x,), ratio = required_inputs(node, 1), _ratio(node)
        if not ratio or x.shape is None:
            return None
        # The mask follows the order in memory, so it must be drawn in the layout that images will have.
        is_image = self._has_images and rank_of(x) > 3
        inputs = b.channels_last(x) if is_image else x, random_key(b, attributes(node).get("seed"))
        y = b.op("SeededDropout", *inputs, b.absent(x), domain=DOMAIN, ratio=ratio)
        return b.channels_first(y) if is_image else y

    def _stock(self, b: Builder, node: ir.Node) -> ir.Value | None:
        given, operands, mask = attributes(node), required_inputs(node, 3), optional_input(node, 3)
        known = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale"}
        if (
            any(given[name] != (-1 if "window" in name else 0) for name in given.keys() - known)
            or any(node.inputs[4:])
            or any(map(is_used, node.outputs[1:]))
            or (ranks := {len(dims_of(x)) for x in operands}) not in ({3}, {4})
            or mask in self._dependents
        ):
            return None
        if ranks == {3}:
            heads = given["q_num_heads"], given["kv_num_heads"], given["kv_num_heads"]
            split = [b.Reshape(x, [0, 0, count, -1]) for x, count in zip(operands, heads, strict=True)]
            operands = tuple(b.transpose(x, SWAP_TIME_AND_HEADS) for x in split)
        if not isinstance(width := b.size(operands[0], 3), int):
            return None
        found = _Attention(operands[0], operands[1], operands[2], is_causal=bool(given.get("is_causal")))
        found.scale = given.get("scale") or width**-0.5
        if mask is not None:
            # This operator pads a mask that is too short, where ours would broadcast it.
            if mask.shape is None or dims_of(mask)[-1:] != [dims_of(found.k)[2]]:
                return None
            is_flag = mask.dtype == ir.DataType.BOOL
            found.bias = b.Where(mask, b.constant(0.0), -math.inf) if is_flag else b.cast_like(mask, found.q)
        y = self._fused(b, found, node.outputs[0] if ranks == {4} else None)
        return y if y is None or ranks == {4} else b.Reshape(b.transpose(y, SWAP_TIME_AND_HEADS), [0, 0, -1])

    def _spelt_out(self, b: Builder, end: ir.Node) -> ir.Value | None:
        if not (m := self._matcher.match(_WEIGHTED_SUM, end)) or not (chain := self._chain_to(m["scores"])):
            return None
        (product, *steps), rank = chain, len(dims_of(m["weights"]))
        if (
            rank not in (3, 4)
            or attributes(m.node("softmax")).get("axis", -1) not in (-1, rank - 1)
            or any(len(dims_of(x)) != rank for x in (product["q"], product["keys"], m["v"]))
        ):
            return None
        (q, q_scale), (keys, k_scale) = self._unscaled(product["q"]), self._unscaled(product["keys"])
        k, inner_scale = self._unscaled(self._untransposed(b, keys))
        found = _Attention(q, k, m["v"], q_scale * k_scale * inner_scale)
        found.dropout = m.node("dropout") if "dropout" in m else None
        for step in steps:
            found.take_in(b, step)
        # Several masks become one that is added, and only -inf hides every score in that way.
        if not found.overwrites and any(fill is not None and fill > -math.inf for fill in found.fills):
            return None
        may_be_nan = "guard" not in m and "last_guard" not in m
        if found.bias is not None and may_be_nan and not (found.overwrites and found.fills != [-math.inf]):
            found.bias = _with_nan_rows(b, found.bias)
        if rank == 4:
            return self._fused(b, found, end.outputs[0])
        found.q, found.k, found.v = (b.Unsqueeze(x, [1]) for x in (found.q, found.k, found.v))
        if found.bias is not None and rank_of(found.bias) == 3:
            found.bias = b.Unsqueeze(found.bias, [1])
        y = self._fused(b, found, None)
        return None if y is None else b.Squeeze(y, [1])

    def _fused(self, b: Builder, found: _Attention, old: ir.Value | None) -> ir.Value | None:
        (k, k_copies), (v, v_copies) = self._unrepeated(found.k), self._unrepeated(found.v)
        operands = [found.q, k, v] if k_copies == v_copies else [found.q, found.k, found.v]
        q_dims, k_dims, v_dims = map(dims_of, operands)
        if _may_stretch([q_dims[1]], [dims_of(found.k)[1]]):
            return None
        bias, scores = found.bias, [*q_dims[:3], k_dims[2]]
        if bias is not None and rank_of(bias) < 4:
            bias = b.Unsqueeze(bias, list(range(4 - rank_of(bias))))
        if _may_stretch([q_dims[1], k_dims[1], v_dims[1]], [k_dims[1], v_dims[1], k_dims[1]]) or (
            bias is not None and (rank_of(bias) > 4 or _may_stretch(scores, dims_of(bias)))
        ):
            return None
        if len({q_dims[0], k_dims[0], v_dims[0]}) > 1:  # A product would broadcast a batch of one.
            batch = functools.reduce(b.maximum, [b.size(x, 0) for x in operands])
            operands = [b.Expand(x, [batch, 1, 1, 1]) for x in operands]
        turned = [(transposition(x) or (x, []))[1] == SWAP_TIME_AND_HEADS for x in operands]
        results = [] if old is None else [node.outputs[0] for node in old.consumers()]
        turned.append(any((transposition(y) or (y, []))[1] == SWAP_TIME_AND_HEADS for y in results))
        order = SWAP_TIME_AND_HEADS if sum(turned) > 2 else [0, 1, 2, 3]
        ratio = None if found.dropout is None else _ratio(found.dropout)
        y, _ = b.multi(
            "FusedAttention",
            *(b.transpose(x, order) for x in operands),
            bias or b.absent(found.q),
            random_key(b, attributes(found.dropout).get("seed"))
            if ratio and found.dropout
            else b.constant([]),
            outputs=2,
            domain=DOMAIN,
            scale=float(found.scale),
            causal=found.is_causal or None,
            ratio=ratio or None,
            time_first=sum(turned) > 2 or None,
            overwrites=found.overwrites or None,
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
        for step in self._matcher.matches(_STEP_ON_SCORES, scores):
            if self._has_fixed_operands(step) and (earlier := self._chain_to(step["x"])):
                return [*earlier, step]
        return []

    def _has_fixed_operands(self, step: Match) -> bool:
        """The operator gives no gradient to a scale or a mask."""
        operands = [value for name, value in step.values.items() if name != "x"]
        return self._dependents.isdisjoint(operands) and all(x.shape is not None for x in operands)

    def _unscaled(self, value: ir.Value) -> tuple[ir.Value, float]:
        for m in filter(self._has_fixed_operands, self._matcher.matches(SCALED, value)):
            if 0 < abs(factor_of(m)) < math.inf and fact_of(m["x"]) == fact_of(value):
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


def _serves_a_guard(node: ir.Node) -> bool:
    return node.op_type == "IsNaN" and any(match(_ZEROS_FOR_NAN, y) for y in node.outputs[0].consumers())


def _with_nan_rows(b: Builder, bias: ir.Value) -> ir.Value:
    """A Softmax gives NaN for a row that is all -inf, where the operator would give zeros."""
    largest = b.reduce("ReduceMax", bias, [-1][: rank_of(bias)], keepdims=True)
    return b.shaped_like(b.Add(bias, b.Sub(largest, largest)), bias)


def _may_stretch(sizes: Sequence[Dim], others: Sequence[Dim]) -> bool:
    return any(size == 1 and other != 1 for size, other in zip(sizes, others, strict=True))


def _ratio(dropout: ir.Node) -> float | None:
    """The share that it drops, if that is known and nothing reads its mask."""
    ratio, training = optional_input(dropout, 1), optional_input(dropout, 2)
    share = 0.5 if ratio is None else single_number(ratio)
    is_active = 0.0 if training is None else single_number(training)
    if share is None or is_active is None or not 0 <= share < 1 or output_is_used(dropout, 1):
        return None
    return share * is_active
