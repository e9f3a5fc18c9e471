"""The library as a guest in another program: threads, lifetimes and neighbours."""

import gc
import itertools
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.runtime.library import get_library_path
from tests.support import native
from tests.support.pooling import OPS, Case, assert_close, random_cases

CASE = Case("AveragePoolGrad", (2, 3, 9, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4})


def assert_works(session):
    feeds = CASE.feeds()
    assert_close(session.run(None, feeds), CASE.expected(feeds))


@pytest.mark.parametrize("op", OPS)
def test_many_threads_run_one_session_with_different_shapes(op):
    """More shapes than a node keeps plans for, so that plans are dropped while other threads run them."""
    (first,) = random_cases(op, 1, seed=7, dtypes=[np.float16], ranks=[2], layouts=[0], corners=False)
    session = native.session(first.model(symbolic=True), threads=3)
    cases = [first.replace(x_shape=(1 + i % 3, 1 + 4 * i, 12 + i, 50 - i), seed=i) for i in range(12)]
    feeds = [case.feeds(symbolic=True) for case in cases]
    alone = [session.run(None, one) for one in feeds]
    for case, one, outputs in zip(cases, feeds, alone, strict=True):
        assert_close(outputs, case.expected(one), case)

    def run_all(seed):
        for i in np.random.default_rng(seed).integers(0, len(cases), 30):
            assert [a.tobytes() for a in session.run(None, feeds[i])] == [a.tobytes() for a in alone[i]]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run_all, range(6)))


def test_many_threads_create_sessions():
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: assert_works(native.session(CASE.model())), range(36)))


@pytest.mark.parametrize("told", ["", "0", "-2", "two", "2.5", "99999999999999999999"])
def test_a_bad_thread_count_is_refused(told):
    options = ort.SessionOptions()
    options.add_session_config_entry("onnx_poolgrad.threads", told)
    with pytest.raises(Exception, match=f"onnx_poolgrad.threads is '{told}', expected a positive whole"):
        options.register_custom_ops_library(get_library_path())


def test_the_thread_count_need_not_be_told():
    options = ort.SessionOptions()
    options.register_custom_ops_library(get_library_path())
    assert_works(native.session(CASE.model(), session_options=options))


def test_registered_twice(tmp_path):
    options = native.options()
    options.register_custom_ops_library(get_library_path())
    options.register_custom_ops_library(shutil.copy(get_library_path(), tmp_path))
    assert_works(native.session(CASE.model(), session_options=options))


def test_options_and_sessions_are_dropped_in_any_order():
    for order in itertools.permutations(["options", "session", "sibling", "stranger"]):
        alive = {"options": native.options(), "stranger": native.session(CASE.model())}
        for name in ("session", "sibling"):
            alive[name] = native.session(CASE.model(), session_options=alive["options"])
            alive[name]._sess_options_initial = None  # or the Python wrapper keeps the options alive
        for name in order:
            del alive[name]
            gc.collect(0)
            for survivor in alive.values():
                if isinstance(survivor, ort.InferenceSession):
                    assert_works(survivor)


def test_a_process_exits_cleanly_with_a_live_session(tmp_path):
    (tmp_path / "model.onnx").write_bytes(CASE.model().SerializeToString())
    script = f"""
import sys, numpy, onnxruntime
for _ in range(3):
    session = options = None
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(sys.argv[1])
    session = onnxruntime.InferenceSession(sys.argv[2], options)
    print(round(session.run(None, {{"dY": numpy.ones({CASE.y_shape}, "float32")}})[0].sum()))
"""
    command = [sys.executable, "-c", script, get_library_path(), tmp_path / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == [str(np.prod(CASE.y_shape))] * 3


@pytest.mark.parametrize("ours_first", [False, True])
def test_beside_onnxruntime_extensions(ours_first):
    import onnxruntime_extensions

    model = CASE.model()
    model.graph.node.append(
        helper.make_node("NegPos", ["dX"], ["negative", "positive"], domain="ai.onnx.contrib")
    )
    model.graph.output.append(helper.make_tensor_value_info("positive", TensorProto.FLOAT, None))
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    options, libraries = ort.SessionOptions(), [onnxruntime_extensions.get_library_path(), get_library_path()]
    for library in reversed(libraries) if ours_first else libraries:
        options.register_custom_ops_library(library)
    feeds = CASE.feeds()
    (dx,) = CASE.expected(feeds)
    assert_close(native.session(model, session_options=options).run(None, feeds), [dx, np.maximum(dx, 0)])


@pytest.mark.parametrize("overload", ["", "fallback"])
def test_the_kernel_wins_over_a_local_function_of_its_name(overload):
    model = CASE.model()
    body = [helper.make_node("ConstantOfShape", ["x_shape"], ["dX"])]
    imports, attributes = [helper.make_opsetid("", 21)], list(CASE.attributes)
    function = helper.make_function(
        DOMAIN, CASE.op_type, ["dY", "x_shape"], ["dX"], body, imports, attributes
    )
    function.overload = model.graph.node[0].overload = overload
    model.functions.append(function)
    assert_works(native.session(model))
    (zeros,) = native.session(model, session_options=ort.SessionOptions()).run(None, CASE.feeds())
    assert not zeros.any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF tables")
def test_exports_only_its_interface_and_needs_only_system_libraries():
    def output(*command):
        return subprocess.run(
            [*command, get_library_path()], capture_output=True, text=True, check=True
        ).stdout

    header = (Path(__file__).parents[2] / "custom_ops/include/onnx_poolgrad.h").read_text()
    declared = {"RegisterCustomOps", "poolgrad_instruction_set", *re.findall(r"(poolgrad_\w+)\(", header)}
    assert set(output("nm", "-D", "--defined-only").split()[2::3]) == declared
    needed = [line.split()[1] for line in output("objdump", "-p").splitlines() if "NEEDED" in line]
    system = ("libc.", "libm.", "libstdc++.", "libgcc_s.", "libpthread.", "ld-linux")
    assert needed
    assert [name for name in needed if not name.startswith(system)] == []
