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
MAIN = """
#include <dlfcn.h>
int main(int count, char** arguments) {
  static float images[8 * 16 * 16];
  const int64_t labels[] = {0, 1, 2, 3, 0, 1, 2, 3};
  const OrtApiBase* (*base)(void);
  *(void**)&base = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "OrtGetApiBase");
  for (int i = 0; i < 8 * 16 * 16; ++i) images[i] = i % 7;
  return learn(base(), images, labels);
}
"""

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


def compile_c(include, *arguments):
    subprocess.run([os.environ.get("CC", "cc"), "-std=c99", *STRICT, f"-I{include}", *arguments], check=True)


def test_a_c_program_gets_the_right_gradient(runtime, tmp_path):
    include, library = runtime
    compile_c(include, SOURCES / "gradient.c", "-o", tmp_path / "gradient", "-ldl")
    printed = subprocess.check_output([tmp_path / "gradient", library, pg.get_library_path()], text=True)
    assert printed.startswith("the gradient is right")


def test_the_manuals_c_trains_a_model(runtime, tmp_path):
    include, library = runtime
    forward = ROOT / "models/ort-training/lenet_avg/forward.onnx"
    trainer = pg.Trainer(pg.export_training_graph(forward, optimizer="sgd", learning_rate=0.1))
    trainer.save_bundle(tmp_path / "app")
    (code,) = re.findall(r"^```c\n(.*?)^```", (ROOT / "docs/c-api.md").read_text(), re.M | re.S)
    (tmp_path / "learn.c").write_text(f"#include <onnxruntime_c_api.h>\n{code}{MAIN}")
    ours = Path(pg.get_library_path())
    linking = [f"-I{ROOT}/custom_ops/include", ours, f"-Wl,-rpath,{ours.parent}", "-ldl"]
    compile_c(include, tmp_path / "learn.c", "-o", tmp_path / "learn", *linking)
    # A release may need the newer C++ runtime that lies beside it.
    environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent)}
    subprocess.run([tmp_path / "learn", library], cwd=tmp_path, env=environment, check=True)

    images = np.arange(8 * 16 * 16, dtype=np.float32).reshape(8, 1, 16, 16) % 7
    trainer.step({"input": images, "labels": np.arange(8) % 4})
    expected = trainer.state()
    trainer.load_state(tmp_path / "app/state.safetensors")
    for name, weight in trainer.state().items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-6)
