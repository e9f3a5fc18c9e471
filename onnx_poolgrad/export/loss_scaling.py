"""Keeps float16 gradients from vanishing, by starting the backward pass from a large number."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.export.recipe import Tally
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of

# The first two are those of PyTorch's GradScaler.
_FIRST_SCALE, _GROWTH_INTERVAL, _LARGEST_SCALE, _LARGEST_IN_FLOAT16 = 2.0**16, 2000, 2.0**24, 2.0**15


def computes_in_float16(graph: ir.Graph) -> bool:
    half = ir.DataType.FLOAT16
    casts = (node for node in graph.all_nodes() if node.op_type == "Cast")
    return any(value.dtype == half for value in (*graph.inputs, *graph.initializers.values())) or any(
        node.attributes.get_int("to") == half for node in casts
    )


def add_scale_input(interface: Interface, loss: ir.Value) -> ir.Value:
    """The loss's own gradient, which is 1 unless it is fed."""
    one = np.ones([1] * len(loss.shape or ()), dtype_of(loss).numpy())
    return interface.add_stored_input(name_of(loss) + GRAD_SUFFIX, ir.tensor(one))


class LossScaling:
    """`name` is that of the loss's gradient. A graph without that input cannot be scaled."""

    def __init__(self, graph: ir.Graph, name: str) -> None:
        self._name = name
        self._input = seed = next((value for value in graph.inputs if value.name == name), None)
        self._largest = 1.0
        if seed is not None and computes_in_float16(graph):
            self._largest = _LARGEST_IN_FLOAT16 if seed.dtype == ir.DataType.FLOAT16 else _LARGEST_SCALE

    def scales(self, tally: Tally) -> Iterator[float]:
        """Those to try, until the gradients are finite."""
        yield (scale := min(tally.loss_scale or _FIRST_SCALE, self._largest))
        while scale > 1:
            yield (scale := scale / 2)

    def feeds(self, scale: float) -> dict[str, Array]:
        if (seed := self._input) is None:
            return {}
        return {self._name: np.full(seed.shape.numpy() if seed.shape else (), scale, dtype_of(seed).numpy())}

    def after(self, tally: Tally, scale: float) -> Tally:
        if self._largest == 1:
            return tally
        steps = 1 + (tally.steps_at_scale if scale == tally.loss_scale else 0)
        if steps >= _GROWTH_INTERVAL:
            scale, steps = min(2 * scale, self._largest), 0
        return dataclasses.replace(tally, loss_scale=scale, steps_at_scale=steps)
