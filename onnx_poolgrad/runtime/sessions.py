"""Runs parts of a step graph on values that stay in onnxruntime's buffers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime import OrtValue

from onnx_poolgrad.autodiff.fused_nodes import compute_as_in_training, expand_fused_nodes
from onnx_poolgrad.errors import DataError, quietly
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.recipe import COUNTERS, SETTINGS
from onnx_poolgrad.format.roles import is_optional
from onnx_poolgrad.graph.editing import without_collection
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import static_shape
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.io.models.mapping import MappedTensor
from onnx_poolgrad.rewrites.backends import passes
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM
from onnx_poolgrad.runtime.opening import is_on_host, runtime_message, to_array, to_buffer
from onnx_poolgrad.runtime.placement import HOST, Placement
from onnx_poolgrad.runtime.runners import Buffers as Buffers
from onnx_poolgrad.runtime.runners import Mode, open_runners
from onnx_poolgrad.runtime.strings import StringEncoder

_Data = Mapping[str, Array]
_RECIPE = (*SETTINGS, *COUNTERS)
_MOST_COPIED = 2**17
"""Copying so many bytes into a buffer that stays bound takes less time than binding them."""


def to_buffers(arrays: _Data) -> Buffers:
    """Strings stay arrays, which only `fetch` takes."""
    return {name: x if x.dtype.kind in "OSU" else to_buffer(x) for name, x in arrays.items()}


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
        self._strings = StringEncoder()
        part = self._strings.take_from(part, fed)
        self._most_copied = _MOST_COPIED if self._placement.backend.has_kernels else -1
        self._copies: dict[str, tuple[Array, OrtValue]] = {}
        self._defaults, mapped = settle_inputs(part.graph, set(fed))
        self._files = {tensor.file for tensor in mapped.values()}
        self._frozen = {name_of(value): self._placement.frozen(tensor) for value, tensor in mapped.items()}
        self._inputs = {name_of(value) for value in part.graph.inputs if value not in mapped}
        self.reads_state = not self._inputs.isdisjoint(fed)
        self._runner_for = open_runners(part, self._placement, set(kept))

    @classmethod
    def of_forward(
        cls,
        forward: ir.Model,
        outputs: Sequence[str],
        fed: Collection[str],
        placement: Placement | int | None,
        given: Sequence[str] = (),
        is_exact: bool = False,
    ) -> Session:
        """A session on `forward_part`. Any other back end than ours compiles it when it opens a session."""
        has_kernels = not isinstance(placement, Placement) or placement.backend.takes_fused
        return cls(forward_part(forward, outputs, given, is_exact, has_kernels), fed, placement)

    def run(self, state: Buffers, data: _Data, passing: Buffers | None = None) -> Buffers:
        """The outputs by name. The session holds on to none of them, nor to the `passing` inputs."""
        return self._run(state, data, passing or {}, "run")

    def advance(self, state: Buffers, data: _Data, passing: Buffers) -> Buffers:
        """Writes each output into its buffer in `state`, or `<name>_next` over `<name>` where that is safe.

        Returns the other outputs.
        """
        return self._run(state, data, passing, "advance")

    def fetch(self, state: Buffers, data: _Data) -> dict[str, Any]:
        """Copies of the outputs, which may be sequences and maps too."""
        return self._run(state, data, {}, "fetch")

    def _run(self, state: Buffers, data: _Data, passing: Buffers, mode: Mode) -> dict[str, Any]:
        for file in self._files:
            file.check()
        data = self._strings.added_to(data)
        data = {name: x for name, x in {**self._defaults, **data}.items() if name in self._inputs}
        if self._placement.device == HOST and state and not is_on_host(next(iter(state.values()))):
            state = {name: to_buffer(to_array(state[name])) for name in self._inputs & state.keys()}
        runner = self._runner_for({name: array.shape for name, array in data.items()})
        lasting, passing = state | self._frozen, dict(passing)
        for name, array in runner.fitted(data).items():
            if array.nbytes > self._most_copied or array.dtype.kind in "OSU":
                passing[name] = self._placement.passed(array)
                continue
            copy, buffer = self._copies.get(name, (None, None))
            if copy is None or copy.shape != array.shape or copy.dtype != array.dtype:
                copy, buffer = self._copies[name] = (copy := np.array(array, order="C")), to_buffer(copy)
            copy[...], lasting[name] = array, buffer
        try:
            return runner.run(lasting, passing, mode)
        except Exception as fault:  # onnxruntime's errors share no narrower base
            is_foreign = type(fault).__module__.startswith("onnxruntime")
            if not is_foreign and not isinstance(fault, RuntimeError | DataError):
                raise
            shapes = ", ".join(f"{name!r} {list(x.shape)}" for name, x in data.items() if name not in _RECIPE)
            raise DataError(f"the graph cannot run on {shapes}: {runtime_message(fault)}") from fault


class ScalarSession(Session):
    """Moves the `state` in place on the CPU. Its other outputs are small, typed and of static shape."""

    def __init__(self, part: ir.Model, fed: Collection[str], state: Buffers, on: Placement | int) -> None:
        self._results = {
            name_of(y): np.zeros(static_shape(y) or (), dtype_of(y).numpy())
            for y in part.graph.outputs
            if name_of(y).removesuffix(NEXT_SUFFIX) not in state
        }
        self._bound = state | to_buffers(self._results)
        super().__init__(part, [*state, *fed], on)

    def __call__(self, data: _Data) -> dict[str, Array]:
        self.advance(self._bound, data, {})
        return {name: array.copy() for name, array in self._results.items()}


class DeviceSession(Session):
    """As a ScalarSession, where the buffers of the `state` are on a device, and may be replaced."""

    def __init__(self, part: ir.Model, fed: Collection[str], state: Buffers, on: Placement) -> None:
        self._state = state
        super().__init__(part, [*state, *fed], on)

    def __call__(self, data: _Data) -> dict[str, Array]:
        return self.advance(self._state, data, {})


def forward_part(
    forward: ir.Model,
    outputs: Sequence[str],
    given: Sequence[str] = (),
    is_exact: bool = False,
    has_kernels: bool = True,
) -> ir.Model:
    """The part of a recorded net that computes `outputs` from the `given` inner values.

    If it `is_exact`, our kernels take the 4-bit layers. onnxruntime's may round their inputs to 8 bits.
    """
    part = extract(forward, outputs, given)
    compute_as_in_training(part)
    if has_kernels:
        with quietly(), without_collection():  # Export gave the warnings.
            if is_exact and any(node.op_type in ("MatMulBnb4", "MatMulNBits") for node in part.graph):
                infer_model(part)
                expand_fused_nodes(part, set())
            Compilation(part, CUSTOM).run([*CUSTOM.reading, passes.recognise_layers, *CUSTOM.passes])
    return part


def settle_inputs(graph: ir.Graph, fed: set[str]) -> tuple[dict[str, Array], dict[ir.Value, MappedTensor]]:
    """Leaves no input with a default. Returns the defaults of optional data, and the weights to be fed."""
    defaults = {
        name: np.array(value.const_value.numpy())
        for value in graph.inputs
        if is_optional(name := name_of(value)) and name not in fed and value.const_value is not None
    }
    for name in defaults:
        graph.initializers.pop(name).const_value = None
    mapped = {
        value: tensor
        for name, value in graph.initializers.items()
        if name not in fed and isinstance(tensor := value.const_value, MappedTensor) and _can_be_fed(value)
    }
    inputs = [value for value in graph.inputs if not value.is_initializer() or value.name in fed]
    for value, tensor in mapped.items():
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    graph.inputs[:] = [*inputs, *mapped]
    for value in graph.inputs:
        graph.initializers.pop(name_of(value), None)
    return defaults, mapped


def number_in(buffer: OrtValue) -> float:
    return float(to_array(buffer).item())


def _can_be_fed(value: ir.Value) -> bool:
    """onnxruntime's own quantised layers are fast only on constants, and a GPU narrows integer inputs."""
    is_index = value.const_value is not None and value.const_value.dtype == ir.DataType.INT64
    return not is_index and not any("NBits" in node.op_type for node in value.consumers())
