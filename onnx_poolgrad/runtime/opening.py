"""Opens onnxruntime sessions on our models."""

from __future__ import annotations

import ctypes
import gc
import math
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import model_nodes
from onnx_poolgrad.io.models import ModelSource, load_model, session_source
from onnx_poolgrad.io.preparation import is_too_new
from onnx_poolgrad.rewrites.backends import extensions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.rewrites.read.blockers import blockers
from onnx_poolgrad.runtime.library import find_library, installed_library

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4
"""A level of onnxruntime's log."""

_ERRORS_ONLY = 3
_MANY_NODES = 2000
_CRASHING = ["FuseFp16InitializerToFp32NodeTransformer"]
"""It ends the process on some float16 nets, such as those whose attention works out its scale."""
_HAS_EXTENSIONS = "onnx_poolgrad.has_extensions"
_THREADS = "onnx_poolgrad.threads"


def create_session(
    model: ModelSource,
    options: onnxruntime.SessionOptions | None = None,
    *,
    providers: Sequence[Any] | None = None,
) -> onnxruntime.InferenceSession:
    """A plain InferenceSession on a ModelProto or a path, with whatever library the model needs registered.

    A model that stock onnxruntime could not load is first rewritten, in memory, for the custom target.
    """
    loaded = load_model(model)
    if needs_rewrite(loaded):
        rewrite_in_place(loaded)
    return open_session(loaded, options, providers, may_fall_back=True)


def needs_rewrite(model: ir.Model) -> bool:
    return is_too_new(model) or (not extensions.uses_extensions(model) and bool(blockers(model)))


def open_session(
    model: ir.Model,
    options: onnxruntime.SessionOptions | None = None,
    providers: Sequence[Any] | None = None,
    may_fall_back: bool = False,
    may_empty: bool = False,
) -> onnxruntime.InferenceSession:
    """A session on a model that needs no rewrite. With `may_empty`, a large model gives up its graph."""
    options = onnxruntime.SessionOptions() if options is None else options
    if extensions.uses_extensions(model) and not _has_entry(options, _HAS_EXTENSIONS):
        # Options that register it twice open no session any more.
        extensions.register(options)
        options.add_session_config_entry(_HAS_EXTENSIONS, "1")
    # Without the library our nodes still run, as the functions that they carry.
    ours = {node.op_identifier() for node in model_nodes(model) if node.domain == DOMAIN}
    if ours and (library := find_library() if ours <= model.functions.keys() else installed_library()):
        if options.intra_op_num_threads > 0 and not _has_entry(options, _THREADS):
            options.add_session_config_entry(_THREADS, str(options.intra_op_num_threads))
        options.register_custom_ops_library(str(library))
    chosen_level = options.log_severity_level
    if chosen_level < 0:
        # Otherwise onnxruntime warns once for each weight that is an input with a default.
        options.log_severity_level = _ERRORS_ONLY
    if is_spent := may_empty and len(model.graph) > _MANY_NODES:
        shorten(model)
    with session_source(model) as source:
        if is_spent:
            model.graph = ir.Graph([], [], nodes=[])
            gc.collect()
        try:
            return onnxruntime.InferenceSession(
                source,
                options,
                list(providers or [CPU]),
                enable_fallback=may_fall_back,
                disabled_optimizers=_CRASHING,
            )
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelError(f"onnxruntime cannot load the model: {runtime_message(error)}") from error
        finally:
            options.log_severity_level = chosen_level
            if is_spent and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
                libc.malloc_trim(0)  # glibc would keep what loading took, and the arena cannot use that.


def shorten(model: ir.Model) -> None:
    """onnxruntime keeps several copies of each name and note."""
    model.metadata_props.clear()
    values = (y for node in model.graph for y in node.outputs if y.name and not y.is_graph_output())
    for number, value in enumerate(values):
        value.name = f"\t{number}"


def to_buffer(array: Array) -> onnxruntime.OrtValue:
    """onnxruntime's view of an array. It does not know NumPy's bfloat16."""
    if array.dtype != ml_dtypes.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(np.uint16), ir.DataType.BFLOAT16
    )


def to_array(buffer: onnxruntime.OrtValue) -> Array:
    if not hasattr(buffer, "data_type"):  # XLA's
        return np.asarray(buffer)
    if buffer.data_type() != "tensor(bfloat16)":
        return np.asarray(buffer.numpy())
    if buffer.device_name() != "cpu":
        array = np.empty(buffer.shape(), ml_dtypes.bfloat16)
        onnxruntime.copy_tensors([buffer], [to_buffer(array)])
        return array
    data = ctypes.string_at(buffer.data_ptr(), 2 * math.prod(buffer.shape()))
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(buffer.shape())


def is_on_host(buffer: onnxruntime.OrtValue) -> bool:
    return hasattr(buffer, "device_name") and buffer.device_name() == "cpu"


def runtime_message(error: Exception) -> str:
    """onnxruntime's message, on one line and without its error code."""
    return " ".join(str(error).split(" : ", 3)[-1].split())


def _has_entry(options: onnxruntime.SessionOptions, key: str) -> bool:
    try:
        return bool(options.get_session_config_entry(key))
    except RuntimeError:
        return False
