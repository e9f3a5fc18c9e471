"""Runs a graph of a few numbers on the CPU, where binding them anew would cost more than the nodes do."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.runtime.opening import open_session, to_buffer


class ScalarSession:
    """The inputs and outputs must have types and static shapes. An input that is never fed holds 0."""

    def __init__(self, model: ir.Model) -> None:
        graph, options = model.graph, onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._inputs, self._outputs = (
            {name_of(x): np.zeros(x.shape.numpy() if x.shape else (), dtype_of(x).numpy()) for x in values}
            for values in (graph.inputs, graph.outputs)
        )
        self._session = open_session(model, options)
        self._binding = self._session.io_binding()
        for name, array in self._inputs.items():
            self._binding.bind_ortvalue_input(name, to_buffer(array))
        for name, array in self._outputs.items():
            self._binding.bind_ortvalue_output(name, to_buffer(array))

    def run(self, feeds: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        for name in self._inputs.keys() & feeds.keys():
            self._inputs[name][...] = feeds[name]
        self._session.run_with_iobinding(self._binding)
        return {name: array.copy() for name, array in self._outputs.items()}
