"""Keeps fewer of the forward pass's tensors for the backward pass, which then computes them again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.recipe import GRADIENT_NORM, STATUS
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import builder_for, needed_for
from onnx_poolgrad.graph.facts import dims_of, is_float
from onnx_poolgrad.graph.matching import look_through
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs, sort, subgraphs
from onnx_poolgrad.graph.waiting import delayed, ordering_token
from onnx_poolgrad.graph.walking import downstream
from onnx_poolgrad.rewrites.memory.segments import best_cuts

_CHEAP = ("Activation", "Normalization", "SeededDropout")
_CHEAP_AFTER_THOSE = ("Mul", "Transpose", *traits.VIEWS)
_USUAL_SIZE = 32
"""Stands for a size that is known only at run time."""
_MOST_STEPS = 2
_AGAIN = "/again"


def recompute(graph: ir.Graph, opset: int, in_segments: bool) -> None:
    """Drops what one pass over memory restores; `in_segments`, all but a few tensors along the depth."""
    sort(graph)
    passes = _Passes(graph)
    if not passes.backward or not passes.sizes:
        return
    cheap = passes.cheap_values()
    plan = passes.between_cuts(cheap) if in_segments else _Plan(cheap, cheap, [0])
    _Copier(graph, opset, passes, plan).redirect()


def is_costly_copy(node: ir.Node) -> bool:
    """Whether it is a product or attention that is computed again, as only segments have it."""
    is_costly = any(word in node.op_type for word in ("Attention", "Conv", "Gemm", "MatMul", "Product"))
    return is_costly and _AGAIN + "/" in (node.name or "")


def measure_early(graph: ir.Graph) -> None:
    """Moves each Shape node to just after its tensor, which it would otherwise keep alive."""
    for node in [node for node in graph if node.op_type in traits.SHAPE_ONLY and not node.domain]:
        if (maker := required_inputs(node, 1)[0].producer()) is not None:
            graph.insert_after(maker, node)


def forward_and_backward(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Node]]:
    """The nodes of a sorted graph's two passes. The update and the recipe belong to neither."""
    names = {y: y.name or "" for y in graph.outputs if y.name not in (GRADIENT_NORM, STATUS)}
    gradients = [y for y, name in names.items() if name.endswith(GRAD_SUFFIX)]
    results = [y for y, name in names.items() if not name.endswith((GRAD_SUFFIX, NEXT_SUFFIX))]
    forward = dict.fromkeys(needed_for(list(graph), results))
    return list(forward), [node for node in needed_for(list(graph), gradients) if node not in forward]


class _Plan(NamedTuple):
    dropped: set[ir.Value]
    transient: set[ir.Value]
    """Those that a segment's copy does not keep either: each is made once more when its own turn comes."""
    cuts: list[int]
    late: frozenset[ir.Value] = frozenset()
    """Those that pass a cut, but are kept only from when the backward pass first needs one of them."""


class _Passes:
    def __init__(self, graph: ir.Graph) -> None:
        self.forward, self.backward = forward_and_backward(graph)
        self.places = {node: place for place, node in enumerate(self.forward)}
        self.sizes = self._activations(graph)
        self.saved = {x for node in self.backward for x in _contents_read(node) if x in self.sizes}
        # A subgraph may read a value without having it as an input, and a copy could not take its place.
        self.fixed = {x for x in self.sizes if x.is_graph_output() or _is_captured(x) or _is_drawn(x)}

    def _activations(self, graph: ir.Graph) -> dict[ir.Value, int]:
        """The bytes of each forward tensor that follows from the data, and is no mere statistic."""
        data = [value for value in graph.inputs if not value.is_initializer()]
        from_data, sizes = downstream(self.forward, data, _contents_read), dict[ir.Value, int]()
        for node in self.forward:
            counted = node.outputs[:1] if node.op_type.endswith("Normalization") else node.outputs
            sizes |= {y: _bytes(y) for y in counted if y in from_data and y.name and len(dims_of(y)) > 1}
        return sizes

    def cheap_values(self) -> set[ir.Value]:
        """Those that a cheap node makes of tensors which are kept anyway."""
        kept, steps = {_buffer(x) for x in self.saved}, dict[ir.Value, int]()
        for node in self.forward:
            y, read = node.outputs[0], [x for x in _contents_read(node) if x in self.sizes]
            if node.domain == DOMAIN:
                # With channels first a norm has no kernel, and takes several passes.
                is_cheap = node.op_type in _CHEAP and bool(attributes(node).get("channels_last", 1))
            else:
                is_cheap = node.op_type in _CHEAP_AFTER_THOSE and not steps.keys().isdisjoint(read)
            if is_cheap and y not in self.fixed and all(x in steps or _buffer(x) in kept for x in read):
                # Along a chain of residual sums, each would otherwise be made from the start.
                count = sum(steps.get(x, 0) for x in read) + (node.op_type not in traits.VIEWS)
                steps |= {y: count} if count <= _MOST_STEPS else {}
        return steps.keys() & self.sizes.keys()

    def between_cuts(self, cheap: set[ir.Value]) -> _Plan:
        """Cuts the forward pass into segments, and drops all that passes no cut. The last runs only once."""
        count = len(self.forward)
        spans = {x: (self.places[_maker(x)], self._last_reader(x)) for x in self.sizes}
        crossing, stored, largest = np.zeros((3, count + 1))
        for x, (born, last) in spans.items():
            crossing[born + 1 : last + 1] += self.sizes[x]
            largest[born] = max(largest[born], self.sizes[x])
        for x in {_buffer(x) for x in self.saved - cheap} & spans.keys():
            stored[spans[x][0] + 1] += self.sizes[x]
        cuts, first_kept = best_cuts(crossing[:count], stored.cumsum(), largest)

        def passing(some: list[int]) -> set[ir.Value]:
            return {x for x, (born, last) in spans.items() if any(born < cut <= last for cut in some)}

        dropped = {x for x, (born, _) in spans.items() if born < cuts[-1] or x in cheap}
        dropped -= self.fixed | passing(cuts[first_kept:])
        late = dropped & passing(cuts[:first_kept])
        return _Plan(dropped, cheap - late, cuts, frozenset(late))

    def _last_reader(self, x: ir.Value) -> int:
        readers = [node for node in x.consumers() if node in self.places and node.op_type != "Shape"]
        return max(self.places[node] for node in (*readers, _maker(x)))


class _Copier:
    """Makes the backward pass read copies, which cannot run before the gradient has come near them."""

    def __init__(self, graph: ir.Graph, opset: int, passes: _Passes, plan: _Plan) -> None:
        self._graph, self._opset, self._passes, self._plan = graph, opset, passes, plan
        self._dropped = plan.dropped
        self._copies: dict[ir.Value, ir.Value] = {}

    def redirect(self) -> None:
        depths: dict[ir.Node | None, int] = {}
        for node in self._graph:
            depths[node] = 1 + max((depths.get(x.producer(), 0) for x in node.inputs if x), default=0)
        tensors = (y for node in reversed(self._passes.forward) for y in node.outputs if _can_signal(y))
        signal = next(tensors, None)
        for node in self._passes.backward:
            if signal is not None and (wanted := [x for x in _contents_read(node) if x in self._dropped]):
                self._copy(wanted, node, signal)
                for index, x in enumerate(node.inputs):
                    if x in self._dropped and x is not None:
                        node.replace_input_with(index, self._copies[x])
            if _can_signal(node.outputs[0]) and (signal is None or depths[node] > depths[signal.producer()]):
                signal = node.outputs[0]

    def _copy(self, wanted: Sequence[ir.Value], before: ir.Node, signal: ir.Value) -> None:
        pending, makers = list(wanted), set[ir.Node]()
        for x in pending:
            if x in self._dropped and x not in self._copies and (maker := _maker(x)) not in makers:
                makers.add(maker)
                pending += _contents_read(maker)
        b = builder_for(before, self._opset)
        b.scope += _AGAIN
        fresh: dict[ir.Value, ir.Value] = {}
        for node in sorted(makers, key=self._passes.places.__getitem__):
            inputs = [x and (fresh.get(x) or self._copies.get(x, x)) for x in node.inputs]
            if node.op_type == "Normalization" and is_absent(required_inputs(node, 6)[5]):
                inputs[4:] = node.outputs[1:3]
            if fresh.keys().isdisjoint(node.inputs):
                inputs = self._held_back(b, node, inputs, ordering_token(b, signal))
            pairs = zip(node.outputs, b.copy(node, *inputs), strict=True)
            fresh |= {old: b.shaped_like(new, old) for old, new in pairs if old in self._dropped}
        self._copies |= {old: fresh[old] for old in self._worth_keeping(list(fresh), wanted)}
        self._graph.insert_before(before, b.nodes)

    def _worth_keeping(self, made: list[ir.Value], wanted: Sequence[ir.Value]) -> list[ir.Value]:
        plan, births = self._plan, {x: self._passes.places[_maker(x)] for x in made}
        if plan.transient.issuperset(made):
            return made
        newest = max(births.values())
        start = max(cut for cut in plan.cuts if cut <= newest)
        return [
            x
            for x in made
            if x in wanted or x in plan.late or (births[x] >= start and x not in plan.transient)
        ]

    def _held_back(
        self, b: Builder, node: ir.Node, inputs: list[ir.Value | None], token: ir.Value
    ) -> list[ir.Value | None]:
        """An absent input of ours can do the waiting, and then a standard form has no trace of it."""
        if node.domain == DOMAIN and self._opset >= 14:
            for index, x in enumerate(inputs):
                if x is not None and is_absent(x) and x.dtype == token.dtype:
                    return [*inputs[:index], b.Reshape(token, [0], allowzero=1), *inputs[index + 1 :]]
        first = next(x for x in inputs if x is not None and x.shape)
        late = delayed(b, first, token)
        return [late if x is first else x for x in inputs]


def _can_signal(value: ir.Value) -> bool:
    return bool(value.name) and is_float(value) and len(dims_of(value)) > 1


def _contents_read(node: ir.Node) -> list[ir.Value]:
    return [] if node.op_type in traits.SHAPE_ONLY else [x for x in node.inputs if x is not None]


def _maker(x: ir.Value) -> ir.Node:
    node = x.producer()
    assert node is not None
    return node


def _buffer(x: ir.Value) -> ir.Value:
    return look_through(x, traits.VIEWS)


def _bytes(x: ir.Value) -> int:
    sizes = (size if isinstance(size, int) else _USUAL_SIZE for size in dims_of(x))
    return math.prod(sizes) * (
        4 if x.dtype is None or x.dtype.name == "STRING" else math.ceil(x.dtype.itemsize)
    )


def _is_captured(x: ir.Value) -> bool:
    return any(node.graph is not x.graph for node in x.consumers())


def _is_drawn(x: ir.Value) -> bool:
    """Whether its node might give another result the second time, or cannot be copied."""
    node = _maker(x)
    is_known = node.domain in ("", DOMAIN)
    return is_random(node) or not is_known or bool(subgraphs(node))
