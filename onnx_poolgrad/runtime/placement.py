"""Where a trainer's sessions run, and where its tensors lie."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import onnx_ir as ir
import onnxruntime
from onnxruntime import OrtValue

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.models.mapping import MappedTensor
from onnx_poolgrad.rewrites.backends.catalogue import backend_for
from onnx_poolgrad.runtime.opening import CPU, open_session, to_buffer
from onnx_poolgrad.runtime.provider_options import capture_bytes, for_session

Provider = str | tuple[str, dict[str, Any]]
HOST = "cpu"

_SUFFIX = "ExecutionProvider"
_PLUG_IN_PREFIX = "onnxruntime_ep_"
# onnxruntime's name for each provider's memory. The other providers take their tensors from the host's.
_DEVICES = {
    "CANN": "cann",
    "CUDA": "cuda",
    "Dml": "dml",
    "NvTensorRTRTX": "cuda",
    "Tensorrt": "cuda",
    "WebGpu": "webgpu",
}


class Placement:
    """On onnxruntime's providers."""

    compiler: Callable[[ir.Model, Any, set[str]], Any] | None = None
    """Makes the runner for a graph, where onnxruntime does not run it."""

    def __init__(
        self,
        threads: int | None,
        providers: Sequence[Provider] | None = None,
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        """A program's own `options` take the place of ours, and of `threads`."""
        self.threads, self.options = threads, options
        if not isinstance(providers, Sequence | None):
            raise UsageError(f"providers is {providers!r}, expected a list of names")
        given = [providers] if isinstance(providers, str) else providers or [CPU]
        self.providers = list(map(_resolved, given))
        self.name, settings = self.providers[0]
        self.is_mixed = False
        self.capture_bytes = 0 if options else capture_bytes(self.providers)
        """What is left for runs that the provider is to replay."""
        self.backend = backend_for(self.name)
        self.device = _DEVICES.get(self.name.removesuffix(_SUFFIX), HOST)
        self._frozen: dict[MappedTensor, OrtValue] = {}
        # A device exists only once a session has used it.
        self._first_session = None if self.backend.has_kernels else self._start()
        self.device_id = int(settings.get("device_id", 0)) if self.device != HOST else 0

    def passed(self, array: Array) -> OrtValue:
        """Data, as a runner takes it. Strings stay arrays."""
        return array if array.dtype.kind in "OSU" else to_buffer(array)

    def send(self, batch: Mapping[str, Array], axes: Mapping[str, int]) -> dict[str, Array]:
        """The batch, after starting its copy to the device if a run can take that. `axes` are the batch's."""
        return dict(batch)

    def put(self, array: Array) -> OrtValue:
        """A view of the array, or its copy on the device. Python can get bfloat16 there only by a run."""
        if self.device == HOST or array.dtype == ml_dtypes.bfloat16:
            return to_buffer(array)
        return OrtValue.ortvalue_from_numpy(array, self.device, self.device_id)

    def frozen(self, tensor: MappedTensor) -> OrtValue:
        """One buffer for all sessions."""
        if tensor not in self._frozen:
            self._frozen[tensor] = self.put(tensor.view())
        return self._frozen[tensor]

    def is_frozen(self, buffer: OrtValue) -> bool:
        return any(buffer is other for other in self._frozen.values())

    def _start(self) -> onnxruntime.InferenceSession:
        x, y = (ir.val(name, ir.DataType.FLOAT, [1]) for name in "xy")
        graph = ir.Graph([x], [y], nodes=[ir.node("Neg", [x], outputs=[y])], opset_imports={"": 17}, name="g")
        try:
            session = open_session(ir.Model(graph, ir_version=8), None, for_session(self.providers))
        except ModelError as fault:
            raise UsageError(f"{self.name} does not start: {fault}") from fault
        if missing := [name for name, _ in self.providers if name not in session.get_providers()]:
            raise UsageError(f"{missing[0]} does not start: its device, driver or libraries are missing")
        return session


def _resolved(provider: Provider) -> tuple[str, dict[str, Any]]:
    match provider:
        case str():
            return _full_name(provider), {}
        case (str(name), dict(options)):
            return _full_name(name), options
    raise UsageError(f"the provider {provider!r} is neither a name nor a name with options")


def _full_name(name: str) -> str:
    """A name may be short and in any case, as `cuda` is."""
    for needs_plug_in in (False, True):
        if needs_plug_in:
            _register_plug_ins()
        for known in map(str, onnxruntime.get_available_providers()):
            if known.lower() in (name.lower(), (name + _SUFFIX).lower()):
                return known
    available = ", ".join(onnxruntime.get_available_providers())
    raise UsageError(f"onnxruntime has no provider {name!r} here, or no device for it; it has {available}")


@functools.cache
def _register_plug_ins() -> None:
    """Those that are installed as packages, and that the program has not registered itself."""
    for package in (found.name for found in pkgutil.iter_modules() if found.name.startswith(_PLUG_IN_PREFIX)):
        try:
            plug_in = importlib.import_module(package)
            if set(plug_in.get_ep_names()).isdisjoint(onnxruntime.get_available_providers()):
                onnxruntime.register_execution_provider_library(package, plug_in.get_library_path())
        except Exception as fault:  # another project's code
            raise UsageError(f"the provider package {package} does not load: {fault}") from fault
