"""Joins a head of many classes, such as a language model's, with its cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.reach import find_dependents
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, expand
from onnx_poolgrad.graph.facts import dims_of, static_shape
from onnx_poolgrad.graph.matching import SCALED, factor_of, look_through, made_by, match, op, readers
from onnx_poolgrad.graph.nodes import attributes, is_absent, is_used, op_key, required_inputs, sort
from onnx_poolgrad.operators.cross_entropy import labels_and_shares
from onnx_poolgrad.operators.quantized_product import LEVEL_FORMAT
from onnx_poolgrad.rewrites.recognise.products import Dense, dense_layer
from onnx_poolgrad.rewrites.recognise.rewriting import Rewriter

_MANY_CLASSES = 2048
_LOSS, _HITS = ("", "SoftmaxCrossEntropyLoss"), (DOMAIN, "Hits")
_TANH = op.Tanh("x")


def has_many_classes(scores: ir.Value) -> bool:
    dims = dims_of(scores)
    return len(dims) == 2 and isinstance(dims[1], int) and dims[1] >= _MANY_CLASSES


def recognise_heads(rewriter: Rewriter, wrt: Collection[ir.Value]) -> None:
    """Without `wrt`, a head is joined only with a loss that has its Hits beside it."""
    for loss in [node for node in rewriter.graph if op_key(node) == _LOSS]:
        scores, labels = required_inputs(loss, 2)
        if not has_many_classes(scores) or attributes(loss).get("reduction", "mean") not in ("mean", "sum"):
            continue
        # Hits would miss the rows of a class whose weight is 0.
        beside = [
            x
            for x in scores.consumers()
            if op_key(x) == _HITS and x.inputs[1] is labels and not loss.inputs[2:]
        ]
        varying = find_dependents(rewriter.graph, wrt)
        head = _Head(rewriter.kept, varying, scores, beside)
        has_other_uses = any(is_used(y) or y in rewriter.kept for y in loss.outputs[1:])
        if bool(wrt) == bool(beside) or has_other_uses or not varying.isdisjoint(loss.inputs[1:]):
            continue
        if head.read(scores):
            total, hits = head.build(b := rewriter.builder(loss), loss)
            hand_over_outputs(loss, b, [total, *[None] * len(loss.outputs[1:])])
            for node in beside:
                hand_over_outputs(node, rewriter.builder(node), [hits])
            head.measure_sources(rewriter.graph, b.opset)
            rewriter.remove_unused()
            sort(rewriter.graph)


class _Head:
    """Logits as a sum of at most one frozen product, one trained product and a bias, each with a factor."""

    def __init__(
        self, kept: Collection[ir.Value], varying: Collection[ir.Value], scores: ir.Value, hits: list[ir.Node]
    ) -> None:
        self._kept, self._varying, self._hits = kept, varying, hits
        classes = dims_of(scores)[1]
        assert isinstance(classes, int)
        self._classes = classes
        self._terms: dict[bool, tuple[Dense, float]] = {}
        """By whether the weights are trained."""
        self._bias: tuple[ir.Value, float] | None = None
        self._quantized: ir.Node | None = None
        self._softcap = 0.0
        self._measured: set[ir.Value] = set()

    def read(self, scores: ir.Value) -> bool:
        factor, logits = self._past_factors(scores, 1)
        if (curve := match(_TANH, logits)) and factor > 0 and self._is_inner(logits):
            self._softcap, logits = factor, curve["x"]
        if not self._add(logits, factor) or not self._terms:
            return False
        is_bias_fit = self._bias is None or self._bias[0] not in self._varying or True in self._terms
        return is_bias_fit and all(map(self._source_like, self._measured))

    def build(self, b: Builder, loss: ir.Node) -> tuple[ir.Value, ir.Value]:
        """The loss and the hits."""

        def scaled(x: ir.Value, factor: float) -> ir.Value:
            return x if math.isclose(factor, 1, rel_tol=2e-7) else b.Mul(x, factor)

        nothing = b.absent(loss.outputs[0])
        pairs, given = {False: [nothing] * 2, True: [nothing] * 2}, dict[str, Any]()
        for is_trained, (layer, factor) in self._terms.items():
            pairs[is_trained] = [b.Flatten(scaled(layer.x, factor), axis=-1), layer.w]
            given["v_transposed" if is_trained else "transposed"] = layer.transposed or None
        stored = [nothing] * 3
        if self._quantized:
            stored = list(required_inputs(self._quantized, 6)[3:])
            given |= {name: attributes(self._quantized).get(name) for name in LEVEL_FORMAT}
        bias = b.reshape(scaled(*self._bias), [self._classes]) if self._bias else nothing
        labels, shares = labels_and_shares(b, loss, required_inputs(loss, 2)[1], self._classes)
        inputs = *pairs[False], *stored, *pairs[True], bias, labels, shares
        given |= {"softcap": self._softcap or None, "only_scores": bool(self._hits) or None}
        total, *_, hits = b.multi("LinearCrossEntropy", *inputs, outputs=6, domain=DOMAIN, **given)
        if attributes(loss).get("reduction", "mean") == "mean":
            # As in the stock node, the mean of nothing is NaN.
            total = b.Add(total, b.Div(0, b.ReduceSum(shares, keepdims=0)))
        return total, hits

    def measure_sources(self, graph: ir.Graph, opset: int) -> None:
        """Gives the logits' shape to those that read it, without the logits."""
        measures = {node for value in self._measured for node in value.consumers() if node.op_type == "Shape"}

        def from_source(b: Builder, node: ir.Node) -> ir.Value:
            part = slice(attributes(node).get("start"), attributes(node).get("end"))
            x = self._source_like(required_inputs(node, 1)[0])
            assert x is not None
            return b.vector([*b.sizes(x)[:-1], self._classes][part])

        expand(graph, opset, lambda node: from_source if node in measures else None, Refusals())

    def _source_like(self, logits: ir.Value) -> ir.Value | None:
        """An input of the head that has the logits' shape but for its last axis."""
        rows = dims_of(logits)[:-1]
        inputs = [
            x for layer, _ in self._terms.values() for x in (layer.x, look_through(layer.x, traits.VIEWS))
        ]
        return next((x for x in inputs if dims_of(x)[:-1] == rows and None not in rows), None)

    def _is_inner(self, value: ir.Value) -> bool:
        """Whether the value has all classes, and need not exist. It is noted if its shape is read."""
        if len(value.uses()) > len(readers(value)):
            self._measured.add(value)
        is_private = value not in self._kept and len([x for x in readers(value) if x not in self._hits]) == 1
        return is_private and value.dtype == ir.DataType.FLOAT and dims_of(value)[-1:] == [self._classes]

    def _past_factors(self, value: ir.Value, factor: float) -> tuple[float, ir.Value]:
        """Also goes past the views that keep each row of classes whole."""
        while self._is_inner(value):
            if (view := made_by(value, *traits.VIEWS)) and dims_of(view.inputs[0])[-1:] == [self._classes]:
                value = required_inputs(view, 1)[0]
            elif (m := match(SCALED, value)) and not any(
                x in self._varying for name, x in m.values.items() if name != "x"
            ):
                factor, value = factor * factor_of(m), m["x"]
            else:
                break
        return factor, value

    def _is_bias(self, value: ir.Value) -> bool:
        shape = static_shape(value) or (0,)
        return math.prod(shape) == shape[-1] == self._classes and (len(shape) == 1 or not value.producer())

    def _add(self, value: ir.Value, factor: float) -> bool:
        if self._is_bias(value):
            is_first, self._bias = self._bias is None, (value, factor)
            return is_first
        factor, value = self._past_factors(value, factor)
        if (node := value.producer()) is None or not self._is_inner(value):
            return False
        if op_key(node) == ("", "Add"):
            terms = required_inputs(node, 2)
            is_by_row = all(self._is_bias(x) or dims_of(x) == dims_of(value) for x in terms)
            return is_by_row and all(self._add(x, factor) for x in terms)
        layer = dense_layer(node) if made_by(value, *traits.MATRIX_PRODUCTS) else None
        if op_key(node) == (DOMAIN, "QuantizedProduct"):
            x, w, addend, *stored = required_inputs(node, 6)
            if is_absent(addend) and not any(each in self._varying for each in stored):
                layer, self._quantized = Dense(x, w, bool(attributes(node).get("transposed")), None), node
        if layer is None:
            return False
        # Where nothing is differentiated, either place serves a float product.
        is_free = bool(self._hits) and node is not self._quantized and True not in self._terms
        if (is_trained := layer.w in self._varying or is_free) in self._terms:
            return False
        self._terms[is_trained] = layer, factor
        return layer.bias is None or (self._is_bias(layer.bias) and self._add(layer.bias, factor))
