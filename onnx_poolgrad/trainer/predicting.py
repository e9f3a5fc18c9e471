"""Runs the inference model on the weights that a trainer holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Data, DataFormat
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.errors import DataError, ModelError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.inference.forward_record import forward_with_weights
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session


class Predictor:
    def __init__(self, step: ir.Model, objective: Objective, roles: Roles, placement: Placement) -> None:
        record = forward_with_weights(step)
        if not record.outputs:
            raise ModelError("the net gives only its loss; export it with --prediction to name its result")
        graph = record.model.graph
        self._outputs = dict(zip(record.outputs, map(name_of, graph.outputs), strict=False))
        self._layout = DataFormat([value for value in graph.inputs if value.name in record.inputs], objective)
        self._ignored = {*roles.data, *roles.optional} - set(record.inputs)
        shapes = {name_of(value): fact_of(value).dims for value in objective.model.graph.outputs}
        self._unsized = {
            name for name, dims in shapes.items() if not all(isinstance(x, int) for x in dims or ())
        }
        results = list(dict.fromkeys(self._outputs.values()))
        self._session = Session.of_forward(record.model, results, roles.state, placement)

    def predict(self, state: Buffers, batch: Data) -> dict[str, Any]:
        if isinstance(batch, Mapping):
            batch = {name: batch[name] for name in batch if name not in self._ignored}
        arrays = self._layout.convert(self._layout.check(batch))
        count, size = self._layout.count(arrays), self._layout.fixed_batch_size
        if size is None or count in (0, size):
            results = self._session.fetch(state, arrays)
        else:
            parts = [
                self._session.fetch(state, self._layout.filled(piece)) for piece in self._layout.cut(arrays)
            ]
            results = {name: self._joined(name, [part[name] for part in parts], count) for name in parts[0]}
        return {name: results[inner] for name, inner in self._outputs.items()}

    def _joined(self, name: str, parts: list[Any], count: int) -> Any:
        """A result of the fixed batch size's runs, as one run on `count` samples would give it."""
        size = self._layout.fixed_batch_size
        if all(isinstance(part, list) and len(part) == size and isinstance(part[0], dict) for part in parts):
            return [item for part in parts for item in part][:count]  # A map for each sample.
        if all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts):
            if (axis := self._layout.axes.of_output(name, parts[0].shape)) is not None:
                return np.concatenate(parts, axis).take(np.arange(count), axis)
            if size == 1 and name not in self._unsized:
                return np.stack(parts)
        shown = next(own for own, inner in self._outputs.items() if inner == name)
        raise DataError(
            f"the batch size is fixed at {size}, and the result {shown!r} has no batch axis along which to "
            f"join several runs; predict {size} at a time, not {count}"
        )
