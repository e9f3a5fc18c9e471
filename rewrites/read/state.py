"""Turns updates in place into outputs, so that a step graph is a pure function."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import demand_output
from onnx_poolgrad.autodiff.running_statistics import uses_batch_statistics
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.nodes import is_used, required_inputs
from onnx_poolgrad.rewrites.read.training_nodes.optimizers import UPDATED_INPUTS

ACCUMULATOR = "InPlaceAccumulatorV2"
_FOLLOWED = "onnx_poolgrad.followed"
_BUFFER_SUFFIX = ".accumulation.buffer"
_STATISTICS = ((3, 1), (4, 2))  # A BatchNorm's (input, output) for the running mean and variance


def expose_updates(model: ir.Model, refusals: Refusals, will_differentiate: bool = False) -> None:
    """Adds `<name>_grad` and `<name>_next` outputs, and drops the flags and buffers that they replace.

    In a net that is about to get its gradients, the statistics of ONNX's own BatchNorms move too.
    """
    graph = model.graph
    gradients: dict[str, ir.Value] = {}
    updates: dict[ir.Value, ir.Value] = {}
    dropped: set[ir.Value] = set()
    for node in list(graph.all_nodes()):
        if node.domain != MICROSOFT and not (will_differentiate and uses_batch_statistics(node)):
            continue
        with refusals.about(node):
            if uses_batch_statistics(node) and node.graph is graph:
                _follow_statistics(node, updates)
            elif node.op_type in UPDATED_INPUTS and not node.meta.get(_FOLLOWED):
                _follow_optimizer(node, graph, updates)
                dropped.add(node.outputs[0])
            elif node.op_type == ACCUMULATOR:
                buffer, gradient = _accumulated(node, graph)
                name = (buffer.name or "").removesuffix(_BUFFER_SUFFIX).removesuffix(GRAD_SUFFIX)
                gradients[name + GRAD_SUFFIX] = _shaped_as(model, gradient, buffer)
                dropped.update(value for value in (*node.outputs, buffer, *node.inputs[2:]) if value)
    if not (gradients or updates):
        return

    graph.outputs[:] = [value for value in graph.outputs if value not in dropped]
    graph.remove(
        [node for node in graph if node.op_type == ACCUMULATOR and node.outputs[0] in dropped], safe=True
    )
    graph.inputs[:] = [value for value in graph.inputs if value not in dropped or is_used(value)]
    graph.inputs.extend([state for state in updates if not state.is_graph_input()])
    _add_outputs(model, gradients | {f"{state.name}{NEXT_SUFFIX}": new for state, new in updates.items()})


def _is_stored(value: ir.Value) -> bool:
    return value.is_graph_input() or value.is_initializer()


def _follow_statistics(node: ir.Node, updates: dict[ir.Value, ir.Value]) -> None:
    inputs = required_inputs(node, 5)
    if inputs[3] is inputs[4] and _is_stored(inputs[3]):
        raise UnsupportedError("its running mean and variance are one tensor")
    for index, result in _STATISTICS:
        state = inputs[index]
        new = demand_output(node, result, fact_of(state))
        if not _is_stored(state) or _is_exposed(new):
            continue
        # A layer that is used twice moves its statistics twice.
        node.replace_input_with(index, updates.get(state, state))
        updates[state] = new


def _is_exposed(value: ir.Value) -> bool:
    """Whether the graph's author already passes this update on, as an export does."""
    return bool(value.uses()) or (value.is_graph_output() and (value.name or "").endswith(NEXT_SUFFIX))


def _follow_optimizer(node: ir.Node, graph: ir.Graph, updates: dict[ir.Value, ir.Value]) -> None:
    indices = UPDATED_INPUTS[node.op_type]
    inputs = required_inputs(node, max(indices) + 1)
    if node.graph is not graph or not all(inputs[index].is_graph_input() for index in indices):
        raise UnsupportedError("what it updates in place must be inputs of the main graph")
    node.resize_outputs(1 + len(indices))
    node.meta[_FOLLOWED] = True
    for index, new in zip(indices, node.outputs[1:], strict=True):
        new.type = inputs[index].type
        updates[inputs[index]] = new


def _accumulated(node: ir.Node, graph: ir.Graph) -> tuple[ir.Value, ...]:
    buffer, gradient = required_inputs(node, 2)
    is_read = any(output.uses() for output in node.outputs) or any(map(is_used, node.outputs[1:]))
    if node.graph is not graph or not _is_stored(buffer) or len(buffer.uses()) > 1 or is_read:
        raise UnsupportedError(
            "it must be in the main graph, and nothing else may read its buffer or results"
        )
    return buffer, gradient


def _shaped_as(model: ir.Model, gradient: ir.Value, buffer: ir.Value) -> ir.Value:
    """onnxruntime-training lets a gradient keep extra axes of size 1, as it only copies the bytes."""
    if buffer.shape is None or not buffer.shape.is_static() or gradient.shape == buffer.shape:
        return gradient
    b = Builder(model.opset_imports[""], buffer.name or "")
    shaped = b.reshape(gradient, buffer.shape.numpy())
    model.graph.extend(b.nodes)
    return shaped


def _add_outputs(model: ir.Model, outputs: dict[str, ir.Value]) -> None:
    graph = model.graph
    interface = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for name, value in outputs.items():
        if interface.get(name) is value:
            continue
        if name in interface:
            raise ModelError(f"the step graph needs an output called {name!r}, and the model uses that name")
        if value.name != name and (value.is_graph_output() or value.producer() is None):
            b = Builder(model.opset_imports[""], name)
            (value,) = b.multi("Identity", value, outputs=1)
            graph.extend(b.nodes)
        value.name = name
        graph.outputs.append(value)
