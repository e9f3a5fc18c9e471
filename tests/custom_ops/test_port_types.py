"""One operator whose ports differ in type, from each other and from node to node, inside onnxruntime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from tests.custom_ops.one_node import DOMAIN

SOURCES = Path(__file__).parents[2] / "custom_ops"
F32, F16, BF16, I8 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8
SHAPES = {"A": [2, 3], "B": [3, 4], "Addend": [2, 4]}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the library is built with c++")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The host and the core with TypedProduct alone, as one file, which compiles fastest."""
    folder = tmp_path_factory.mktemp("typed_product")
    operator = Path(__file__).parent / "native/gemm/typed_product.cc"
    files = [*sorted(SOURCES.glob("core/*.cc")), *sorted(SOURCES.glob("host/*.cc")), operator]
    (folder / "all.cc").write_text("".join(f'#include "{file}"\n' for file in files))
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", f"-I{SOURCES}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, "all.cc", "-o", "all.so"], cwd=folder, check=True)
    return folder / "all.so"


def session(library, a, b, c):
    """Casts float32 inputs to the given types, and the product back. Its own type is left to inference."""
    nodes = [
        helper.make_node("Cast", [name], [f"typed_{name}"], to=to)
        for name, to in zip(SHAPES, (a, b, c), strict=True)
    ]
    nodes += [
        helper.make_node("TypedProduct", [f"typed_{name}" for name in SHAPES], ["typed_C"], domain=DOMAIN),
        helper.make_node("Cast", ["typed_C"], ["C"], to=F32),
    ]
    inputs = [helper.make_tensor_value_info(name, F32, shape) for name, shape in SHAPES.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("C", "typed_C")]
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
    graph = helper.make_graph(nodes, "product", inputs, outputs)
    model = helper.make_model(graph, opset_imports=imports, ir_version=8)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("types", [(F32, F16, F32), (F32, BF16, BF16), (F32, I8, F32), (BF16, F32, F16)])
def test_a_node_takes_the_definition_that_fits_its_inputs(library, types):
    product = session(library, *types)
    inferred = product.get_outputs()[1]
    assert inferred.type == f"tensor({TensorProto.DataType.Name(types[2]).lower()})"
    assert inferred.shape == [2, 4]

    random = np.random.default_rng(0)  # small integers are exact in every type
    feeds = {name: random.integers(-8, 9, shape).astype(np.float32) for name, shape in SHAPES.items()}
    np.testing.assert_array_equal(product.run(["C"], feeds)[0], feeds["A"] @ feeds["B"] + feeds["Addend"])


def test_types_that_fit_no_definition_are_refused(library):
    with pytest.raises(Exception, match="TypedProduct"):
        session(library, BF16, I8, F32)
