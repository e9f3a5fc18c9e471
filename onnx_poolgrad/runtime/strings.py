"""Turns a graph's strings into numbers ahead of it, since onnxruntime cannot bind a string to a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.errors import DataError, UnsupportedError, some_names
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.walking import all_inputs
from onnx_poolgrad.runtime.opening import FATAL_ONLY, open_session, runtime_message


class StringEncoder:
    def __init__(self) -> None:
        self._results: list[str] = []

    def take_from(self, model: ir.Model, fed: Collection[str]) -> ir.Model:
        """Takes the nodes that read string inputs. Returns the model that has their results as inputs."""
        graph = model.graph
        given = [value for value in graph.inputs if _is_string(value) and not value.is_initializer()]
        if (front := _front(model, set(map(name_of, given)))) is None:
            return model
        self._results = list(map(name_of, front.graph.outputs))
        if moving := [x.name for x in front.graph.inputs if x.is_initializer() and x.name in fed]:
            raise UnsupportedError(f"the nodes that read strings also depend on {some_names(moving)}")
        kept = [name_of(value) for value in graph.inputs if value not in given]
        rest = extract(model, list(map(name_of, graph.outputs)), self._results, kept)
        results = {value.name: value for value in front.graph.outputs}
        for value in (value for value in rest.graph.inputs if value.name in results):
            value.type, value.shape = results[value.name].type, None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, FATAL_ONLY
        self._session = open_session(front, options)
        return rest

    def added_to(self, data: Mapping[str, Array]) -> Mapping[str, Array]:
        if not self._results:
            return data
        feeds = {port.name: data[port.name] for port in self._session.get_inputs()}
        try:
            return {**data, **dict(zip(self._results, self._session.run(self._results, feeds), strict=True))}
        except Exception as fault:  # onnxruntime's errors share no narrower base
            raise DataError(
                f"the graph cannot encode {some_names(list(feeds))}: {runtime_message(fault)}"
            ) from fault


def _front(model: ir.Model, strings: set[str]) -> ir.Model | None:
    """Grows until no string is left. A compiled graph has no types, and only this part can be inferred."""
    while readers := strings and [x for x in model.graph if strings & set(map(name_of, all_inputs(x)))]:
        front = extract(model, [y.name for node in readers for y in node.outputs if y.name])
        infer_model(front)
        if not (more := {name_of(y) for y in front.graph.outputs if _is_string(y)} - strings):
            front.graph.outputs[:] = [y for y in front.graph.outputs if not _is_string(y)]
            return front if len(front.graph.outputs) else None
        strings |= more
    return None


def _is_string(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.STRING
