"""Keeps a graph of standard operators on a device, by the engine's table of kernels.

A node that is not in the table moves to a type that is, or gives way to other operators.
"""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, Replacement, Rule, expand, first_of, listed
from onnx_poolgrad.graph.nodes import subgraphs
from onnx_poolgrad.graph.opsets import convert_opset
from onnx_poolgrad.graph.shape_inference import refresh
from onnx_poolgrad.graph.tidying import find_unused, merge_equal_nodes, remove_unused
from onnx_poolgrad.rewrites.lower.devices import hashes, placement, ranges, retyping, substitutes
from onnx_poolgrad.rewrites.lower.devices.inputs import bound_inputs
from onnx_poolgrad.rewrites.lower.devices.placement import is_static
from onnx_poolgrad.rewrites.options import RewriteOptions

_FORMS = first_of(hashes.in_32_bits, retyping.in_int32, substitutes.substitute, retyping.moved_as_floats)


def fit_to_device(model: ir.Model, engine: Engine, options: RewriteOptions, refusals: Refusals) -> None:
    """Takes an inferred model. What has no form on the device stays as it is, and runs on the CPU."""
    graph, opset = model.graph, model.opset_imports[""]
    bound_inputs(graph, opset, engine, options.has_checked_inputs)
    unused = find_unused(graph)

    def rule_for(node: ir.Node) -> Rule | None:
        # A node that was folded or unrolled may have settled sizes.
        is_settled = is_static(*node.inputs) and not is_static(*node.outputs)
        if is_settled and not node.domain and not subgraphs(node):
            refresh(node, model)
        known_values.track(node)
        placement.track(node)
        ranges.track(node)
        if node.domain or node.op_type == "Constant":
            return None
        if node.op_type != "Identity" and known_values.constant(node.outputs[0]) is not None:
            return _as_constant
        if node.op_type == "Cast" and node.outputs[0].shape == [0]:
            return _as_nothing
        return _other_form if placement.reads_data(node) and not placement.has_kernel(node, engine) else None

    expand(graph, opset, rule_for, refusals, engine)
    merge_equal_nodes(graph, unused)
    remove_unused(graph, unused)
    if options.opset is None and engine.newest_opset is not None and opset > engine.newest_opset:
        with contextlib.suppress(UnsupportedError):  # Then a few more nodes run on the CPU.
            convert_opset(model.clone(), engine.newest_opset)
            convert_opset(model, engine.newest_opset)


def _as_constant(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime folds only nodes whose results' sizes it can tell, and its inference tells fewer."""
    return b.constant(known_values.constant(node.outputs[0]))


def _as_nothing(b: Builder, node: ir.Node) -> Replacement:
    """Such a node makes a shape wait for a tensor, which would take the CPU and a read from the device."""
    return b.absent(node.outputs[0])


def _other_form(b: Builder, node: ir.Node) -> Replacement | None:
    results = _FORMS and _FORMS(b, node)
    for old, new in zip(node.outputs, listed(results or ()), strict=False):
        if new is not None:
            ranges.promise(new, ranges.of(old))
    return results
