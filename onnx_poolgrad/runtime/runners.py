"""Runs a graph on an InferenceSession, through buffers that are bound to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue

from onnx_poolgrad.errors import some_names, warn
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.rewrites.backends.retargeting import retarget
from onnx_poolgrad.runtime.arena import share_arena
from onnx_poolgrad.runtime.opening import CPU, FATAL_ONLY, open_session, to_array, to_buffer
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.runtime.placement import HOST, Placement
from onnx_poolgrad.runtime.provider_options import for_session
from onnx_poolgrad.runtime.replaying import Replay, most_bytes_held

Buffers = dict[str, OrtValue]
Mode = Literal["run", "advance", "fetch"]
Shapes = Mapping[str, tuple[int, ...]]

_MOST_SHAPES = 8
_RUNS_BEFORE_CAPTURE = 2
_NOTHING = to_buffer(np.zeros(0, np.float32))


def open_runners(part: ir.Model, placement: Placement, kept: set[str]) -> Callable[[Shapes], Runner]:
    """Returns what gives the runner for data of some shapes."""
    if placement.backend.takes_fused:
        # One serves all batches, and has the graph to itself.
        runner: Runner = (placement.compiler or Runner)(part, placement, kept)
        return lambda shapes: runner
    runners: dict[tuple[object, ...], Runner] = {}
    is_by_shapes = placement.backend.wants_static_shapes or placement.capture_bytes

    def runner_for(shapes: Shapes) -> Runner:
        key = tuple(sorted(shapes.items()))
        if not is_by_shapes or (len(runners) >= _MOST_SHAPES and key not in runners):
            key = ()
        if key not in runners:
            runners[key] = _ProviderRunner(part.clone(), placement, kept, dict(key))
        return runners[key]

    return runner_for


class Runner:
    """Runs a graph as it is, on the CPU. What lasts from run to run stays bound."""

    _writer_may_read = True

    def __init__(self, part: ir.Model, placement: Placement, kept: set[str]) -> None:
        self._inputs = {name_of(value) for value in part.graph.inputs if not value.is_initializer()}
        self._devices = {
            name: (placement.device, placement.device_id) if name in kept else (HOST, 0)
            for name in map(name_of, part.graph.outputs)
        }
        safe = overwritable(part.graph, self._writer_may_read) if placement.backend.keeps_node_order else ()
        self._overwritten = {name + NEXT_SUFFIX: name for name in safe}
        options = placement.options or self._options(placement.threads)
        self._arena = (
            share_arena(options) if placement.backend.has_kernels and not placement.options else None
        )
        providers = for_session(placement.providers, placement.is_mixed)
        self._session = open_session(part, options, providers, may_empty=True)
        types = {port.type for port in (*self._session.get_inputs(), *self._session.get_outputs())}
        # A binding takes no strings, crashes when it copies them out, and is slower with many outputs.
        is_plain = placement.device == HOST and "tensor(bfloat16)" not in types
        self._fetches_unbound = is_plain or "tensor(string)" in types
        self._binding = self._session.io_binding()
        self._bound: Buffers = {}
        self._is_bound_in_place = False

    def fitted(self, data: Mapping[str, Array]) -> Mapping[str, Array]:
        """The data as the graph takes it."""
        return data

    def run(self, lasting: Buffers, passing: Buffers, mode: Mode) -> Buffers:
        if mode == "fetch" and self._fetches_unbound:
            feeds = {name: passing[name] if name in passing else lasting[name] for name in self._inputs}
            return dict(zip(self._devices, self._session.run(list(self._devices), feeds), strict=True))
        binding, bound = self._binding, self._bound
        passed = [name for name in passing if name in self._inputs]
        changed = [
            x for x in self._inputs if bound.get(x, binding) is not lasting.get(x) and x not in passing
        ]
        fresh = []
        try:
            for name in passed:
                binding.bind_ortvalue_input(name, passing[name])
            for name in changed:
                self._is_bound_in_place &= name + NEXT_SUFFIX not in self._devices
                binding.bind_ortvalue_input(name, lasting[name])
                bound[name] = lasting[name]
            if not (mode == "advance" and self._is_bound_in_place):
                given = {name: name for name in self._devices if name in lasting}
                overwritten = self._overwritten | given if mode == "advance" else {}
                fresh = [name for name in self._devices if name not in overwritten]
                self._is_bound_in_place = False
                binding.clear_binding_outputs()
                for name in fresh:
                    binding.bind_output(name, *self._devices[name])
                for name, source in overwritten.items():
                    binding.bind_ortvalue_output(name, lasting[source])
                self._is_bound_in_place = not fresh
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            outputs = self._outputs(len(fresh))
            if mode == "fetch":
                are_plain = all(output.is_tensor() for output in outputs)
                outputs = (
                    [to_array(x).copy() for x in outputs] if are_plain else binding.copy_outputs_to_cpu()
                )
            return dict(zip(fresh, outputs, strict=False))
        finally:
            if fresh:
                binding.clear_binding_outputs()
            self._unbind(passed)

    def _options(self, threads: int | None) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        # This follows the file's order, in which tensors die early.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        # A pattern's one large block comes on top of all that the first run took, and gains no time.
        options.enable_mem_pattern = False
        # This would keep a dead tensor's buffer until one of its shape comes. The arena reuses it at once.
        options.enable_mem_reuse = False
        # The sessions take turns, and the threads of a resting one would go on spinning.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def _outputs(self, count: int) -> list[OrtValue]:
        """`get_outputs` would wrap those that were written in place too, which takes time."""
        vector = self._binding.get_outputs_as_ortvaluevector()
        return [OrtValue(vector[index]) for index in range(count)]

    def _unbind(self, passed: Sequence[str]) -> None:
        for name in passed:
            self._bound.pop(name, None)
            self._binding.bind_ortvalue_input(name, _NOTHING)


class _ProviderRunner(Runner):
    """Compiles the graph for another provider than the CPU's."""

    _writer_may_read = False

    def __init__(self, part: ir.Model, placement: Placement, kept: set[str], shapes: Shapes) -> None:
        self._limits = retarget(part, placement.backend, shapes)
        self._placement, self._kept, self._runs = placement, kept, 0
        self._to_capture = part.clone() if kept and placement.capture_bytes else None
        self._replay: Replay | None = None
        super().__init__(part, placement, kept)
        assigned = self._session.get_provider_graph_assignment_info()
        if nodes := [node for group in assigned if group.ep_name == CPU for node in group.get_nodes()]:
            kinds = ", ".join(sorted({node.op_type for node in nodes}))
            names = some_names([node.name or node.op_type for node in nodes])
            warn(f"{placement.name} leaves {len(nodes)} of the graph's nodes to the CPU ({kinds}): {names}")
            self._to_capture = None

    def run(self, lasting: Buffers, passing: Buffers, mode: Mode) -> Buffers:
        if self._replay:
            return self._replay.run(lasting | passing)
        self._runs += 1
        if self._to_capture is None or self._runs <= _RUNS_BEFORE_CAPTURE:
            return super().run(lasting, passing, mode)
        results = super().run(lasting, passing, "run")
        self._capture(self._to_capture, lasting | passing, results)
        return results

    def _capture(self, part: ir.Model, given: Buffers, results: Buffers) -> None:
        self._to_capture, placement = None, self._placement
        if (held := most_bytes_held(part)) >= placement.capture_bytes:
            return
        try:
            options, inputs = self._options(placement.threads), {name: given[name] for name in self._inputs}
            self._replay = Replay(part, placement, options, self._kept, inputs, results)
            placement.capture_bytes -= held
        except Exception as fault:  # onnxruntime's errors share no narrower base
            if placement.capture_bytes == math.inf:  # The user asked for it.
                warn(f"{placement.name} runs a graph node by node, as it cannot replay it: {fault}")

    def fitted(self, data: Mapping[str, Array]) -> Mapping[str, Array]:
        return self._limits.fitted(data)

    def _options(self, threads: int | None) -> onnxruntime.SessionOptions:
        options = super()._options(threads)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return options

    def _outputs(self, count: int) -> list[OrtValue]:
        """These keep their session alive, which WebGPU's buffers need."""
        return list(self._binding.get_outputs()) if count else []

    def _unbind(self, passed: Sequence[str]) -> None:
        """Binding copies a tensor that lies elsewhere than its reader, and the copy would go stale."""
        self._bound.clear()
        self._binding.clear_binding_inputs()
