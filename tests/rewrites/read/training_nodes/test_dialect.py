"""onnxruntime-training's nodes end where a file is read, and no gradient rule writes one."""

import re

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM
from onnx_poolgrad.rewrites.read.training_nodes import CONVERSIONS
from tests.autodiff.cases import CASES, case
from tests.support.corpus import ROOT
from tests.support.gradients import backward_model
from tests.support.sessions import run_model

TRAINING_GRAPHS = sorted(ROOT.glob("models/ort-training*/*/training_model.onnx"))


def foreign(model):
    return {node.op_type for node in model.graph.all_nodes() if node.domain not in ("", "onnx_poolgrad")}


def test_no_rule_writes_a_node_of_another_domain():
    for example in CASES:
        forward = example.model()
        added = foreign(load_model(backward_model(forward, example.wrt))) - foreign(load_model(forward))
        assert added <= {"Inverse"}, example  # which stock onnxruntime has


@pytest.mark.filterwarnings("ignore:repaired")
@pytest.mark.parametrize("path", TRAINING_GRAPHS, ids=lambda path: path.parent.name)
def test_reading_leaves_only_our_operators_and_standard_ones(path):
    model = load_model(path)
    assert foreign(model)
    Compilation(model, CUSTOM).run(CUSTOM.reading)
    assert foreign(model) == set()
    assert not any("Grad" in node.op_type for node in model.graph.all_nodes() if not node.domain)


def test_neither_autodiff_nor_a_later_pass_names_a_gradient_node():
    names = re.compile(rf"\b({'|'.join(op_type for _, op_type in CONVERSIONS if 'Grad' in op_type)})\b")
    rooms = [f"onnx_poolgrad/{room}" for room in ("autodiff", "operators", "export")]
    rooms += [f"rewrites/{room}" for room in ("recognise", "fuse", "memory", "lower", "backends")]
    sources = [path for room in rooms for path in (ROOT / room).rglob("*.py")]
    assert len(sources) > 100
    assert [path for path in sources if names.search(path.read_text(encoding="utf-8"))] == []


def test_a_users_rule_may_still_write_one(monkeypatch):
    monkeypatch.setitem(RULES, ("", "Round"), None)  # so that the rule is taken away afterwards

    @pg.register_gradient("Round")
    def where_positive(b, node):
        return b.op("ReluGrad", node.output_gradients[0], node.inputs[0], domain="com.microsoft")

    step = pg.export_training_graph(case("y = Round(x)", x=(3,)).model(), "none", wrt="x")
    feeds = {"x": np.float32([-1.2, 0.3, 2.6]), "y_grad": np.float32([5, 6, 7])}
    assert run_model(step, feeds)["x_grad"].tolist() == [0, 6, 7]
