"""Makes a node wait for a tensor that it does not need. ONNX orders nodes only by their inputs."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import rank_of


def ordering_token(b: Builder, awaited: ir.Value) -> ir.Value:
    """An empty vector that a runtime can compute only after `awaited`, at no cost."""
    return b.Reshape(b.Slice(awaited, [0], [0], [0]), [-1])


def starts_a_token(node: ir.Node) -> bool:
    """Whether it is the Slice of an `ordering_token`, which reads no item."""
    if node.op_type != "Slice" or [constant_list(x) for x in node.inputs[1:]] != [[0]] * 3:
        return False
    readers = node.outputs[0].consumers()
    is_flat = all(
        reader.op_type == "Reshape" and constant_list(reader.inputs[1]) == [-1] for reader in readers
    )
    return is_flat and not node.outputs[0].is_graph_output()


def delayed(b: Builder, x: ir.Value, token: ir.Value) -> ir.Value:
    """A view of X that depends on the token, so that its readers run after what the token awaits."""
    same_sizes = b.Concat([0] * rank_of(x), b.cast(token, ir.DataType.INT64), axis=0)
    return b.shaped_like(b.multi("Reshape", x, same_sizes, outputs=1)[0], x)
