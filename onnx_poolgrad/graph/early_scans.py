"""The Scan of opset 8, whose inputs and outputs all begin with a batch axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.bodies import as_body, body_input, control_flow, inner_builder
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.loops import item_of
from onnx_poolgrad.graph.nodes import attributes, optional_input


def batched_scan(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Today's Scan, inside another that goes through the batch."""
    if optional_input(node, 0) is not None:
        raise UnsupportedError("later opsets have no Scan with sequence_lens")
    inner, given, operands = inner_builder(b), attributes(node), list(filter(None, node.inputs))
    given["scan_input_directions"] = given.pop("directions", None)
    entries, unknown = [body_input(inner, item_of(x)) for x in operands], [Fact()] * len(node.outputs)
    results = control_flow(inner, "Scan", entries, unknown, **given)
    body = as_body(inner, entries, results)
    return control_flow(b, "Scan", operands, unknown, body=body, num_scan_inputs=len(operands))
