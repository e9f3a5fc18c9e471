"""Has a provider capture one run of a graph and replay it, which saves launching each node.

A replay uses the very buffers of the captured run, and leaves out in silence what the provider did not
record. So it has buffers of its own, and must give an ordinary run's results before it is used.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import subgraphs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.rewrites.lower.devices.placement import is_static, reads_data, track
from onnx_poolgrad.rewrites.lower.devices.replayable import avoid_copies
from onnx_poolgrad.runtime.opening import open_session, to_array, to_buffer
from onnx_poolgrad.runtime.placement import HOST, Placement
from onnx_poolgrad.runtime.provider_options import for_session

_Buffers = Mapping[str, OrtValue]


def most_bytes_held(part: ir.Model) -> float:
    """By a capture, which frees no tensor. Infinite if two runs may differ in more than their inputs."""
    infer_model(part)
    graph = part.graph
    for node in graph:
        track(node)
    values = [*graph.inputs, *(y for node in graph if reads_data(node) for y in node.outputs if y.name)]
    if not is_static(*values) or any(subgraphs(node) or is_random(node) for node in graph):
        return math.inf
    return sum(math.prod(x.shape.numpy()) * x.dtype.itemsize for x in values if x.shape and x.dtype)


class Replay:
    def __init__(
        self,
        part: ir.Model,
        placement: Placement,
        options: onnxruntime.SessionOptions,
        kept: Collection[str],
        inputs: _Buffers,
        expected: _Buffers,
    ) -> None:
        """Takes `part` over. Raises unless it gives what an ordinary run gave for the `inputs`."""
        self._device, self._kept = (placement.device, placement.device_id), kept
        switches = avoid_copies(part) if placement.device == "webgpu" else []
        read = {name_of(x) for x in part.graph.inputs if x.uses()}
        providers = for_session(placement.providers, placement.is_mixed, captures=True)
        self._session = session = open_session(part, options, providers)
        places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
        if on_host := read & {port.name for port, place in places if "cpu" in place.name.lower()}:
            raise UnsupportedError(f"a kernel reads {min(on_host)!r} on the host")

        # The capture gets other values, so that whatever the replay leaves out will show.
        self._inputs = {
            name: placement.put(_other_values(to_array(buffer)))
            for name, buffer in inputs.items()
            if not placement.is_frozen(buffer)
        }
        self._outputs = {name: self._buffer_like(buffer) for name, buffer in expected.items()}
        self._binding = session.io_binding()
        switched_on = dict.fromkeys(switches, placement.put(np.array(True)))
        for name, buffer in {**switched_on, **inputs, **self._inputs}.items():
            self._binding.bind_ortvalue_input(name, buffer)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer)
        self._launch()
        _check(self.run(inputs), expected)

    def run(self, inputs: _Buffers) -> dict[str, OrtValue]:
        """The outputs are new buffers."""
        self._copy(inputs, self._inputs)
        self._launch()
        kept = {name: self._buffer_like(y) for name, y in self._outputs.items() if name in self._kept}
        self._copy(self._outputs, kept)
        return kept | {name: to_buffer(to_array(y)) for name, y in self._outputs.items() if name not in kept}

    def _launch(self) -> None:
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def _buffer_like(self, buffer: OrtValue) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(buffer.shape(), buffer.element_type(), *self._device)

    def _copy(self, sources: _Buffers, targets: _Buffers) -> None:
        together = []
        for name, target in targets.items():
            if (source := sources[name]).device_name() == HOST:
                target.update_inplace(to_array(source))
            elif self._device[0] == "webgpu":  # Only a plug-in can copy many at once.
                together.append((source, target))
            else:
                target.update_inplace(source)
        if together:
            onnxruntime.copy_tensors(*zip(*together, strict=True))


def _other_values(array: Array) -> Array:
    """Each is another, and as good an index or a variance."""
    other = array * 0.75 + 0.37 if array.dtype.kind == "f" else array == 0
    return np.array(-1 * other if array.dtype.kind == "i" else other, array.dtype)


def _check(results: _Buffers, expected: _Buffers) -> None:
    """A scatter adds in any order, and a gradient that is 0 but for rounding then changes wholly."""
    sizes = {name: float(np.abs(to_array(y)).max(initial=0)) for name, y in expected.items()}
    noise = 1e-2 * np.median(list(sizes.values()))
    for name, buffer in expected.items():
        wanted = to_array(buffer)
        share = math.sqrt(np.finfo(wanted.dtype).eps) / 4 if wanted.dtype.kind == "f" else 0
        error = np.abs(to_array(results[name]).astype(np.float64) - wanted).max(initial=0)
        if not error <= share * max(sizes[name], noise):
            raise UnsupportedError(f"the replay gives another {name!r}")
