"""create_session."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.sessions import Session
from tests.support.graphs import model_of
from tests.support.single_node import node_model


@pytest.mark.parametrize("target", ["custom", "extensions"])
def test_options_serve_several_sessions(target):
    if target == "extensions":
        pytest.importorskip("onnxruntime_extensions")
    inputs = [np.float32([[[2, 4]]]), [1, 1, 4]]
    model, feeds = node_model("onnx_poolgrad::AveragePoolGrad", inputs, kernel_shape=[2], strides=[2])
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        session = pg.create_session(pg.rewrite(model, target), options)
        assert session.run(None, feeds)[0].tolist() == [[[1, 1, 2, 2]]]


def test_a_large_graph_runs_after_its_session_has_let_go_of_it():
    nodes = [onnx.helper.make_node("Add", [f"x{i}", "x0"], [f"x{i + 1}"]) for i in range(2100)]
    part = load_model(model_of(nodes, {"x0": np.ones(3, "f")}, ["x2100"]))
    session = Session(part, (), 1)
    assert not len(part.graph)
    assert session.fetch({}, {"x0": np.float32([1, 2, 3])})["x2100"].tolist() == [2101, 4202, 6303]


def test_the_arena_s_memory_goes_back_with_its_last_session():
    script = """
import gc, numpy as np, psutil
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.sessions import Session
from tests.support.graphs import parse
net = parse("g (float[1] x, int64[1] n) => (float[1] y) { e = Expand(x, n) y = ReduceSum(e) }")
sessions = [Session(load_model(net), (), 1) for _ in range(2)]
print(psutil.Process().memory_info().rss)
for each in sessions:
    each.fetch({}, {"x": np.ones(1, "f"), "n": np.int64([50_000_000])})
print(psutil.Process().memory_info().rss)
del sessions, each
gc.collect()
print(psutil.Process().memory_info().rss)"""
    root = Path(__file__).parents[2]
    before, during, after = map(
        int, subprocess.check_output([sys.executable, "-c", script], cwd=root).split()
    )
    assert 150e6 < during - before < 300e6  # Both have used the same 200 MB.
    assert after - before < 50e6
