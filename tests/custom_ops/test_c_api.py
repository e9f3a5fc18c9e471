"""The library from C and C++, in processes without Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnx_poolgrad as pg

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("native")
STRICT = ["-Wall", "-Wextra", "-Werror"]

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the programs use dlopen and cc")


@pytest.fixture(params=["wheel", pytest.param("release", marks=pytest.mark.slow)])
def runtime(request, tmp_path):
    """A header folder and a library: our declaration with the wheel's, or both from a release."""
    if request.param == "release":
        return release()
    libraries = list((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.*"))
    if not libraries:
        pytest.skip("this onnxruntime wheel has no C library")
    (tmp_path / "onnxruntime_c_api.h").write_text(f'#include "{ROOT / "custom_ops/host/ort_abi.h"}"\n')
    return tmp_path, libraries[0]


def release():
    prefix = Path(subprocess.check_output([ROOT / ".ci/fetch-onnxruntime"], cwd=ROOT, text=True).strip())
    return next(prefix.glob("include/**/onnxruntime_c_api.h")).parent, prefix / "lib/libonnxruntime.so"


def snippet(language):
    (code,) = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/c-api.md").read_text(), re.M | re.S)
    return code


def compile_c(include, *arguments):
    subprocess.run([os.environ.get("CC", "cc"), "-std=c99", *STRICT, f"-I{include}", *arguments], check=True)


def test_a_c_program_gets_the_right_gradient(runtime, tmp_path):
    include, library = runtime
    compile_c(include, SOURCES / "gradient.c", "-o", tmp_path / "gradient", "-ldl")
    printed = subprocess.check_output([tmp_path / "gradient", library, pg.get_library_path()], text=True)
    assert printed.startswith("the gradient is right")


def test_the_manuals_c_compiles(runtime, tmp_path):
    (tmp_path / "snippet.c").write_text(snippet("c"))
    compile_c(runtime[0], "-c", tmp_path / "snippet.c", "-o", tmp_path / "snippet.o")
    assert (tmp_path / "snippet.o").stat().st_size > 0


@pytest.mark.slow
def test_the_manuals_cpp_trains_a_model(tmp_path):
    include, library = release()
    forward = ROOT / "models/ort-training/lenet_avg/forward.onnx"
    step = pg.export_training_graph(forward, loss="cross-entropy", optimizer="adamw", learning_rate=0.003)
    recipe = {"accumulate": 2, "max_grad_norm": 0.1, "schedule": "cosine", "total_updates": 15}
    pg.Trainer(step, **recipe).save(tmp_path / "step.onnx")
    (tmp_path / "manual.h").write_text(snippet("cpp"))
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", *STRICT, "-isystem", include, f"-I{tmp_path}"]
    linking = [library, f"-Wl,-rpath,{library.parent}", "-Wl,--allow-shlib-undefined"]
    subprocess.run([*compiler, SOURCES / "train.cc", "-o", tmp_path / "train", *linking], check=True)
    printed = subprocess.check_output([tmp_path / "train", pg.get_library_path(), tmp_path / "step.onnx"])

    trainer = pg.Trainer(tmp_path / "step.onnx")
    batch = {
        "input": np.arange(4 * 16 * 16, dtype=np.float32).reshape(4, 1, 16, 16) % 7,
        "labels": np.arange(4),
    }
    expected = [trainer.step(batch) for _ in range(30)]
    assert expected[-1] < expected[0] - 0.01
    np.testing.assert_allclose([float(line) for line in printed.split()], expected, rtol=1e-4)
