"""Mends what onnxruntime-training's generator gets wrong."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.errors import warn
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Refusals, expand
from onnx_poolgrad.graph.facts import Fact, fact_of, may_equal, shape_text
from onnx_poolgrad.graph.nodes import attributes, describe, op_key
from onnx_poolgrad.graph.shape_inference import declare, declared, infer_model, is_own_symbol


def repair_label_shapes(model: ir.Model) -> None:
    """For scores [N, C, H, W] it declares labels [N, C, H], dropping the wrong axis."""
    for node in model.graph:
        if node.op_type != "SoftmaxCrossEntropyLoss" or len(node.inputs) < 2:
            continue
        scores, labels = node.inputs[:2]
        if scores is None or labels is None or not labels.is_graph_input():
            continue
        stated, actual = declared(labels).dims, fact_of(scores).dims
        if stated is None or actual is None or len(actual) < 3 or len(stated) != len(actual) - 1:
            continue
        needed = [None if is_own_symbol(dim) else dim for dim in (actual[0], *actual[2:])]
        follows_fault = stated[1] == actual[1] and stated[1:] != needed[1:]
        if follows_fault and (
            stated == (declared(scores).dims or actual)[:-1] or not may_equal(stated, needed)
        ):
            labels.shape = ir.Shape(needed)
            declare(labels, Fact(labels.dtype, needed))
            warn(
                f"repaired input {labels.name!r}: it was declared {shape_text(stated)}, "
                f"and the loss needs {shape_text(needed)}"
            )


def repair_split_gradients(model: ir.Model, refusals: Refusals) -> None:
    """The Concat that joins a Split's gradients leaves out the parts that got none. They need zeros."""
    splits = {
        f"{part.name}{GRAD_SUFFIX}": node
        for node in model.graph
        if node.op_type in ("Split", "SplitTraining")
        for part in node.outputs
    }
    faulty = {node: split for node in model.graph if (split := _split_joined_in_part(node, splits))}

    def filled(b: Builder, node: ir.Node) -> ir.Value:
        warn(f"repaired {describe(node)}: it left out the unused outputs of {describe(faulty[node])}")
        present = {value.name: value for value in node.inputs if value is not None}
        parts = [
            present.get(f"{y.name}{GRAD_SUFFIX}") or b.zeros(b.shape(y), y) for y in faulty[node].outputs
        ]
        return b.Concat(*parts, axis=attributes(faulty[node]).get("axis", 0))

    if faulty:
        expand(
            model.graph, model.opset_imports[""], lambda node: filled if node in faulty else None, refusals
        )
        model.graph.sort()
        infer_model(model)


def _split_joined_in_part(node: ir.Node, splits: Mapping[str, ir.Node]) -> ir.Node | None:
    if op_key(node) != ("", "Concat"):
        return None
    sources = {splits.get(value.name or "") if value else None for value in node.inputs}
    if len(sources) != 1 or (split := sources.pop()) is None or len(node.inputs) >= len(split.outputs):
        return None
    whole = split.inputs[0]
    return split if whole and (node.outputs[0].name or "").startswith(f"{whole.name}{GRAD_SUFFIX}") else None
