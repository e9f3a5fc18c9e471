"""Runs the inference model on the weights that a trainer holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.rewrites.forward_record import forward_with_weights
from onnx_poolgrad.training.data import Data, DataFormat
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.placement import Placement
from onnx_poolgrad.training.sessions import Buffers, Session
from onnx_poolgrad.training.step_graph import Roles


class Predictor:
    def __init__(self, step: ir.Model, objective: Objective, roles: Roles, placement: Placement) -> None:
        record = forward_with_weights(step)
        if not record.outputs:
            raise ModelError("the net gives only its loss; export it with --prediction to name its result")
        graph = record.model.graph
        self._outputs = dict(zip(record.outputs, map(name_of, graph.outputs), strict=False))
        self._layout = DataFormat([value for value in graph.inputs if value.name in record.inputs], objective)
        self._ignored = {*roles.data, *roles.optional} - set(record.inputs)
        results = list(dict.fromkeys(self._outputs.values()))
        self._session = Session.of_forward(record.model, results, roles.state, placement)

    def predict(self, state: Buffers, batch: Data) -> dict[str, Any]:
        if isinstance(batch, Mapping):
            batch = {name: batch[name] for name in batch if name not in self._ignored}
        arrays = self._layout.convert(self._layout.check(batch))
        results = self._session.fetch(state, arrays)
        return {name: results[inner] for name, inner in self._outputs.items()}
