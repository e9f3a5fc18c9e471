"""Changes to forward nodes that gradients need. Each keeps the node's values, which callers may hold."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from onnx_poolgrad.autodiff.detaching import restore_detaches
from onnx_poolgrad.autodiff.exporter_faults import mend_exporter_faults
from onnx_poolgrad.autodiff.linear_models import expand_linear_models
from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.autodiff.running_statistics import restore_running_statistics
from onnx_poolgrad.autodiff.sequences import SEQUENCE_READERS
from onnx_poolgrad.autodiff.training_modes import restore_training_modes
from onnx_poolgrad.graph.bodies import taken_branch
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import Rule, discard, listed, needed_for
from onnx_poolgrad.graph.facts import Fact, dims_of
from onnx_poolgrad.graph.names import give_provisional_name, stem
from onnx_poolgrad.graph.nodes import OpKey, all_graphs, is_used, label, op_key, optional_input, subgraphs
from onnx_poolgrad.graph.shape_inference import assume, declare, infer_model
from onnx_poolgrad.graph.size_disagreements import settle_size_disagreements
from onnx_poolgrad.io.preparation import prepare


def prepare_forward(model: ir.Model, opset: int | None = None) -> None:
    """Makes a freshly read model fit to differentiate. A function with a rule of its own is not inlined."""
    prepare(model, opset, keep=[key for key, entry in RULES.items() if entry.is_users])
    LiftSubgraphInitializersToMainGraphPass()(model)  # Weights are looked for there.
    for graph in all_graphs(model.graph):
        restore_detaches(graph)
    expand_linear_models(model)
    mend_exporter_faults(model)
    restore_training_modes(model)
    restore_running_statistics(model)
    simplify_forward(model)
    _keep_open_sizes_in_squeezes(model)


def _keep_open_sizes_in_squeezes(model: ir.Model) -> None:
    """A Squeeze without axes would also take the batch axis from a batch of one, and the loss needs it."""

    def ranks() -> list[int | None]:
        return [None if y.shape is None else len(y.shape) for y in model.graph.outputs]

    open_sizes = {dim for x in model.graph.inputs for dim in dims_of(x) if isinstance(dim, str)}
    for node in list(model.graph):
        if op_key(node) != ("", "Squeeze") or optional_input(node, 1) is not None:
            continue
        dims, before = dims_of(node.inputs[0]), ranks()
        symbols = {dim for dim in dims if not isinstance(dim, int)}
        if not symbols or not symbols <= open_sizes or 1 not in dims or None in before:
            continue
        b = Builder(model.opset_imports[""], label(node))
        node.resize_inputs(2)
        node.replace_input_with(1, b.constant([axis for axis, size in enumerate(dims) if size == 1]))
        model.graph.insert_before(node, b.nodes)
        infer_model(model)
        if ranks() != before:  # A model that was traced on a batch of one counts on losing that axis.
            node.resize_inputs(1)
            infer_model(model)


def simplify_forward(model: ir.Model) -> None:
    """Takes out the Ifs and sequences whose outcome is known before the graph runs, and infers again."""
    graph, opset = model.graph, model.opset_imports[""]
    while _simplify_once(graph, opset):
        infer_model(model)
        settle_size_disagreements(model)


def _simplify_once(graph: ir.Graph, opset: int) -> bool:
    has_changed = False
    for node in graph:
        if (simplify := _SIMPLIFIERS.get(op_key(node))) is not None:
            b = WeightKeepingBuilder(opset, stem(node) or label(node))
            if (results := simplify(b, node)) is not None:
                hand_over_outputs(node, b, listed(results))
                has_changed = True
                continue
            discard(b)
        for body in subgraphs(node):
            has_changed |= _simplify_once(body, opset)
    return has_changed


_SIMPLIFIERS: dict[OpKey, Rule] = {("", "If"): taken_branch, **SEQUENCE_READERS}


def demand_output(node: ir.Node, index: int, fact: Fact) -> ir.Value:
    """An optional output, which is added if the node lacks it."""
    count = len(node.outputs)
    if index >= count:
        node.resize_outputs(index + 1)
        for skipped in node.outputs[count:]:
            skipped.name = ""
    output = node.outputs[index]
    if not output.name:
        give_provisional_name(output, f"{stem(node) or label(node)}/output{index}")
        declare(output, Fact())
    assume(output, fact)
    return output


def hand_over_outputs(node: ir.Node, b: Builder, results: Sequence[ir.Value | None]) -> None:
    """Replaces a node, whose output values live on as Identity of `results`. None drops one."""
    graph, outputs = node.graph, list(node.outputs)
    assert graph is not None
    uses = [(user, index, output) for output in outputs for user, index in output.uses()]
    for user, index, _ in uses:
        user.replace_input_with(index, None)
    node.resize_outputs(0)
    copies = [
        ir.Node("", "Identity", [new], outputs=[old])
        for old, new in zip(outputs, results, strict=False)
        if new and old.name
    ]
    for user, index, output in uses:
        user.replace_input_with(index, output)
    for copy in copies:
        give_provisional_name(copy, f"{stem(node) or label(copy)}/Identity")
    graph.insert_before(node, [*needed_for(b.nodes, results), *copies])
    discard(b)
    makers = [value.producer() for value in node.inputs if value and isinstance(value.type, ir.SequenceType)]
    graph.remove(node, safe=True)
    for maker in makers:
        if maker is not None and maker.graph is graph and not any(map(is_used, maker.outputs)):
            graph.remove(maker, safe=True)
