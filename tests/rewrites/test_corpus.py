"""Real onnxruntime-training graphs, rewritten, against PyTorch's float64 answers."""

import functools

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import CORPUS, SOUND_CASES, TRAINING_CASES, Case, gradient_errors
from tests.support.sessions import open_session, run_model

pytestmark = pytest.mark.filterwarnings("ignore:repaired input")

EXTRA = CORPUS.with_name("ort-training-extra")
EXTRA_CASES = sorted(path.parent.name for path in EXTRA.glob("*/training_model.onnx"))


@functools.cache
def rewritten(name):
    return pg.rewrite(Case(name).training)


def test_the_corpus_is_whole():
    assert (len(TRAINING_CASES), len(SOUND_CASES)) == (32, 31)


@pytest.mark.parametrize("name", TRAINING_CASES)
def test_is_valid_and_loads(name):
    model = rewritten(name)
    onnx.checker.check_model(model, full_check=True)
    inputs = {value.name for value in open_session(model).get_inputs()}
    assert not any("accumulation" in name or name == "lazy_reset_grad" for name in inputs)
    used = {node.domain for node in model.graph.node}
    assert {entry.domain for entry in model.opset_import} == used <= {"", "onnx_poolgrad"}


@pytest.mark.parametrize("name", SOUND_CASES)
def test_matches_the_truth(name):
    case, model = Case(name), rewritten(name)
    outputs = run_model(model, case.feeds(model))
    case.assert_matches(outputs)
    for buffer, truth in case.updated.items():
        if buffer.endswith("mean"):
            np.testing.assert_allclose(outputs[f"{buffer}_next"], truth, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", EXTRA_CASES)
def test_other_gradient_nodes_match_the_truth(name):
    case = Case(name, EXTRA)
    model = pg.rewrite(case.training)
    onnx.checker.check_model(model, full_check=True)
    case.assert_matches(run_model(model, case.feeds(model)))


@pytest.mark.parametrize("name", [name for name in SOUND_CASES if not name.endswith("_static")])
def test_symbolic_sizes_stay_symbolic(name):
    case, model = Case(name), rewritten(name)
    feeds, random = case.feeds(model), np.random.default_rng(1)
    image = (19, 27) if name.endswith("_dynamic_hw") else feeds["input"].shape[2:]
    feeds["input"] = random.standard_normal((5, feeds["input"].shape[1], *image), np.float32)
    answers = "labels" if "labels" in feeds else "target"
    feeds[answers] = feeds[answers][[0, 1, 1, 0, 1]]

    names = [f"{parameter}_grad" for parameter in case.gradients]
    original = pg.reference.evaluator(case.training)
    expected = dict(zip(names, original.run(names, case.inputs | feeds), strict=True))
    assert max(gradient_errors(run_model(model, feeds), expected).values()) < 1e-4


@pytest.mark.parametrize(
    "name", ["resnet_bn", "unet_bilinear", "cnn3d_padded", "seg_bad_labels", "resnet_dynamic_hw"]
)
def test_rewriting_twice_changes_nothing(name):
    assert pg.rewrite(rewritten(name)) == rewritten(name)


def test_the_label_repair_is_announced():
    with pytest.warns(pg.PoolGradWarning, match=r"'labels'.*\[batch, 4, 3\].*\[batch, 3, 5\]"):
        pg.rewrite(Case("seg_bad_labels").training)


def test_running_a_step_leaves_the_statistics_alone():
    case = Case("resnet_bn")
    model = pg.rewrite(case.training, checkpoint=case.folder / "checkpoint")
    session = open_session(model)
    feeds = {name: case.inputs[name] for name in ("input", "labels")}
    for first, second in zip(session.run(None, feeds), session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(first, second)
