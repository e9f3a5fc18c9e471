"""Replaces nodes by what a rule builds."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnx_poolgrad.engines import ONNXRUNTIME, Engine
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.names import is_provisional, stem
from onnx_poolgrad.graph.nodes import (
    OpKey,
    attributes,
    captured,
    describe,
    detach,
    inner_nodes,
    is_used,
    label,
    op_key,
    op_name,
    required_inputs,
    subgraphs,
)
from onnx_poolgrad.graph.shape_inference import assume, declare, declared

Replacement = ir.Value | Sequence[ir.Value | None]
Rule = Callable[[Builder, ir.Node], Replacement | None]
"""Builds a node's outputs anew: None in place of an unused one, or None alone to keep the node."""
Form = Callable[..., Replacement | None]
"""A rule, or a function with its operator's own signature: see `as_rule`."""

Mends = Mapping[OpKey, Callable[[Builder, ir.Node], None]]
"""Each may change a node's attributes, or build other inputs for it."""

_OUTPUT_PLACES = "onnx_poolgrad.output_places"


class Refusals:
    """Gathers the nodes that cannot be handled, so that one error names them all."""

    def __init__(self) -> None:
        self._nodes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)

    def add(self, node: ir.Node, reason: str = "") -> None:
        function = f" {node.attributes.get_string('operator')}" if node.op_type == "ATen" else ""
        self._nodes[op_name(node) + function].append((stem(node) or label(node), reason))

    @contextlib.contextmanager
    def about(self, node: ir.Node) -> Iterator[None]:
        """Notes an UnsupportedError against the node, and names the node in any other model error."""
        try:
            yield
        except UnsupportedError as refusal:
            self.add(node, " ".join(str(refusal).split()))
        except ModelError as fault:
            if describe(node) in str(fault):
                raise
            raise type(fault)(f"{describe(node)}: {fault}") from fault

    def raise_any(self, heading: str) -> None:
        lines = []
        for op, nodes in sorted(self._nodes.items()):
            example, reason = nodes[0]
            count = "1 node:" if len(nodes) == 1 else f"{len(nodes)} nodes, such as"
            lines.append(f"  {op} ({count} {example!r})" + (f": {reason}" if reason else ""))
        if lines:
            raise UnsupportedError(f"{heading}:", *lines)


def listed(outputs: Replacement) -> list[ir.Value | None]:
    return [outputs] if isinstance(outputs, ir.Value) else list(outputs)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pauses Python's cycle collector, which would go through a growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def builder_for(node: ir.Node, opset: int, engine: Engine = ONNXRUNTIME) -> Builder:
    """A builder whose nodes are named after the one that they stand for."""
    return Builder(opset, stem(node) or label(node), engine, node.graph)


def first_of(*rules: Rule | None) -> Rule | None:
    """The rule that builds the first form on offer."""
    given = list(filter(None, rules))

    def apply(b: Builder, node: ir.Node) -> Replacement | None:
        return next((outputs for rule in given if (outputs := rule(b, node)) is not None), None)

    return apply if given else None


def as_rule(form: Form) -> Rule:
    """Calls `form(b, x, bias=None, *, axis=0)` with the inputs and attributes that it has parameters for.

    Those without a default are required. A function of `(b, node)` is a rule already.
    """
    spec = inspect.getfullargspec(form)
    if spec.args[1:] == ["node"]:
        return form
    count, needed = len(spec.args) - 1, set(spec.kwonlyargs) - set(spec.kwonlydefaults or ())

    def rule(b: Builder, node: ir.Node) -> Replacement | None:
        inputs = node.inputs if spec.varargs else node.inputs[:count]
        required_inputs(node, max(count, len(inputs)) - len(spec.defaults or ()))
        given = {
            name: value for name, value in attributes(node).items() if spec.varkw or name in spec.kwonlyargs
        }
        if missing := needed - given.keys():
            raise ModelError(f"it has no {min(missing)}")
        if clashing := given.keys() & spec.args:
            raise UnsupportedError(f"its attribute {min(clashing)!r} is unknown")
        return form(b, *inputs, **given)

    return rule


def forms_of(domain: str = "", /, **forms: Form) -> Callable[[ir.Node], Rule | None]:
    """Looks a node's rule up by its operator."""
    rules = {op_type: as_rule(form) for op_type, form in forms.items()}
    return lambda node: rules.get(node.op_type) if node.domain == domain else None


def expand(
    graph: ir.Graph,
    opset: int,
    rule_for: Callable[[ir.Node], Rule | None],
    refusals: Refusals,
    engine: Engine = ONNXRUNTIME,
) -> None:
    """Applies each node's rule, in subgraphs too. New nodes get their turn, so rules may build on others."""
    replaced = []
    for node in graph:
        for body in subgraphs(node):
            expand(body, opset, rule_for, refusals, engine)
        if (rule := rule_for(node)) is None:
            continue
        builder = builder_for(node, opset, engine)
        with refusals.about(node):
            try:
                if (outputs := rule(builder, node)) is not None:
                    stand_in_for(node, builder, outputs)
                    replaced.append(node)
            finally:
                discard(builder)
    graph.remove(replaced)  # at once, since each call goes through all the graph's outputs


def mend(model: ir.Model, mends: Mends) -> bool:
    """Changes nodes in place, in subgraphs too. Returns whether any has changed."""
    has_changed = False
    for node in [node for node in model.graph.all_nodes() if op_key(node) in mends]:
        assert node.graph is not None
        b = WeightKeepingBuilder(model.opset_imports[""], label(node))
        before = node.inputs, attributes(node)
        mends[op_key(node)](b, node)
        node.graph.insert_before(node, b.nodes)
        has_changed |= before != (node.inputs, attributes(node))
    return has_changed


def replace(node: ir.Node, builder: Builder, outputs: Replacement) -> None:
    """Puts the builder's nodes in the node's place. The new outputs take over the old ones' names."""
    assert node.graph is not None
    stand_in_for(node, builder, outputs)
    node.graph.remove(node)


def stand_in_for(node: ir.Node, builder: Builder, outputs: Replacement) -> None:
    """`replace`, but the node stays in its graph, reading nothing and read by nothing."""
    graph = node.graph
    assert graph is not None
    values = listed(outputs)
    values += [None] * (len(node.outputs) - len(values))
    for old, new in zip(node.outputs, values, strict=False):
        if new is None and is_used(old):
            raise UnsupportedError(f"its output {old.name!r} is not supported")
    pairs = [(old, new) for old, new in zip(node.outputs, values, strict=False) if new and old.name]
    for (old, _), new in zip(pairs, each_its_own(builder, [new for _, new in pairs]), strict=True):
        take_over(old, new)
    if (maker := next((value.producer() for value in values if value), None)) and maker in builder.nodes:
        _inherit_description(node, maker)
    # Constants go first, where later builders can use them too.
    graph.insert_before(graph[0], [made for made in builder.nodes if made.op_type == "Constant"])
    graph.insert_after(node, [made for made in builder.nodes if made.op_type != "Constant"])
    detach(node)


def each_its_own(b: Builder, results: Sequence[ir.Value]) -> list[ir.Value]:
    """Copies the results that are constant, repeated or not the builder's, so that each may be named."""
    free = {output for node in b.nodes if node.op_type != "Constant" for output in node.outputs}
    own = []
    for result in results:
        own.append(result if result in free else b.multi("Identity", result, outputs=1)[0])
        free.discard(result)
    return own


def discard(builder: Builder) -> None:
    """Lets go of the builder's nodes that no graph took, so that they count as nobody's consumer."""
    for node in builder.nodes:
        if node.graph is None:
            for dropped in (node, *inner_nodes(node)):
                detach(dropped)


def become_last(node: ir.Node, builder: Builder) -> None:
    """Turns the node into the builder's last one, so that whoever holds its result still does."""
    assert node.graph is not None
    *earlier, last = builder.nodes
    node.graph.insert_before(node, earlier)
    node.domain, node.op_type, node.version = last.domain, last.op_type, None
    node.attributes.clear()
    node.attributes.update(last.attributes)
    node.resize_inputs(len(last.inputs))
    for index, value in enumerate(last.inputs):
        node.replace_input_with(index, value)
    detach(last)


def needed_for(nodes: Sequence[ir.Node], results: Sequence[ir.Value | None]) -> list[ir.Node]:
    read, kept = set(results), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs):
            read.update(node.inputs, captured(node))
            kept.append(node)
    return kept[::-1]


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Gives the new value the old one's name, description and readers."""
    _inherit_description(old, new)
    assume(new, fact_of(old))
    declare(new, declared(old))
    if old.is_graph_output() and old.graph is not None:
        _replace_output(old.graph, old, new)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Remembers the outputs' places: a search for each would make many outputs cost their square."""
    places: dict[ir.Value, int] = graph.meta.setdefault(_OUTPUT_PLACES, {})
    place = places.pop(old, len(graph.outputs))
    if place >= len(graph.outputs) or graph.outputs[place] is not old:
        places.update((value, index) for index, value in enumerate(graph.outputs))
        place = places.pop(old)
    graph.outputs[place], places[new] = new, place


def _inherit_description(old: ir.Node | ir.Value, new: ir.Node | ir.Value) -> None:
    if old.name and not is_provisional(old):
        new.name = old.name
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
