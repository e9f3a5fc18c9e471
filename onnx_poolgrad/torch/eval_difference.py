"""Notes in a forward model how the module differs in `eval()`. `inference/eval_patch.py` applies that.

The two graphs' nodes are paired. Where a pair's inputs differ, the note rebuilds the input from unpaired
nodes. Any pairing thus gives the graph of `eval()`; a good one keeps the layers out of the note.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable

import onnx_ir as ir

from onnx_poolgrad.autodiff.running_statistics import uses_batch_statistics
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.nodes import attributes, is_used, model_nodes, optional_input, subgraphs, tensor_of
from onnx_poolgrad.graph.pytorch_calls import STACK_KEY, TRAINING_ONLY_KEY
from onnx_poolgrad.graph.tidying import remove_unused, tidy
from onnx_poolgrad.inference.eval_patch import write_eval_patch


def note_eval_difference(model: ir.Model, evaluating: ir.Model) -> None:
    """Both are inferred and free of unused nodes. `evaluating` becomes the note."""
    pairs = _Pairs(model.graph, evaluating.graph)
    graph, patch = model.graph, evaluating.graph
    sites: dict[str, ir.Value] = {}

    def site_for(old: ir.Value) -> ir.Value:
        node = ir.node("Identity", [old], name=f"training_only_{len(sites)}")
        node.metadata_props[TRAINING_ONLY_KEY] = "1"
        (site,) = node.outputs
        site.name, site.type, site.shape = node.name, old.type, old.shape
        graph.append(node)
        return site

    for ours, theirs in pairs.nodes.items():
        for index, (old, new) in enumerate(zip(ours.inputs, theirs.inputs, strict=True)):
            if old is not None and new is not None and not pairs.are_same(old, new):
                ours.replace_input_with(index, site := site_for(old))
                sites[site.name or ""] = new
    for index, new in _paired_outputs(graph, patch):
        if not pairs.are_same(old := graph.outputs[index], new):
            graph.outputs[index] = site = site_for(old)
            if old.producer() is not None:
                site.name, old.name = old.name, site.name
            sites[site.name or ""] = new
    if not sites:
        return
    graph.sort()
    _cut_out(patch, pairs.values, sites)
    tidy(evaluating)
    parts: list[ir.Model | ir.Graph | ir.Node | ir.Value] = [evaluating, patch, *model_nodes(evaluating)]
    for described in (*parts, *named_values(patch).values()):
        described.metadata_props.clear()
    write_eval_patch(model, evaluating)


def _cut_out(patch: ir.Graph, paired: dict[ir.Value, ir.Value], sites: dict[str, ir.Value]) -> None:
    """Leaves only what gives the sites' values from the paired ones."""
    for value in named_values(patch).values():
        value.name = f"eval/{value.name}"
    results = [
        ir.node("Identity", [new], outputs=[ir.Value(name=name, type=new.type)])
        for name, new in sites.items()
    ]
    patch.extend(results)
    patch.outputs[:] = [node.outputs[0] for node in results]
    sources = {old: ir.Value(name=old.name, type=old.type, shape=old.shape) for old in paired.values()}
    for new, old in paired.items():
        new.replace_all_uses_with(sources[old])
    patch.inputs.clear()
    remove_unused(patch)
    patch.inputs.extend(filter(is_used, sources.values()))
    for name, value in list(patch.initializers.items()):
        node = ir.node("Constant", [], {"value": tensor_of(value)}, outputs=[ir.Value(name=name)])
        value.replace_all_uses_with(node.outputs[0])
        patch.insert_before(patch[0], node)
        del patch.initializers[name]


def _paired_outputs(training: ir.Graph, evaluating: ir.Graph) -> list[tuple[int, ir.Value]]:
    """In order, but for losses. What only one mode returns, such as an auxiliary head, comes last."""
    pairs = list(enumerate(evaluating.outputs))
    if [*map(_form, training.outputs)] == [*map(_form, evaluating.outputs)]:
        return pairs
    places = [index for index, value in enumerate(training.outputs) if fact_of(value).dims != []]
    pairs = list(
        zip(places, (value for value in evaluating.outputs if fact_of(value).dims != []), strict=False)
    )
    for index, new in pairs:
        if _form(old := training.outputs[index]) != _form(new):
            raise UnsupportedError(
                f"the module's output {old.name!r} is {old.dtype} {old.shape} in training, but {new.dtype} "
                f"{new.shape} in eval(); pass follow_eval=False to give the inference model the former"
            )
    return pairs


def _form(value: ir.Value) -> Hashable:
    dims = fact_of(value).dims
    return value.dtype, (dims and tuple(dim if isinstance(dim, int) else None for dim in dims)) or ()


class _Pairs:
    def __init__(self, training: ir.Graph, evaluating: ir.Graph) -> None:
        self.nodes: dict[ir.Node, ir.Node] = {}
        """The node of `eval()` for a node of training."""
        self.values = dict(zip(evaluating.inputs, training.inputs, strict=True))
        """The value of training for a value of `eval()`."""
        self._evaluating = evaluating
        for name, stored in evaluating.initializers.items():
            namesake = training.initializers.get(name)
            if namesake is not None and _contents(namesake) == _contents(stored):
                self.values[stored] = namesake
        # Nodes that may pair read the same value, or come from the same line of the same layer.
        candidates: dict[Hashable, list[ir.Node]] = collections.defaultdict(list)
        for node in filter(_can_pair, training):
            for clue in (*map(self._source, node.inputs), _origin(node)):
                candidates[_operation(node), clue].append(node)
        for new in filter(_can_pair, evaluating):
            if uses_batch_statistics(new):
                continue
            clues = [self.values[v] for v in map(self._source, new.inputs) if v in self.values]
            found = (old for clue in (*clues, _origin(new)) for old in candidates[_operation(new), clue])
            if free := [old for old in found if old not in self.nodes]:
                old = max(free, key=lambda old: self._likeness(old, new))
                self.nodes[old] = new
                self.values.update(zip(new.outputs, old.outputs, strict=False))

    def are_same(self, old: ir.Value | None, new: ir.Value | None) -> bool:
        old, new = self._source(old), self._source(new)
        if old is None or new is None:
            return old is new
        if self.values.get(new) is old:
            return True
        is_literal = not old.is_initializer() and not new.is_initializer()
        first, second = constant(old), constant(new)
        if first is None or second is None or not is_literal:
            return False
        return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())

    def _likeness(self, old: ir.Node, new: ir.Node) -> tuple[bool, int, bool, int]:
        same = [(self.are_same(a, b), a) for a, b in zip(old.inputs, new.inputs, strict=True)]
        weights = sum(is_same and value is not None and value.is_initializer() for is_same, value in same)
        count = sum(is_same for is_same, _ in same)
        return count == len(same), weights, _origin(old) == _origin(new), count

    def _source(self, value: ir.Value | None) -> ir.Value | None:
        """Looks through the nodes that do nothing in inference."""
        while value is not None and (node := value.producer()) is not None and value.index() == 0:
            is_idle = node.op_type == "Dropout" and not (node.graph is self._evaluating and is_random(node))
            if node.op_type != "Identity" and not is_idle:
                break
            value = optional_input(node, 0)
        return value


def _can_pair(node: ir.Node) -> bool:
    is_plain = node.op_type not in ("Constant", "Dropout", "Identity")
    return is_plain and not is_random(node) and not subgraphs(node)


def _operation(node: ir.Node) -> Hashable:
    """A BatchNorm's mode does not count, as inference mode changes that."""
    given, results = attributes(node), node.outputs
    if node.op_type == "BatchNormalization":
        given, results = {"epsilon": given.get("epsilon")}, results[:1]
    settings = tuple(
        (name, value.tobytes() if isinstance(value, ir.TensorProtocol) else repr(value))
        for name, value in sorted(given.items())
    )
    forms = tuple(value and _form(value) for value in (*node.inputs, *results))
    return node.domain, node.op_type, settings, forms


def _origin(node: ir.Node) -> Hashable:
    return node.metadata_props.get("namespace", "").rpartition("/")[0], node.metadata_props.get(STACK_KEY)


def _contents(value: ir.Value) -> Hashable:
    return _form(value), None if value.const_value is None else value.const_value.tobytes()
