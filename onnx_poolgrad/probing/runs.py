"""Runs a model on onnxruntime, for a comparison."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.io.models.tensors import tensors
from onnx_poolgrad.probing.inputs import IMAGE_SIZES, MOST_ELEMENTS, complete_inputs
from onnx_poolgrad.runtime.opening import open_session, runtime_message, to_array, to_buffer

Arrays = Mapping[str, Any]

TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}
"""As shares of a tensor's largest value."""

_LEFT_OUT = {"MatMulNBits": "accuracy_level", "GroupQueryAttention": "sliding_window_cache"}
"""The first rounds a product's input. The second needs a cache that the caller has made room in."""


class Probe:
    """A session that keeps quiet. One that `is_literal` runs the nodes as they stand, unoptimised.

    The model's products lose their mixed precision, whose rounding could not be told from a fault.
    """

    def __init__(self, model: ir.Model, is_literal: bool = False, seconds: float | None = None) -> None:
        for node in model.graph.all_nodes():
            if node.domain == DOMAIN:
                node.attributes.pop("precision", None)
            elif node.op_type in _LEFT_OUT:
                node.attributes.pop(_LEFT_OUT[node.op_type], None)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if is_literal:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session, self._seconds = open_session(model, options), seconds
        self._inputs = {value.name for value in model.graph.inputs}

    def run(self, feeds: Arrays) -> Arrays:
        session, options = self._session, onnxruntime.RunOptions()
        feeds = {name: x for name, x in feeds.items() if name in self._inputs}
        # A loop may never end on made-up data.
        timer = threading.Timer(self._seconds or threading.TIMEOUT_MAX, setattr, (options, "terminate", True))
        timer.start()
        try:
            if any(x.type == "tensor(bfloat16)" for x in (*session.get_inputs(), *session.get_outputs())):
                buffers = {name: to_buffer(x) for name, x in feeds.items()}
                results = list(map(to_array, session.run_with_ort_values(None, buffers, options)))
            else:
                results = session.run(None, feeds, options)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise DataError(
                f"onnxruntime cannot run the model on these inputs: {runtime_message(error)}"
            ) from error
        finally:
            timer.cancel()
        return by_name([output.name for output in session.get_outputs()], results)

    def first_run(
        self, model: ir.Model, given: Arrays, most_elements: int = MOST_ELEMENTS
    ) -> tuple[Arrays, Arrays]:
        """Inputs made up for `model`, and the results. Tries larger images until the net takes one."""
        first_fault, tried = None, None
        for size in IMAGE_SIZES:
            try:
                feeds = complete_inputs(model, given, size, most_elements)
                shapes = [np.shape(value) for value in feeds.values() if not isinstance(value, list)]
                if shapes != tried:
                    tried = shapes
                    return feeds, self.run(feeds)
            except DataError as fault:
                first_fault = first_fault or fault
        assert first_fault is not None
        raise first_fault


def by_name(names: list[str], results: Any) -> Arrays:
    """A sequence is compared as one vector of all its items, and a map as its values."""

    def flat(item: Any) -> Any:
        return np.array(list(item.values()), np.float32) if isinstance(item, dict) else np.ravel(item)

    return {
        name: np.concatenate(list(map(flat, result)) or [np.zeros(0)])
        if isinstance(result, list)
        else np.asarray(result)
        for name, result in zip(names, results, strict=True)
    }


def nudged(feeds: Arrays) -> Arrays:
    """Each float array, a few roundings away."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(x + np.spacing(x) * random.integers(-2, 3, x.shape), x.dtype)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        else x
        for name, x in feeds.items()
    }


def stored_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in tensors(model) if tensor.dtype != ir.DataType.STRING)


def tolerance_of(values: Iterable[ir.Value]) -> float:
    """What rounding may do to results that pass through these values. Quantised levels count as coarsest."""
    least, most = TOLERANCES["float32"], max(TOLERANCES.values())
    types = {value.dtype for value in values if isinstance(value.type, ir.TensorType)}
    narrow = [x for x in types - {None, ir.DataType.BOOL, ir.DataType.STRING} if x and x.bitwidth <= 16]
    return max((TOLERANCES.get(dtype.numpy().name, most) for dtype in narrow), default=least)


def distance(got: Any, expected: Any, least_scale: float = 0) -> float:
    """The largest difference of two float arrays, as a share of the largest expected value that is finite."""
    if got.shape != expected.shape:
        return math.inf
    # onnxruntime writes the lowest number for a masked score's -inf.
    is_finite = np.abs(expected) < ml_dtypes.finfo(expected.dtype).max / 2
    got, expected = got.astype(np.float64)[is_finite], expected.astype(np.float64)[is_finite]
    largest = float(np.abs(got - expected).max(initial=0))
    scale = float(np.abs(expected).max(initial=least_scale)) or 1
    return math.inf if math.isnan(largest) else largest / scale
