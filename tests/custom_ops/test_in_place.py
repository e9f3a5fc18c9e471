"""An output takes over its input's buffer if nothing else reads that, and only then."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import parser

from onnx_poolgrad.runtime.library import get_library_path
from tests.support import native

HEADER = '<ir_version: 8, opset_import: ["" : 18, "onnx_poolgrad" : 1]>'

MEASURE_PEAK = """
import re, sys, numpy, onnxruntime, pathlib
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = onnxruntime.InferenceSession(sys.stdin.buffer.read(), options)
feeds = {"column": numpy.ones((4096, 1), "float32"), "row": numpy.ones(4096, "float32")}
before = peak()
session.run(None, feeds)
print((peak() - before) / (4 * 4096 * 4096))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_chain_needs_one_buffer():
    model = parser.parse_model(f"""{HEADER}
        chain (float[rows, 1] column, float[4096] row) => (float[1, 1] total) <float[0] absent = {{}}> {{
            x = Add(column, row)
            y = onnx_poolgrad.Activation<activation = "silu">(x, absent)
            z, mean, inverse, variance = onnx_poolgrad.Normalization(y, row, row, absent, absent, absent)
            total = ReduceMax(z)
        }}""")
    command = [sys.executable, "-c", MEASURE_PEAK, get_library_path()]
    buffers = subprocess.run(command, input=model.SerializeToString(), capture_output=True, check=True).stdout
    assert 0.5 < float(buffers) < 1.5


def test_the_callers_array_and_a_value_with_a_later_reader_stay_whole():
    model = parser.parse_model(f"""{HEADER}
        readers (float[n] x) => (float[n] z) <float[0] absent = {{}}> {{
            a = onnx_poolgrad.Activation<activation = "leaky_relu", alpha = 0.5>(x, absent)
            b = onnx_poolgrad.Activation<activation = "relu">(a, absent)
            z = Sub(a, b)
        }}""")
    x = np.float32([-4, 2])
    assert native.session(model).run(None, {"x": x})[0].tolist() == [-2, 0]
    assert x.tolist() == [-4, 2]
