"""Finds attention and dropout in a forward model, for the native kernels that store no mask and no scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import discard, stand_in_for
from onnx_poolgrad.graph.facts import Dim, fact_of
from onnx_poolgrad.graph.matching import single_number
from onnx_poolgrad.graph.nodes import (
    attributes,
    is_used,
    label,
    op_key,
    optional_input,
    output_is_used,
    rank_of,
    required_inputs,
    transposition,
)
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.operators.attention import SWAP_TIME_AND_HEADS
from onnx_poolgrad.operators.dropout import random_key

_HIDING = -1e4
"""A score that is overwritten with one this low is taken for masked."""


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


def recognise_attention(model: ir.Model, kept: Collection[ir.Value], wrt: Collection[ir.Value]) -> None:
    """Takes an inferred forward model. The values in `kept`, and the graph's outputs, stay as they are."""
    graph = model.graph
    finder = _Finder({*kept, *graph.outputs}, find_dependents(graph, wrt))
    finder.has_images = any(node.op_type in ("Conv", "ConvTranspose") for node in graph)
    for forms in ({"MatMul": finder.spelt_out, "Attention": finder.stock}, {"Dropout": finder.dropout}):
        candidates = [node for node in graph if not node.domain and node.op_type in forms]
        for node in candidates:
            if node.outputs[0].dtype != ir.DataType.FLOAT or not finder.kept.isdisjoint(node.outputs):
                continue
            b = WeightKeepingBuilder(model.opset_imports[""], label(node), graph=graph)
            if (result := forms[node.op_type](b, node)) is not None:
                stand_in_for(node, b, result)
                finder.dependents.add(result)
            discard(b)
        if candidates:
            remove_unused(graph, spared={maker for value in kept if (maker := value.producer())})


class _Finder:
    def __init__(self, kept: set[ir.Value], dependents: set[ir.Value]) -> None:
        self.kept, self.dependents, self.has_images = kept, dependents, False

    def dropout(self, b: Builder, node: ir.Node) -> ir.Value | None:
        (x,), ratio = required_inputs(node, 1), _ratio(node)
        if not ratio or x.shape is None:
            return None
        # The mask follows the order in memory, so it must be drawn in the layout that images will have.
        is_image = self.has_images and rank_of(x) > 3
        inputs = b.channels_last(x) if is_image else x, random_key(b, attributes(node).get("seed"))
        y = b.op("SeededDropout", *inputs, b.absent(x), domain=DOMAIN, ratio=ratio)
        return b.channels_first(y) if is_image else y

    def stock(self, b: Builder, node: ir.Node) -> ir.Value | None:
        given, operands, mask = attributes(node), required_inputs(node, 3), optional_input(node, 3)
        known = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale"}
        if (
            any(given[name] != (-1 if "window" in name else 0) for name in given.keys() - known)
            or any(node.inputs[4:])
            or any(map(is_used, node.outputs[1:]))
            or (ranks := {len(fact_of(x).dims or ()) for x in operands}) not in ({3}, {4})
            or mask in self.dependents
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
            if mask.shape is None or list(fact_of(mask).dims or ())[-1:] != [_dims(found.k)[2]]:
                return None
            is_flag = mask.dtype == ir.DataType.BOOL
            found.bias = b.Where(mask, b.constant(0.0), -math.inf) if is_flag else b.cast_like(mask, found.q)
        y = self._fused(b, found, node.outputs[0] if ranks == {4} else None)
        return y if y is None or ranks == {4} else b.Reshape(b.transpose(y, SWAP_TIME_AND_HEADS), [0, 0, -1])

    def spelt_out(self, b: Builder, end: ir.Node) -> ir.Value | None:
        weights, v = required_inputs(end, 2)
        softmax, dropout, is_guarded = self._softmax_before(weights)
        rank = len(fact_of(weights).dims or ())
        if softmax is None or rank not in (3, 4) or attributes(softmax).get("axis", -1) not in (-1, rank - 1):
            return None
        product, steps = self._steps_before(*required_inputs(softmax, 1))
        if product is None or any(len(fact_of(x).dims or ()) != rank for x in (*product.inputs, v)):
            return None
        (q, q_scale), (keys, k_scale) = map(self._unscaled, required_inputs(product, 2))
        k, inner_scale = self._unscaled(self._untransposed(b, keys))
        found = _Attention(q, k, v, q_scale * k_scale * inner_scale, dropout=dropout)
        if not all(self._take_in(b, found, step, place) for step, place in reversed(steps)):
            return None
        # Several masks become one that is added, and only -inf hides every score in that way.
        if not found.overwrites and any(fill is not None and fill > -math.inf for fill in found.fills):
            return None
        if (
            found.bias is not None
            and not is_guarded
            and not (found.overwrites and found.fills != [-math.inf])
        ):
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
        q_dims, k_dims, v_dims = map(_dims, operands)
        if _may_stretch([q_dims[1]], [_dims(found.k)[1]]):
            return None
        bias, scores = found.bias, [*q_dims[:3], k_dims[2]]
        if bias is not None and rank_of(bias) < 4:
            bias = b.Unsqueeze(bias, list(range(4 - rank_of(bias))))
        if _may_stretch([q_dims[1], k_dims[1], v_dims[1]], [k_dims[1], v_dims[1], k_dims[1]]) or (
            bias is not None and (rank_of(bias) > 4 or _may_stretch(scores, _dims(bias)))
        ):
            return None
        if len({q_dims[0], k_dims[0], v_dims[0]}) > 1:  # A product would broadcast a batch of one.
            batch = functools.reduce(b.maximum, [b.size(x, 0) for x in operands])
            operands = [b.Expand(x, [batch, 1, 1, 1]) for x in operands]
        turned = [(transposition(x) or (x, []))[1] == SWAP_TIME_AND_HEADS for x in operands]
        readers = [] if old is None else [node.outputs[0] for node in old.consumers()]
        turned.append(any((transposition(y) or (y, []))[1] == SWAP_TIME_AND_HEADS for y in readers))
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

    def _maker(self, value: ir.Value | None, readers: int = 1) -> ir.Node | None:
        """The node that gives a float32 value, which no more than so many nodes read."""
        if value is None or value in self.kept or value.dtype != ir.DataType.FLOAT:
            return None
        node = value.producer()
        if node is None or node.domain or value is not node.outputs[0]:
            return None
        return node if sum(reader.op_type != "Shape" for reader, _ in value.uses()) <= readers else None

    def _softmax_before(self, value: ir.Value) -> tuple[ir.Node | None, ir.Node | None, bool]:
        """The Softmax that gives these weights, the Dropout after it, and whether zeros replace its NaN."""
        dropout, readers, is_guarded = None, 1, False
        while (node := self._maker(value, readers)) is not None and node.op_type != "Softmax":
            value, readers = required_inputs(node, 1)[0], 1
            if node.op_type == "Dropout" and dropout is None and _ratio(node) is not None:
                dropout = node
            elif node.op_type == "Where" and _guards_against_nan(node):
                value, readers, is_guarded = required_inputs(node, 3)[2], 2, True
            else:
                return None, None, False
        return node, dropout, is_guarded

    def _steps_before(self, scores: ir.Value) -> tuple[ir.Node | None, list[tuple[ir.Node, int]]]:
        """The product that the scores come from, and each later node with the place where it reads them."""
        node = self._maker(scores)
        if node is None or node.op_type == "MatMul":
            return node, []
        places = {"Add": (0, 1), "Div": (0,), "Mul": (0, 1), "Where": (1, 2)}
        for place in places.get(node.op_type, ()):
            others = [x for index, x in enumerate(node.inputs) if index != place]
            if self.dependents.isdisjoint(others) and all(
                x is not None and x.shape is not None for x in others
            ):
                product, steps = self._steps_before(required_inputs(node, place + 1)[place])
                if product is not None:
                    return product, [(node, place), *steps]
        return None, []

    def _take_in(self, b: Builder, found: _Attention, step: ir.Node, place: int) -> bool:
        """Whether a step on the scores can be said as a scale and a bias."""
        inputs = required_inputs(step, len(step.inputs))
        if step.op_type == "Add":
            found.bias = inputs[1 - place] if found.bias is None else b.Add(found.bias, inputs[1 - place])
            found.fills.append(None)
        elif step.op_type in ("Div", "Mul"):
            if not (factor := _factor(step, inputs[1 - place])) or factor < 0:
                return False
            found.scale *= factor
            found.bias = found.bias and b.Mul(found.bias, factor)
        else:
            if (fill := single_number(inputs[3 - place])) is None or not fill <= _HIDING:
                return False
            is_seen = inputs[0] if place == 1 else b.Not(inputs[0])
            found.bias = b.Where(is_seen, found.bias or b.constant(0.0), fill)
            found.fills.append(fill)
        return True

    def _unscaled(self, x: ir.Value) -> tuple[ir.Value, float]:
        node = self._maker(x)
        for place in {"Div": (0,), "Mul": (0, 1)}.get(node.op_type, ()) if node else ():
            assert node is not None
            source, other = required_inputs(node, 2)[place], required_inputs(node, 2)[1 - place]
            if (
                other not in self.dependents
                and (factor := _factor(node, other))
                and fact_of(source) == fact_of(x)
            ):
                return source, factor
        return x, 1.0

    def _untransposed(self, b: Builder, keys: ir.Value) -> ir.Value:
        """PyTorch's exporter swaps the last two axes of a stack of matrices between two Reshapes."""
        dims, rank = _dims(keys), rank_of(keys)
        chain = self._chain(keys, "Reshape", "Transpose", "Reshape")
        if chain and attributes(chain[1]).get("perm") in ([0, 2, 1], (0, 2, 1)):
            k, stack = (required_inputs(node, 1)[0] for node in (chain[2], chain[1]))
            if _dims(k) == [*dims[:-2], dims[-1], dims[-2]] and _dims(stack)[1:] == _dims(k)[-2:]:
                return k
        return b.transpose(keys, [*range(rank - 2), rank - 1, rank - 2])

    def _unrepeated(self, x: ir.Value) -> tuple[ir.Value, Dim]:
        """Keys or values before each head was copied for its group of queries, and the number of copies."""
        if chain := self._chain(x, "Reshape", "Expand", "Unsqueeze"):
            copied, spaced, source = (required_inputs(node, 1)[0] for node in chain)
            if len(dims := _dims(source)) == 4 and len(wide := _dims(copied)) == 5:
                is_copy = _dims(spaced) == [*dims[:2], 1, *dims[2:]] and [*wide[:2], *wide[3:]] == dims
                if is_copy and [_dims(x)[0], *_dims(x)[2:]] == [dims[0], *dims[2:]]:
                    return source, wide[2]
        return x, 1

    def _chain(self, value: ir.Value, *op_types: str) -> list[ir.Node]:
        """The nodes of these types that lead to the value, from the last."""
        nodes: list[ir.Node] = []
        for op_type in op_types:
            if (node := self._maker(value)) is None or node.op_type != op_type:
                return []
            nodes.append(node)
            (value,) = required_inputs(node, 1)
        return nodes


def _dims(value: ir.Value) -> list[Dim]:
    return list(fact_of(value).dims or ())


def _with_nan_rows(b: Builder, bias: ir.Value) -> ir.Value:
    """A Softmax gives NaN for a row that is all -inf, where the operator would give zeros."""
    largest = b.reduce("ReduceMax", bias, [-1][: rank_of(bias)], keepdims=True)
    return b.shaped_like(b.Add(bias, b.Sub(largest, largest)), bias)


def _may_stretch(sizes: Sequence[Dim], others: Sequence[Dim]) -> bool:
    return any(size == 1 and other != 1 for size, other in zip(sizes, others, strict=True))


def _factor(node: ir.Node, operand: ir.Value) -> float | None:
    """What a Mul or a Div by a finite constant multiplies by."""
    number = single_number(operand)
    if not number or not math.isfinite(number):
        return None
    return number if node.op_type == "Mul" else 1 / number


def _ratio(dropout: ir.Node) -> float | None:
    """The share that it drops, if that is known and nothing reads its mask."""
    ratio, training = optional_input(dropout, 1), optional_input(dropout, 2)
    share = 0.5 if ratio is None else single_number(ratio)
    is_active = 0.0 if training is None else single_number(training)
    if share is None or is_active is None or not 0 <= share < 1 or output_is_used(dropout, 1):
        return None
    return share * is_active


def _guards_against_nan(where: ir.Node) -> bool:
    condition, zero, weights = required_inputs(where, 3)
    test = condition.producer()
    is_nan = test is not None and op_key(test) == ("", "IsNaN") and test.inputs[0] is weights
    return is_nan and single_number(zero) == 0 and len(condition.uses()) == 1
