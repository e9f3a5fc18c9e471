"""onnxruntime-web ignores a reduction's negative axes if the tensor is empty, and gives another shape."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import dims_of, static_shape
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, optional_input
from onnx_poolgrad.graph.shape_inference import refresh

_SEARCHES = ("ArgMax", "ArgMin")


def counts_from_back(node: ir.Node) -> bool:
    return any(axis < 0 for axis in _axes(node))


def count_from_front(model: ir.Model) -> bool:
    """In an inferred model, where the tensor has a known rank and may be empty. Whether any node changed."""
    has_changed = False
    for node in list(filter(counts_from_back, model.graph.all_nodes())):
        rank, given = len(dims_of(node.inputs[0])), _axes(node)
        if min(given) < -rank or all(static_shape(node.inputs[0]) or [0]):
            continue
        axes, has_changed = [axis + rank if axis < 0 else axis for axis in given], True
        if node.op_type in _SEARCHES:
            node.attributes["axis"] = ir.AttrInt64("axis", axes[0])
        elif (old := optional_input(node, 1)) is None:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes)
        else:
            listed = ir.node("Constant", [], {"value": ir.tensor(np.array(axes, np.int64))})
            listed.outputs[0].name = f"{node.outputs[0].name or old.name}/axes_from_front"
            node.prepend(listed)
            refresh(listed, model)
            node.replace_input_with(1, listed.outputs[0])
    return has_changed


def _axes(node: ir.Node) -> list[int]:
    """Empty unless the node is a reduction whose axes are known."""
    if node.domain or not (node.op_type in traits.REDUCTIONS or node.op_type in _SEARCHES):
        return []
    if (given := optional_input(node, 1)) is None:
        return list(attributes(node).get("axes", [attributes(node).get("axis", 0)]))
    if (known := constant_list(given)) is not None or given.is_graph_input():
        return known or []
    # Without inference, only this tells what a Constant holds.
    tensor = ir.convenience.get_const_tensor(given)
    return [] if tensor is None else list(tensor.numpy().reshape(-1).tolist())
