"""Puts an op's definition in its place, so that both passes compute one function."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.reach import find_dependents, find_roles, sources
from onnx_poolgrad.autodiff.registry import RULES, Definition, Forward
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals, builder_for, discard
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.names import stem
from onnx_poolgrad.graph.nodes import attributes, is_used, label, op_key, required_inputs, subgraphs
from onnx_poolgrad.graph.opsets import OWN_DEFINITIONS, has_definition, spell_out
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.operators.guards import checked, range_faults
from onnx_poolgrad.operators.recurrent.layers import LAYERS, recurrent_layer

_MAY_DIFFER_FROM_KERNEL = {GROUPED_ATTENTION, *(("", op) for op in OWN_DEFINITIONS)}


def as_onnx_defines(b: Builder, n: Forward) -> Sequence[ir.Value | None]:
    return spell_out(b, n.node, b.opset)


def expand_fused_nodes(model: ir.Model, kept: set[ir.Value]) -> None:
    """Takes an inferred model. The values in `kept` stay, as do all that are read.

    A node in a form that has no definition stays too: its rule refuses it if it is on the gradient's path.
    ONNX's Attention is left for recognition, which may give it the native kernel.
    """
    for node in list(model.graph):
        entry = RULES.get(op_key(node))
        if entry is None or entry.expansion is None or op_key(node) == ("", "Attention"):
            continue
        put_definition_in_place(model, node, entry.expansion, kept)


def expand_defined_nodes(model: ir.Model, kept: set[ir.Value]) -> None:
    """The same for all that is left, in control flow too, and for the ops that only a function body defines.

    onnxruntime would run such an op by a kernel or a body of its own, which need not be the installed onnx's.
    """
    for node in list(model.graph.all_nodes()):
        if (entry := RULES.get(op_key(node))) is not None:
            if entry.expansion is not None:
                put_definition_in_place(model, node, entry.expansion, kept)
        elif not node.domain and has_definition(node.op_type) and _passes_gradients(node):
            put_definition_in_place(model, node, as_onnx_defines, kept)


def as_recurrences(b: Builder, n: Forward) -> list[ir.Value]:
    return recurrent_layer(b, n.node.op_type, n.inputs, n.attributes)


def open_recurrent_layers(model: ir.Model, ends: Collection[ir.Value], wrt: Collection[ir.Value]) -> None:
    """Has the layers that a gradient passes keep their gates, so that none runs twice."""
    graph = model.graph
    layers = [n for n in graph if not n.domain and n.op_type in LAYERS and not RULES[op_key(n)].is_users]
    passed = find_dependents(graph, wrt) & find_roles(graph, ends).keys() if layers else set()
    for node in layers:
        if not passed.isdisjoint(node.outputs):
            put_definition_in_place(model, node, as_recurrences, {*ends, *wrt})


def guard_quantized_tables(model: ir.Model) -> None:
    """onnxruntime's GatherBlockQuantized answers an index beyond its table, where Gather fails."""
    for node in [n for n in model.graph.all_nodes() if op_key(n) == (MICROSOFT, "GatherBlockQuantized")]:
        (table, indices), b = required_inputs(node, 2), builder_for(node, model.opset_imports[""])
        if indices.shape != [] and node.graph is not None:
            count = b.size(table, attributes(node).get("gather_axis", 0))
            faults = range_faults(b, b.Add(b.cast(indices, ir.DataType.INT64), count), count * 2)
            node.replace_input_with(1, checked(b, indices, faults, "indices_do_not_fit_the_table"))
            node.graph.insert_before(node, b.nodes)


def compute_as_in_training(forward: ir.Model) -> None:
    """Makes a recorded net agree with its step graph where onnxruntime's kernels may not."""
    guard_quantized_tables(forward)
    nodes = [node for node in forward.graph.all_nodes() if op_key(node) in _MAY_DIFFER_FROM_KERNEL]
    if nodes:
        infer_model(forward)
    for node in nodes:
        if (definition := RULES[op_key(node)].expansion) is not None:
            put_definition_in_place(forward, node, definition, set())


def _passes_gradients(node: ir.Node) -> bool:
    return any(map(is_float, node.outputs)) and not subgraphs(node) and any(sources(node))


def put_definition_in_place(
    model: ir.Model, node: ir.Node, definition: Definition, kept: set[ir.Value]
) -> None:
    """Unless the definition refuses the node, or lacks an output that is read or in `kept`."""
    b = WeightKeepingBuilder(model.opset_imports[""], stem(node) or label(node))
    with Refusals().about(node):
        built = dict(enumerate(definition(b, Forward(node))))
        needed = {i for i, output in enumerate(node.outputs) if is_used(output) or output in kept}
        results = [built.get(i) if i in needed else None for i in range(len(node.outputs))]
        if all(results[i] is not None for i in needed):
            hand_over_outputs(node, b, results)
    discard(b)
