"""Files that earlier releases wrote must keep opening, whole. The samples are never written again.

Each folder of tests/stored is one format version. Its files all come from the corpus case `resnet_bn`:

    rewritten-<target>.onnx  rewrite --checkpoint, for each target
    exported.onnx            export --optimizer adamw
    trained.onnx             exported.onnx after two epochs on the case's batch, in batches of 2, at --lr 0.01
    inference.onnx           the inference model of trained.onnx
"""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import ROOT, Case
from tests.support.sessions import run_model

CASE = Case("resnet_bn")
DATA = {name: CASE.inputs[name] for name in ("input", "labels")}


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


def outputs_of(model):
    session = pg.create_session(model)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, DATA), strict=True))


@pytest.mark.parametrize(
    "name", ["rewritten-custom", "rewritten-standard", "rewritten-extensions", "exported"]
)
def test_a_step_graph_gives_the_truth_and_can_be_rewritten(folder, name):
    CASE.assert_matches(outputs_of(folder / f"{name}.onnx"))
    CASE.assert_matches(run_model(pg.rewrite(folder / f"{name}.onnx", "standard"), DATA, library=False))


def test_a_rewritten_graph_still_holds_its_inference_model(folder):
    scores = pg.Trainer(folder / "rewritten-custom.onnx").evaluate(DATA)
    assert scores.loss == pytest.approx(Case("resnet_frozen_bn").loss, rel=1e-5)


def test_training_resumes_where_it_stopped(folder):
    unbroken = pg.Trainer(folder / "exported.onnx", learning_rate=0.01).fit(DATA, epochs=4, batch_size=2)
    assert pg.Trainer(folder / "trained.onnx").fit(DATA, epochs=2) == pytest.approx(unbroken[2:], rel=1e-3)


def test_the_inference_model_is_the_trained_one(folder):
    feeds = {"input": DATA["input"]}
    stored = run_model(onnx.load(folder / "inference.onnx"), feeds, library=False)
    derived = run_model(pg.Trainer(folder / "trained.onnx").inference_model(), feeds, library=False)
    np.testing.assert_allclose(derived["output"], stored["output"], atol=1e-5)
