"""WebGPU's replay repeats the shaders of a run, but not its copies between buffers. This leaves it none."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand, forms_of
from onnx_poolgrad.graph.nodes import required_inputs
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.rewrites.lower.devices.placement import reads_data, track


def avoid_copies(model: ir.Model) -> list[str]:
    """Takes a graph of static shapes. Returns the names of its new inputs, each of which must be True."""
    graph, opset = model.graph, model.opset_imports[""]
    switches: list[ir.Value] = []
    for node in graph:
        track(node)

    def computed(b: Builder, x: ir.Value, is_shared: bool = False) -> ir.Value:
        """onnxruntime can neither fold this node, nor merge it with another that has its own switch."""
        if not (is_shared and switches):
            switches.append(ir.val(f"replay/true/{len(switches)}", ir.DataType.BOOL, []))
        return b.Where(switches[-1], x, x)

    # A scatter copies its first input, unless it may write into it.
    for node in [node for node in graph if node.op_type.startswith("Scatter") and reads_data(node)]:
        b = Builder(opset, node.name or "scatter")
        node.replace_input_with(0, computed(b, required_inputs(node, 1)[0]))
        graph.insert_before(node, b.nodes)
    # A view is copied if it is an output.
    for index, old in enumerate(graph.outputs):
        new = computed(b := Builder(opset, old.name or ""), old, is_shared=index > 0)
        graph.extend(b.nodes)
        old.name, new.name = f"replay/{old.name}", old.name
        graph.outputs[index] = new
    graph.inputs.extend(switches)
    expand(graph, opset, _idle_reductions, Refusals())
    tidy(model)
    return [str(switch.name) for switch in switches]


def _idle_reduction(b: Builder, node: ir.Node) -> Replacement | None:
    (x,) = required_inputs(node, 1)
    return x if x.shape == node.outputs[0].shape else None


_idle_reductions = forms_of(
    **{f"Reduce{kind}": _idle_reduction for kind in ("Max", "Mean", "Min", "Prod", "Sum")}
)
