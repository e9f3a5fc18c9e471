"""Runs parts of a step graph on values that stay in onnxruntime's buffers."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue

from onnx_poolgrad.autodiff.fused_nodes import compute_as_in_training
from onnx_poolgrad.engines import WEBGPU
from onnx_poolgrad.errors import DataError, PoolGradWarning, some_names, warn
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.roles import OPTIONAL_SUFFIX
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.models.mapping import MappedTensor
from onnx_poolgrad.rewrites.backends.retargeting import retarget
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.runtime.opening import CPU, open_session, runtime_message, to_array, to_buffer
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.runtime.placement import HOST, Placement

Buffers = dict[str, OrtValue]

_FATAL_ONLY = 4
_MOST_SHAPES = 8
_FILTERING = threading.RLock()
"""Two threads that catch warnings at once would leave their filter in place for good."""
_NOTHING = to_buffer(np.zeros(0, np.float32))


def to_buffers(arrays: Mapping[str, Array]) -> Buffers:
    return {name: to_buffer(array) for name, array in arrays.items()}


class Session:
    def __init__(
        self,
        part: ir.Model,
        fed: Collection[str],
        placement: Placement | int | None,
        kept: Collection[str] = (),
    ) -> None:
        """Takes `part` over. Its stored inputs that are neither `fed` nor mapped become constants.

        A number stands for so many threads on the CPU. The outputs that are `kept` stay on the device.
        """
        self._placement = placement if isinstance(placement, Placement) else Placement(placement)
        graph, fed = part.graph, set(fed)
        self._defaults = {
            name: np.array(value.const_value.numpy())
            for value in graph.inputs
            if (name := name_of(value)).endswith(OPTIONAL_SUFFIX)
            and name not in fed
            and value.const_value is not None
        }
        for name in self._defaults:
            graph.initializers.pop(name).const_value = None
        mapped = {
            value: tensor
            for name, value in graph.initializers.items()
            if name not in fed
            and isinstance(tensor := value.const_value, MappedTensor)
            and _can_be_fed(value)
        }
        self._files = {tensor.file for tensor in mapped.values()}
        self._frozen = {name_of(value): self._placement.frozen(tensor) for value, tensor in mapped.items()}
        inputs = [value for value in graph.inputs if not value.is_initializer() or value.name in fed]
        for value, tensor in mapped.items():
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        graph.inputs[:] = [*inputs, *mapped]
        for value in graph.inputs:
            graph.initializers.pop(name_of(value), None)
        self.reads_state = any(value.name in fed for value in inputs)
        self._inputs = set(map(name_of, inputs))
        self._kept = set(kept)
        # On the CPU one session serves all batches, and the graph is no longer needed.
        self._part = None if self._placement.is_cpu else part
        self._opened: dict[tuple[object, ...], _Opened] = {}
        if self._placement.is_cpu:
            self._opened[()] = _Opened(part, self._placement, self._kept, {})

    @classmethod
    def of_forward(
        cls,
        forward: ir.Model,
        outputs: Sequence[str],
        fed: Collection[str],
        placement: Placement | int | None,
        given: Sequence[str] = (),
    ) -> Session:
        """A session on the part of a recorded net that computes `outputs` from the `given` inner values."""
        part = extract(forward, outputs, given)
        compute_as_in_training(part)
        if not isinstance(placement, Placement) or placement.is_cpu:
            # Export gave these warnings.
            with _FILTERING, warnings.catch_warnings(action="ignore", category=PoolGradWarning):
                rewrite_in_place(part, RewriteOptions(always_fuses=True))
        return cls(part, fed, placement)

    def run(self, state: Buffers, data: Mapping[str, Array], passing: Buffers | None = None) -> Buffers:
        """The outputs by name. The session holds on to none of them, nor to the `passing` inputs."""
        return self._run(state, data, passing or {}, is_in_place=False)

    def advance(self, state: Buffers, data: Mapping[str, Array], passing: Buffers) -> Buffers:
        """Writes each `<name>_next` over `<name>` where that is safe, and returns the other outputs."""
        return self._run(state, data, passing, is_in_place=True)

    def fetch(self, state: Buffers, data: Mapping[str, Array]) -> dict[str, Any]:
        """Copies of the outputs, which may be sequences and maps too."""
        results: dict[str, Any] = self._run(state, data, {}, is_in_place=False, as_python=True)
        return results

    def _run(
        self,
        state: Buffers,
        data: Mapping[str, Array],
        passing: Buffers,
        is_in_place: bool,
        as_python: bool = False,
    ) -> Buffers:
        for file in self._files:
            file.check()
        data = {**self._defaults, **data}
        if self._placement.is_cpu and state and next(iter(state.values())).device_name() != HOST:
            state = {name: to_buffer(to_array(state[name])) for name in self._inputs & state.keys()}
        opened = self._opened_for({name: array for name, array in data.items() if name in self._inputs})
        passing = passing | to_buffers(opened.limits.fitted(data) if opened.limits else data)
        try:
            return opened.run(state | self._frozen, passing, is_in_place, as_python)
        except Exception as fault:  # onnxruntime's errors share no narrower base
            if not type(fault).__module__.startswith("onnxruntime") and not isinstance(fault, RuntimeError):
                raise
            shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in data.items())
            raise DataError(f"the graph cannot run on {shapes}: {runtime_message(fault)}") from fault

    def _opened_for(self, data: Mapping[str, Array]) -> _Opened:
        """WebGPU leaves the arithmetic of open sizes to the CPU, so a few shapes get a session each."""
        shapes = {name: data[name].shape for name in sorted(data)}
        is_full = len(self._opened) >= _MOST_SHAPES and tuple(shapes.values()) not in self._opened
        if self._placement.engine != WEBGPU.name or is_full:
            shapes = {}
        if (key := tuple(shapes.values())) not in self._opened:
            assert self._part is not None
            self._opened[key] = _Opened(self._part.clone(), self._placement, self._kept, shapes)
        return self._opened[key]


class _Opened:
    """An InferenceSession, and what is bound to it."""

    def __init__(
        self, part: ir.Model, placement: Placement, kept: set[str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self._placement = placement
        self.limits = None if placement.is_cpu else retarget(part, placement.engine, shapes)
        self._inputs = [name_of(value) for value in part.graph.inputs if not value.is_initializer()]
        self._devices = {
            name: (placement.device, placement.device_id) if name in kept else (HOST, 0)
            for name in map(name_of, part.graph.outputs)
        }
        # The other providers compile whole graphs, and keep no order that we could rely on.
        is_by_node = placement.is_cpu or placement.engine in ("cuda", "webgpu")
        safe = overwritable(part.graph, placement.is_cpu) if is_by_node else set()
        self._overwritten = {name + NEXT_SUFFIX: name for name in safe}
        self._session = open_session(part, _options(placement), placement.providers)
        self._gives_strings = any(y.type == "tensor(string)" for y in self._session.get_outputs())
        self._binding = self._session.io_binding()
        self._bound: Buffers = {}
        self._is_bound_in_place = False
        if not placement.is_cpu:
            _warn_of_fallbacks(self._session, placement.name)

    def run(self, lasting: Buffers, passing: Buffers, is_in_place: bool, as_python: bool) -> Buffers:
        if as_python and self._gives_strings:  # A binding crashes when it copies them out.
            feeds = {name: passing[name] if name in passing else lasting[name] for name in self._inputs}
            return dict(zip(self._devices, self._session.run(list(self._devices), feeds), strict=True))
        binding, bound = self._binding, self._bound
        passed = [name for name in self._inputs if name in passing]
        changed = [
            name for name in self._inputs if name not in passing and bound.get(name) is not lasting[name]
        ]
        overwritten = self._overwritten if is_in_place else {}
        fresh = [name for name in self._devices if name not in overwritten]
        try:
            for name in passed:
                binding.bind_ortvalue_input(name, passing[name])
            if changed or fresh or not self._is_bound_in_place:
                self._is_bound_in_place = False
                binding.clear_binding_outputs()
                for name in changed:
                    binding.bind_ortvalue_input(name, lasting[name])
                    bound[name] = lasting[name]
                for name in fresh:
                    binding.bind_output(name, *self._devices[name])
                for name, source in overwritten.items():
                    binding.bind_ortvalue_output(name, lasting[source])
                self._is_bound_in_place = not fresh
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = self._outputs(len(fresh))
            if as_python:
                are_tensors = all(output.is_tensor() for output in outputs)
                outputs = (
                    [to_array(x).copy() for x in outputs] if are_tensors else binding.copy_outputs_to_cpu()
                )
            return dict(zip(fresh, outputs, strict=False))
        finally:
            if fresh:
                binding.clear_binding_outputs()
            if self._placement.is_cpu:
                for name in passed:
                    bound.pop(name, None)
                    binding.bind_ortvalue_input(name, _NOTHING)
            else:  # Binding copies a tensor that lies elsewhere than its reader, and the copy would go stale.
                bound.clear()
                binding.clear_binding_inputs()

    def _outputs(self, count: int) -> list[OrtValue]:
        if self._placement.engine == WEBGPU.name:  # Its values must keep their session alive.
            return list(self._binding.get_outputs()) if count else []
        # In older releases `get_outputs` gives mere references, which clearing the binding leaves dangling.
        vector = self._binding.get_outputs_as_ortvaluevector()
        return [OrtValue(vector[index]) for index in range(count)]


def number_in(buffer: OrtValue) -> float:
    return float(to_array(buffer).item())


def _can_be_fed(value: ir.Value) -> bool:
    """onnxruntime's own quantised layers are fast only on constants, and a GPU narrows integer inputs."""
    is_index = value.const_value is not None and value.const_value.dtype == ir.DataType.INT64
    return not is_index and not any("NBits" in node.op_type for node in value.consumers())


def _options(placement: Placement) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = placement.threads or 0
    # This follows the file's order, in which tensors die early.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # A pattern's one large block comes on top of all that the first run took, and gains no time.
    options.enable_mem_pattern = False
    # This would keep a dead tensor's buffer until another of its shape comes. The arena reuses it at once.
    options.enable_mem_reuse = False
    # The sessions take turns, and the threads of a resting one would go on spinning.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not placement.is_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def _warn_of_fallbacks(session: onnxruntime.InferenceSession, provider: str) -> None:
    if not hasattr(session, "get_provider_graph_assignment_info"):
        warn(f"this onnxruntime does not tell which nodes {provider} leaves to the CPU; a later one does")
        return
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == CPU]
    if nodes := [node for part in parts for node in part.get_nodes()]:
        kinds = ", ".join(sorted({node.op_type for node in nodes}))
        names = some_names([node.name or node.op_type for node in nodes])
        warn(f"{provider} leaves {len(nodes)} of the graph's nodes to the CPU ({kinds}): {names}")
