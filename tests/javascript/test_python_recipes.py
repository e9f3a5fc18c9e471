"""Graphs with averages, balanced classes or pairs. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.recipe import half_batches, half_step_graph
from tests.support.sessions import run_model
from tests.support.training import classifier, forward_of, labelled

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_half", [False, True])
def test_the_average_moves_and_ships_as_in_python(node, exported, tmp_path, is_half):
    step = half_step_graph() if is_half else exported(forward_of(classifier()))
    data, tolerance = (half_batches()[2], 2e-2) if is_half else (labelled(12), 2e-5)
    plain, trainer = pg.Trainer(step, accumulate=2), pg.Trainer(step, ema=0.7, accumulate=2)
    files = {name: tmp_path / name for name in ("path", "state", "model")}
    trainer.save(files["path"])
    plain.fit(data, 2, 4)
    plain.save_state(files["state"])
    trainer.load_state(files["state"])
    trainer.fit(data, 3)
    code = """await trainer.loadState(state); await trainer.fit(data, { epochs: 3 });
        await trainer.saveState(state); await trainer.save(model, { inference: true });
        const { output } = await trainer.predict(data);
        return [(await trainer.evaluate(data)).loss, Array.from(output.data)];"""
    loss, scores = node.run(OPEN + code, data=data, **files)
    plain.load_state(files["state"])
    assert_close(plain.state(), trainer.state(), tolerance)
    assert loss == pytest.approx(plain.evaluate(data).loss, rel=tolerance / 10)
    theirs, ours = onnx.load(files["model"]), plain.inference_model()
    weights = [
        {x.name: x.raw_data for x in each.graph.initializer if x.name in trainer.state()}
        for each in (theirs, ours)
    ]
    assert weights[0] == weights[1] != {}
    expected = run_model(ours, {"input": data["input"]})["output"]
    np.testing.assert_allclose(scores, expected.ravel(), tolerance, tolerance)


def test_balanced_classes_train_once_python_has_counted_them(node, exported):
    path, data = exported(forward_of(classifier()), class_weights="balanced"), labelled(11)
    code = (
        OPEN
        + "await trainer.fit(data, { epochs: 2, batchSize: 4 }); return (await trainer.evaluate(data)).loss;"
    )
    with pytest.raises(JavaScriptError, match="only Python counts"):
        node.run(code, path=path, data=data)
    (trainer := pg.Trainer(path)).fit(data, 0)
    trainer.save(path)
    trainer.fit(data, 2, 4)
    assert node.run(code, path=path, data=data) == pytest.approx(trainer.evaluate(data).loss, rel=1e-5)


def test_pairs_are_scored_as_one_batch_and_never_accumulated(node, exported):
    path = exported(forward_of(classifier()), loss="contrastive")
    data = {"input": labelled(12)["input"], "paired_input": labelled(12, seed=1)["input"]}
    code = "await trainer.fit(data, { batchSize: 4 }); return (await trainer.evaluate(data)).loss;"
    (trainer := pg.Trainer(path)).fit(data, 1, 4)
    assert node.run(OPEN + code, path=path, data=data) == pytest.approx(trainer.evaluate(data).loss, rel=1e-4)
    with pytest.raises(JavaScriptError, match="cannot accumulate"):
        node.run(
            "const trainer = await Trainer.create(path, { accumulate: 2 });" + code, path=path, data=data
        )
