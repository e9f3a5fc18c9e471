"""The options of onnxruntime's providers that depend on the session: TF32, and capturing a run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_poolgrad.errors import UsageError

Providers = Sequence[tuple[str, dict[str, Any]]]

CUDA, WEBGPU = "CUDAExecutionProvider", "WebGpuExecutionProvider"
_CAPTURE = {CUDA: "enable_cuda_graph", WEBGPU: "enableGraphCapture"}
_TENSORRT_CAPTURE = "trt_cuda_graph_enable"
_USUAL_CAPTURE_BYTES = 2**31
"""Launching takes a small share of the time of a graph whose tensors hold more."""


def capture_bytes(providers: Providers) -> float:
    """The most that all captured runs may hold. Only WebGPU captures unasked, as CUDA's has never run."""
    if any(_is_on(options.get(_TENSORRT_CAPTURE)) for _, options in providers):
        raise UsageError(
            f"with {_TENSORRT_CAPTURE} each step would read the first one's buffers; leave it off"
        )
    name, options = providers[0]
    if (key := _CAPTURE.get(name)) in options:
        return math.inf if _is_on(options[key]) else 0
    return _USUAL_CAPTURE_BYTES if name == WEBGPU else 0


def for_session(providers: Providers, is_mixed: bool = False, captures: bool = False) -> Providers:
    """A session that `captures` needs buffers that never change, so no other gets the user's option."""
    results: list[tuple[str, dict[str, Any]]] = []
    for name, given in providers:
        options = {key: value for key, value in given.items() if key != _CAPTURE.get(name)}
        if captures and not results:
            options[_CAPTURE[name]] = "1"
        if name == CUDA:  # It would round each product's factors to 10 bits.
            options.setdefault("use_tf32", str(int(is_mixed)))
        results.append((name, options))
    return results


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")
