"""Takes a graph from float32 to mixed precision, or back."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.format.precision import PRECISION_KEY
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.tidying import Unused
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.rewrites.memory.narrowing import narrow_kept, widen_kept


def to_mixed(model: ir.Model, spared: Unused) -> None:
    model.metadata_props[PRECISION_KEY] = "mixed"
    for node in _products(model):
        node.attributes.add(ir.AttrString("precision", "mixed"))
    narrow_kept(model.graph, model.opset_imports[""], spared)


def to_float32(model: ir.Model, spared: Unused) -> None:
    del model.metadata_props[PRECISION_KEY]
    for node in _products(model):
        node.attributes.pop("precision", None)
    widen_kept(model.graph, model.opset_imports[""], spared)


def _products(model: ir.Model) -> list[ir.Node]:
    nodes = model.graph.all_nodes()
    return [node for node in nodes if node.domain == DOMAIN and SCHEMAS[node.op_type].takes_precision]
