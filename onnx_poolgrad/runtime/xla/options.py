"""How XLA is to compile for a GPU."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax
import numpy as np

_GPU = {
    # Else XLA drops roundings to bfloat16, and keeps those activations in float32.
    "xla_allow_excess_precision": False,
    # With the convolutions, a whole step is replayed as one CUDA graph.
    "xla_gpu_enable_command_buffer": (
        "CONDITIONAL,CONVOLUTION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
    ),
    # These three searches take longer than all the rest of compiling, and gain a few percent.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    "xla_gpu_autotune_level": 2,
}


@functools.cache
def compiler_options(device: Any) -> dict[str, Any]:
    """Those that this release of XLA knows, and that the user has not set."""
    wanted = _GPU.items() if device.platform == "gpu" else ()
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in wanted if name not in flags and _is_known(device, name, value)}


def _is_known(device: Any, name: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(jax.device_put(np.float32(0), device)).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
