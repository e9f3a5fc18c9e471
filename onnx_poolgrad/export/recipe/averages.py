"""Adds an exponential moving average of the trained weights to a step graph's state."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.recipe import EMA_RATE, UPDATES
from onnx_poolgrad.format.roles import Roles, average_name
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import tensor_of


def add_averages(model: ir.Model) -> None:
    """Takes a graph with a recipe. The averages start at the weights, and at first their rate is 1."""
    graph, roles, interface = model.graph, Roles(model.graph), Interface(model)
    b, results = Builder(interface.opset, "average"), {name_of(value): value for value in graph.outputs}
    rate = interface.add_stored_input(EMA_RATE, ir.tensor(np.float32(1)))
    has_updated = b.Greater(results[UPDATES + NEXT_SUFFIX], graph.initializers[UPDATES])
    rate = b.Where(has_updated, rate, 0)
    for name in roles.trained:
        weight = graph.initializers[roles.precise(name)]
        old = interface.add_stored_input(average_name(name), _copy_of(tensor_of(weight)))
        new = moved_average(b, old, results[name_of(weight) + NEXT_SUFFIX], rate)
        interface.add_output(name_of(old) + NEXT_SUFFIX, new, like=old)
        interface.add_nodes(b)
    settle_names(graph)


def _copy_of(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor bears its value's name, so two values cannot share one."""
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy()), tensor.dtype, ir.Shape(tensor.shape.numpy()))


def moved_average(b: Builder, average: ir.Value, weight: ir.Value, rate: ir.Value) -> ir.Value:
    return b.Add(average, b.Mul(b.Sub(weight, average), b.cast_like(rate, average)))
