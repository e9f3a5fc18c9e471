"""Which library sessions use."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.runtime import library
from tests.support.small_nets import dense, normal, step_of


@pytest.fixture
def make_general(monkeypatch):
    def change():
        library._has_tuned_kernels.cache_clear()
        monkeypatch.setattr(library, "instruction_set", lambda _: "general")

    yield change
    library._has_tuned_kernels.cache_clear()


def test_the_widest_kernels_are_those_that_numpy_finds_too():
    has = np._core._multiarray_umath.__cpu_features__
    widest = "avx512" if has["AVX512_SKX"] and sys.platform != "darwin" else "avx2"
    assert library.instruction_set(library.find_library()) == (widest if has["AVX2"] else "baseline")


def test_a_build_without_tuned_kernels_says_so_and_trains_on_standard_operators(make_general):
    step, batch = step_of(dense()), {"x": normal(2, 4), "labels": np.int64([0, 2])}
    tuned = pg.Trainer(step, threads=1)
    expected = [tuned.step(batch) for _ in range(3)]
    make_general()
    with pytest.warns(pg.PoolGradWarning, match="without the tuned kernels"):
        general = pg.Trainer(step, threads=1)
        losses = [general.step(batch) for _ in range(3)]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert library.find_library() is None
    assert Path(pg.get_library_path()).is_file()


def test_a_checkout_without_symbolic_links_imports_the_rewrites(tmp_path):
    root, package = Path(pg.__file__).parent, tmp_path / "onnx_poolgrad"
    package.mkdir()
    for module in root.glob("*.py"):
        shutil.copy(module, package)
    (tmp_path / "rewrites").mkdir()
    (tmp_path / "rewrites/__init__.py").touch()
    (package / "rewrites").write_text("../rewrites")
    code = "import importlib.util; print(importlib.util.find_spec('onnx_poolgrad.rewrites').origin)"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert Path(found.strip()).samefile(tmp_path / "rewrites/__init__.py")
