"""Keeps float16 gradients from vanishing, by starting the backward pass from a large number."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.nodes import dtype_of

_LARGEST_SCALE, _LARGEST_IN_FLOAT16 = 2.0**24, 2.0**15


def computes_in_float16(graph: ir.Graph) -> bool:
    half = ir.DataType.FLOAT16
    casts = (node for node in graph.all_nodes() if node.op_type == "Cast")
    return any(value.dtype == half for value in (*graph.inputs, *graph.initializers.values())) or any(
        node.attributes.get_int("to") == half for node in casts
    )


def add_loss_gradient(interface: Interface, loss: ir.Value) -> ir.Value:
    """The input from which the backward pass starts. It is 1 unless it is fed."""
    return interface.add_stored_input(name_of(loss) + GRAD_SUFFIX, ones_like(loss))


def ones_like(loss: ir.Value) -> ir.TensorProtocol:
    return ir.tensor(np.ones([1] * len(loss.shape or ()), dtype_of(loss).numpy()))


def largest_scale(graph: ir.Graph, loss_gradient: ir.Value | None) -> float:
    """1 for a graph that needs no scaling, or has no input for it."""
    if loss_gradient is None or not computes_in_float16(graph):
        return 1.0
    return _LARGEST_IN_FLOAT16 if loss_gradient.dtype == ir.DataType.FLOAT16 else _LARGEST_SCALE
