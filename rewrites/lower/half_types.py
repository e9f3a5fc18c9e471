"""What onnxruntime's CPU provider cannot compute in a half type: bfloat16 at all, and float16 scatters."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.nodes import subgraphs

_FLOAT16, _BFLOAT16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# It has no bfloat16 kernel for the other operators that move items.
_RUN_AS_THEY_ARE = (
    traits.VIEWS | traits.SELECTING | traits.CASTS | {"Concat", "Constant", "Shape", "Transpose"}
)


def widened_form(node: ir.Node) -> Rule | None:
    """Runs such a node in float32, and rounds its results."""
    if node.domain or node.op_type in _RUN_AS_THEY_ARE or subgraphs(node):
        return None
    types = {x.dtype for x in node.inputs if x is not None and isinstance(x.type, ir.TensorType)}
    reduces = node.op_type.startswith("Scatter") and "reduction" in node.attributes
    return in_float32 if _BFLOAT16 in types or (_FLOAT16 in types and reduces) else None


def in_float32(b: Builder, node: ir.Node) -> Replacement:
    inputs = [
        b.cast(x, ir.DataType.FLOAT) if x and x.dtype in (_FLOAT16, _BFLOAT16) else x for x in node.inputs
    ]
    results = b.copy(node, *inputs)
    return [
        b.cast(new, old.dtype) if old.dtype else new for old, new in zip(node.outputs, results, strict=True)
    ]
