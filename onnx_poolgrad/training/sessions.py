"""Runs parts of a step graph on values that stay in onnxruntime's buffers."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue

from onnx_poolgrad.errors import DataError, PoolGradWarning
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.rewrites.driver import rewrite_in_place
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.runtime import open_session, runtime_message, to_buffer
from onnx_poolgrad.training.interface import name_of

Buffers = dict[str, OrtValue]

_FATAL_ONLY = 4


def to_buffers(arrays: Mapping[str, Array]) -> Buffers:
    return {name: to_buffer(array) for name, array in arrays.items()}


class Session:
    def __init__(self, part: ir.Model, fed: Collection[str], threads: int | None) -> None:
        """Takes `part` over. Its stored inputs that are not `fed` become constants, which run faster."""
        graph, fed = part.graph, set(fed)
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer() or value.name in fed]
        self._inputs = [name_of(value) for value in graph.inputs]
        self._outputs = [name_of(value) for value in graph.outputs]
        self.reads_state = not fed.isdisjoint(self._inputs)
        for name in self._inputs:
            graph.initializers.pop(name, None)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        # A pattern's one large block comes on top of all that the first run took, and gains no time.
        options.enable_mem_pattern = False
        # The sessions take turns, and the threads of a resting one would go on spinning.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = open_session(part, options)

    @classmethod
    def of_forward(
        cls,
        forward: ir.Model,
        outputs: Sequence[str],
        fed: Collection[str],
        threads: int | None,
        given: Sequence[str] = (),
    ) -> Session:
        """A session on the part of a recorded net that computes `outputs` from the `given` inner values."""
        part = extract(forward, outputs, given)
        with warnings.catch_warnings(action="ignore", category=PoolGradWarning):  # Export gave them.
            rewrite_in_place(part, RewriteOptions(always_fuses=True))
        return cls(part, fed, threads)

    def run(self, state: Buffers, data: Mapping[str, Array]) -> Buffers:
        available = state | to_buffers(data)
        feeds = {name: available[name] for name in self._inputs}
        try:
            results = self._session.run_with_ort_values(self._outputs, feeds)
        except Exception as fault:  # onnxruntime's errors share no narrower base
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in data.items())
            raise DataError(f"the graph cannot run on {shapes}: {runtime_message(fault)}") from fault
        return dict(zip(self._outputs, results, strict=True))
