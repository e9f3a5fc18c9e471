"""Runs the inference model on the weights that a trainer holds."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.rewrites.forward_record import forward_with_weights
from onnx_poolgrad.runtime import to_array
from onnx_poolgrad.training.data import Arrays, Data, DataFormat
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.sessions import Buffers, Session
from onnx_poolgrad.training.step_graph import Roles


class Predictor:
    def __init__(self, step: ir.Model, objective: Objective, roles: Roles, threads: int | None) -> None:
        record = forward_with_weights(step)
        graph = record.model.graph
        self._outputs = dict(zip(record.outputs, map(name_of, graph.outputs), strict=False))
        self._layout = DataFormat([value for value in graph.inputs if value.name in record.inputs], objective)
        self._ignored = set(roles.data) - set(record.inputs)
        results = list(dict.fromkeys(self._outputs.values()))
        self._session = Session.of_forward(record.model, results, roles.state, threads)

    def predict(self, state: Buffers, batch: Data) -> Arrays:
        if isinstance(batch, Mapping):
            batch = {name: batch[name] for name in batch if name not in self._ignored}
        arrays = self._layout.convert(self._layout.check(batch))
        results = self._session.run(state, arrays)
        return {name: to_array(results[inner]).copy() for name, inner in self._outputs.items()}
