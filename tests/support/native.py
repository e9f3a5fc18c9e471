"""Sessions on the native library alone, with no rewriting in between."""

import ctypes
import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from onnx_poolgrad.runtime.library import get_library_path


def _distinct_isas():
    """A cap above what the CPU has would only repeat the one below it."""
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if cpuinfo.exists() else "avx2 avx512"
    return ("baseline", *(isa for isa in ("avx2", "avx512") if isa in flags))


ISAS = _distinct_isas()


def options(threads=1):
    result = ort.SessionOptions()
    result.intra_op_num_threads = threads
    result.log_severity_level = 4
    result.add_session_config_entry("session.intra_op.allow_spinning", "0")
    result.add_session_config_entry("onnx_poolgrad.threads", str(threads))
    result.register_custom_ops_library(get_library_path())
    return result


def session(model, threads=1, isa=None, session_options=None):
    """Threads may call this only without `isa`: a change to the environment crashes another's getenv."""
    with pytest.MonkeyPatch.context() as patch:
        if isa:
            patch.setenv("ONNX_POOLGRAD_ISA", isa)  # a node reads the cap when it is created
        return ort.InferenceSession(
            model.SerializeToString(), session_options or options(threads), providers=["CPUExecutionProvider"]
        )


def run(inference_session, feeds):
    """As `InferenceSession.run`, and takes and returns bfloat16 too."""
    if all(array.dtype != ml_dtypes.bfloat16 for array in feeds.values()):
        return inference_session.run(None, feeds)
    return run_with_values(inference_session, feeds)


def run_with_values(inference_session, feeds):
    values = {name: _to_ort(array) for name, array in feeds.items()}
    return [_from_ort(value) for value in inference_session.run_with_ort_values(None, values)]


def run_case(case, feeds, threads=1, isa=None):
    """Runs a `tests.support.pooling.Case` on feeds from `case.feeds(symbolic=True)`."""
    return run(session(case.model(symbolic=True), threads, isa), feeds)


def _to_ort(array):
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    wide = ort.OrtValue.ortvalue_from_numpy(array.astype(np.float32))
    return _bfloat16_caster().run_with_ort_values(None, {"wide": wide})[0]


@functools.cache
def _bfloat16_caster():
    """The only way to make a bfloat16 value in the oldest onnxruntime that we support."""
    graph = helper.make_graph(
        [helper.make_node("Cast", ["wide"], ["narrow"], to=TensorProto.BFLOAT16)],
        "cast",
        [helper.make_tensor_value_info("wide", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("narrow", TensorProto.BFLOAT16, None)],
    )
    return session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8))


def _from_ort(value):
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
