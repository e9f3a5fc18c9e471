"""Keeps the forward pass's tensors for the backward pass as bfloat16, wherever that may read them rounded.

The forward pass itself reads nothing that is rounded.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import builder_for
from onnx_poolgrad.graph.facts import Fact, dims_of, fact_of
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.names import give_provisional_name, stem
from onnx_poolgrad.graph.nodes import attributes, is_absent, op_key, required_inputs, sort
from onnx_poolgrad.graph.shape_inference import assume, declare
from onnx_poolgrad.graph.tidying import Unused, remove_unused
from onnx_poolgrad.graph.walking import downstream, item_inputs, uses_past
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.operators.storage import is_marking
from onnx_poolgrad.rewrites.memory.recomputing import forward_and_backward
from onnx_poolgrad.rewrites.memory.rounding import Rounding, Use

_FLOAT = ir.DataType.FLOAT
_NORM, _GRADIENT, _KEEPING, _FROM_KEPT = (
    "Normalization",
    "NormalizationGrad",
    "KeepingNormalization",
    "FromKept",
)
_STATISTICS = {_NORM: (4, 5), _GRADIENT: (5, 6)}
"""The places of the mean and the inverse deviation among the inputs."""
_SCALE, _BIAS, _ADDEND, _Y = 1, 2, 3, 4


def narrow_kept(graph: ir.Graph, opset: int, spared: Unused) -> None:
    sort(graph)
    narrowing = _Narrowing(graph, opset)
    # A later norm may read an earlier one's result, and lets go of it first.
    for norm in [node for node in reversed(graph) if op_key(node) == (DOMAIN, _NORM)]:
        narrowing.keep_input(norm)
    remove_unused(graph, spared)
    _Narrowing(graph, opset).keep_others()
    remove_unused(graph, spared)


def widen_kept(graph: ir.Graph, opset: int, spared: Unused) -> None:
    """Undoes `narrow_kept`."""
    places = {node: place for place, node in enumerate(graph)}
    for node in [node for node in graph if node.domain == DOMAIN]:
        if node.op_type == "Narrow":
            (x,), (narrow, done) = required_inputs(node, 1), node.outputs
            _redirect(_in_order(_past_views(narrow, places), places), narrow, x, opset)
            for reader, index in done.uses():
                _leave_out(reader, index, opset)
        elif node.op_type == "Widen":
            node.outputs[0].replace_all_uses_with(required_inputs(node, 1)[0])
        elif node.op_type == _KEEPING:
            _restore_norm(node, places, opset)
    remove_unused(graph, spared)


class _Narrowing:
    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._graph, self._opset = graph, opset
        self._forward, self._backward = forward_and_backward(graph)
        self._places = {node: place for place, node in enumerate(graph)}
        self._early, self._late, self._rounding = (
            set(self._forward),
            set(self._backward),
            Rounding(self._backward),
        )
        data = [x for x in graph.inputs if not x.is_initializer()]
        self._from_data = downstream(graph, data, item_inputs)

    def keep_input(self, norm: ir.Node) -> None:
        """The norm narrows its input itself, for its gradient and for its copies in the backward pass."""
        if norm.op_type != _NORM or not SCHEMAS[_NORM].has_kernel(norm):
            return
        x = required_inputs(norm, 1)[0]
        family = _past_views(look_through(x, traits.VIEWS), self._places)
        if any(op_key(node) == op_key(norm) and not i and self._is_own(node, norm, 0) for node, i in family):
            return
        own = [(node, index) for node, index in _past_views(x, self._late) if self._is_own(norm, node, index)]
        others = [use for use in family if use[0] is not norm and use[0] not in self._early]
        gradients = [node for node, _ in own if node.op_type == _GRADIENT]
        results = [node.outputs[0] for node, _ in own if node.op_type == _NORM]
        judged = {(node, _Y) for node in gradients}
        rounded = [use for y in results for use in y.uses() if use not in judged]
        if not (
            gradients
            and self._is_activation(x)
            and all(self._rounding.suits(use) for use in others if use not in own)
            and all(self._rounding.suits(use, keeps_sign=False) for use in rounded)
            and all(_is_marked_for(norm, node, results) for node in gradients)
        ):
            return
        norm.op_type = _KEEPING
        norm.resize_outputs(5)
        kept = norm.outputs[4]
        give_provisional_name(kept, f"{stem(x)}/kept")
        declare(kept, Fact())
        assume(kept, Fact(ir.DataType.BFLOAT16, dims_of(x)))
        _redirect(_in_order(own, self._places), x, kept, self._opset)
        for node, _ in own:
            for index in (_STATISTICS[node.op_type][0], *[_Y] * (node in gradients)):
                _leave_out(node, index, self._opset)
            node.op_type += _FROM_KEPT

    def keep_others(self) -> None:
        for node in self._forward:
            for x in node.outputs[: 0 if node.op_type in traits.VIEWS else None]:
                uses = self._late_uses(x) if self._is_activation(x) else []
                if uses and all(map(self._rounding.suits, uses)):
                    self._keep(x, node, _in_order(uses, self._places))

    def _keep(self, x: ir.Value, maker: ir.Node, uses: list[Use]) -> None:
        b = Builder(self._opset, stem(x))
        narrow, done = b.multi("Narrow", x, outputs=2, domain=DOMAIN)
        self._graph.insert_after(maker, b.nodes)  # while it is still in the cache
        if (taker := next(self._absent_inputs_after(maker), None)) is not None:
            taker[0].replace_input_with(taker[1], done)
        if all(map(_reads_bfloat16, uses)):
            _redirect(uses, x, narrow, self._opset)
            return
        b, first = Builder(self._opset, stem(x)), uses[0][0]
        wide = b.op("Widen", narrow, self._latest_before(first) or done, domain=DOMAIN)
        self._graph.insert_before(first, b.nodes)
        _redirect(uses, x, wide, self._opset)

    def _is_activation(self, x: ir.Value) -> bool:
        is_held = x.is_graph_output() or look_through(x, traits.VIEWS).is_graph_input()
        return x in self._from_data and x.dtype == _FLOAT and len(dims_of(x)) > 1 and not is_held

    def _late_uses(self, x: ir.Value) -> list[Use]:
        return [use for use in _past_views(x, self._places) if use[0] not in self._early]

    def _is_own(self, norm: ir.Node, node: ir.Node, index: int) -> bool:
        """Whether the node, which reads the norm's X, is its gradient or a later copy."""
        if node.domain != DOMAIN or node.op_type not in _STATISTICS or node not in self._late:
            return False
        inputs, given = required_inputs(node, len(node.inputs)), required_inputs(norm, 6)[4:]
        statistics = norm.outputs[1:3] if is_absent(given[1]) else given
        pairs = zip(statistics, (inputs[place] for place in _STATISTICS[node.op_type]), strict=True)
        return (
            index == (node.op_type == _GRADIENT)
            and self._places[node] > self._places[norm]
            and all(attributes(node).get(key) == attributes(norm).get(key) for key in ("over", "groups"))
            and all(itertools.starmap(_are_alike, pairs))
        )

    def _absent_inputs_after(self, start: ir.Node) -> Iterator[Use]:
        """Where the forward pass can wait for a node, which a runtime might otherwise put off."""
        for node in self._forward:
            if node.domain == DOMAIN and self._places[node] > self._places[start]:
                for index, x in enumerate(required_inputs(node, len(node.inputs))):
                    if is_absent(x) and x.dtype == _FLOAT and not made_by(x, "Narrow", domain=DOMAIN):
                        yield node, index

    def _latest_before(self, reader: ir.Node) -> ir.Value | None:
        earlier = (node for node in reversed(self._backward) if self._places[node] < self._places[reader])
        results = (node.outputs[0] for node in earlier if node.op_type not in traits.VIEWS | {"Slice"})
        return next((y for y in results if self._is_activation(y) and y in self._rounding.gradients), None)


def _reads_bfloat16(use: Use) -> bool:
    """The kernels for Winograd's method and for groups are faster from float32."""
    (node, index), given = use, attributes(use[0])
    if node.domain != DOMAIN or not node.op_type.endswith("WeightGrad") or index != 1:
        return False
    is_product = max(given.get("kernel_shape", [1])) == 1 or max(given.get("strides", [1])) > 1
    return is_product and given.get("group", 1) == 1 and SCHEMAS[node.op_type].has_kernel(node)


def _is_marked_for(norm: ir.Node, gradient: ir.Node, copies: list[ir.Value]) -> bool:
    """Whether the norm's marks, if the gradient reads any, are the decisions that it would have taken."""
    own, its = required_inputs(norm, 4), required_inputs(gradient, 5)
    return not is_marking(gradient) or (
        attributes(gradient)["activation"] == attributes(norm).get("activation")
        and all(_are_alike(own[index], its[index + 1]) for index in (_SCALE, _BIAS))
        and (is_absent(its[_Y]) if is_absent(own[_ADDEND]) else its[_Y] in (norm.outputs[0], *copies))
    )


def _are_alike(one: ir.Value, other: ir.Value) -> bool:
    is_same = look_through(one, traits.VIEWS) is look_through(other, traits.VIEWS)
    return is_same or (is_absent(one) and is_absent(other))


def _restore_norm(norm: ir.Node, places: dict[ir.Node, int], opset: int) -> None:
    (x, _, _, addend, mean, inverse), y = required_inputs(norm, 6), norm.outputs[0]
    readers = _in_order(_past_views(norm.outputs[4], places), places)
    _redirect(readers, norm.outputs[4], x, opset)
    for node, _ in readers:
        node.op_type = node.op_type.removesuffix(_FROM_KEPT)
        node.replace_input_with(_STATISTICS[node.op_type][0], norm.outputs[1] if is_absent(inverse) else mean)
        if node.op_type == _NORM:
            y = node.outputs[0]
        elif is_marking(node) and not is_absent(addend):
            node.replace_input_with(_Y, y)
    norm.op_type = _NORM
    for view in norm.outputs[4].consumers():
        view.replace_input_with(0, x)
    norm.resize_outputs(4)


def _in_order(uses: list[Use], places: dict[ir.Node, int]) -> list[Use]:
    return sorted(uses, key=lambda use: places[use[0]])


def _past_views(x: ir.Value, among: Container[ir.Node]) -> list[Use]:
    return list(
        uses_past(x.uses(), lambda node, index: node.op_type in traits.VIEWS and not index and node in among)
    )


def _redirect(uses: list[Use], old: ir.Value, new: ir.Value, opset: int) -> None:
    """Each use reads the new tensor, through the same views as it read the old one."""
    made = {old: new}

    def renewed(x: ir.Value, b: Builder) -> ir.Value:
        if x not in made:
            view = x.producer()
            assert view is not None
            (made[x],) = b.copy(view, renewed(required_inputs(view, 1)[0], b), *view.inputs[1:])
            assume(made[x], Fact(new.dtype, fact_of(x).dims))
        return made[x]

    for node, index in uses:
        assert node.graph is not None
        b = builder_for(node, opset)
        node.replace_input_with(index, renewed(required_inputs(node, index + 1)[index], b))
        node.graph.insert_before(node, b.nodes)


def _leave_out(node: ir.Node, index: int, opset: int) -> None:
    assert node.graph is not None
    b = builder_for(node, opset)
    node.replace_input_with(index, b.constant([], _FLOAT))
    node.graph.insert_before(node.graph[0], b.nodes)
