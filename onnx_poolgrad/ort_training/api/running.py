"""Runs one of the artifacts, whichever library wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.format.keys import FORMAT_KEY
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.io.models import load_model, load_weights
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.runtime.opening import open_session, runtime_message


def read_artifact(path: AnyPath) -> ir.Model:
    model = load_model(path)
    load_weights(model)
    if FORMAT_KEY not in model.metadata_props:
        rewrite_in_place(model)
    return model


class Runner:
    def __init__(self, model: ir.Model, options: onnxruntime.SessionOptions | None) -> None:
        self._session = open_session(model, options)
        self.inputs = [value.name or "" for value in model.graph.inputs]
        self.outputs = [value.name or "" for value in model.graph.outputs]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Feeds that the model has no input for are passed over."""
        try:
            results = self._session.run(None, {name: feeds[name] for name in self.inputs if name in feeds})
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ApiError(f"the model failed on these inputs: {runtime_message(error)}") from error
        return dict(zip(self.outputs, results, strict=True))
