"""Takes a graph from float32 to mixed precision, or back."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.format.precision import PRECISION_KEY
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.operators.registry import SCHEMAS


def to_mixed(model: ir.Model) -> None:
    model.metadata_props[PRECISION_KEY] = "mixed"
    for node in _products(model):
        node.attributes.add(ir.AttrString("precision", "mixed"))


def to_float32(model: ir.Model) -> None:
    del model.metadata_props[PRECISION_KEY]
    for node in _products(model):
        node.attributes.pop("precision", None)


def _products(model: ir.Model) -> list[ir.Node]:
    nodes = model.graph.all_nodes()
    return [node for node in nodes if node.domain == DOMAIN and SCHEMAS[node.op_type].takes_precision]
