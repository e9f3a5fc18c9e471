"""The moving average of the weights, against its formula on the weights of a trainer that has none."""

import numpy as np
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.support.recipe import NAN_AT, RECIPE, BareLoop, half_batches, half_step_graph
from tests.support.sessions import run_model
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, stored

DECAY = 0.8


@pytest.fixture(scope="module")
def step():
    forward = forward_of(classifier(nn.BatchNorm2d(4)).train())
    return pg.export_training_graph(forward, optimizer="adamw", learning_rate=0.05)


def averages(state):
    return {name.split("/")[1]: array for name, array in state.items() if name.endswith("/average")}


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}, {"precision": "mixed"}])
def test_it_follows_the_formula_and_is_what_ships(step, settings):
    plain, trainer = pg.Trainer(step, **settings), pg.Trainer(step, ema=DECAY, **settings)
    expected = {name: stored(step)[name] for name in ("0.weight", "1.weight", "1.bias", "6.weight", "6.bias")}
    for number in range(1, 8):
        assert trainer.step(labelled(4, number)) == plain.step(labelled(4, number))
        if number % settings.get("accumulate", 1) == 0:
            expected = {name: DECAY * x + (1 - DECAY) * plain.state()[name] for name, x in expected.items()}
    found = averages(trainer.state())
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-6)

    plain.load_state(found)
    data = labelled(5)
    assert trainer.evaluate(data) == plain.evaluate(data)
    assert_same_bits(trainer.predict(data), plain.predict(data))
    shipped = (run_model(each.inference_model(), {"input": data["input"]}) for each in (trainer, plain))
    assert_same_bits(*shipped)


@pytest.mark.parametrize("target", ["standard", "custom"])
def test_a_bare_session_keeps_the_same_average_through_overflows_and_nan(target):
    trainer = pg.Trainer(half_step_graph(target), ema=DECAY, **RECIPE)
    bare = BareLoop(trainer.step_graph())
    for number, batch in enumerate(half_batches(8)):
        bare.step(batch)
        if number == NAN_AT:
            with pytest.raises(pg.PoolGradError, match="NaN"):
                trainer.step(batch)
        else:
            trainer.step(batch)
    shipped = {x.name: x for x in trainer.inference_model().graph.initializer}
    for name, array in averages(trainer.state()).items():
        assert array.dtype == np.float32
        np.testing.assert_allclose(array, averages(bare.state)[name], atol=1e-5)
        assert shipped[name].raw_data == np.float16(array).tobytes()
    inputs = {"input": batch["input"]}
    np.testing.assert_allclose(
        trainer.predict(inputs)["output"], run_model(trainer.inference_model(), inputs)["output"], rtol=1e-2
    )


def test_it_resumes_from_a_step_graph_and_from_a_state_file(step, tmp_path):
    trainer, data = pg.Trainer(step, ema=DECAY, accumulate=2), labelled(12)
    trainer.fit(data, 1, 4)
    trainer.save_state(tmp_path / "state")
    reopened, loaded = pg.Trainer(trainer.step_graph()), pg.Trainer(step)
    mixed = pg.Trainer(trainer.step_graph(), precision="mixed")
    loaded.evaluate(data), loaded.step(data)
    loaded.load_state(tmp_path / "state")
    for each in (trainer, reopened, loaded, mixed):
        each.fit(data, 1)
    assert_same_bits(reopened.state(), trainer.state())
    assert_same_bits(loaded.state(), trainer.state())
    np.testing.assert_allclose(
        averages(mixed.state())["6.bias"], averages(trainer.state())["6.bias"], atol=1e-3
    )


def test_weights_that_come_without_an_average_start_it_again(step, tmp_path):
    plain, trainer = pg.Trainer(step), pg.Trainer(step, ema=DECAY)
    plain.step(labelled(4))
    plain.save_state(tmp_path / "state")
    trainer.load_state(tmp_path / "state")
    trainer.load_state({"6.bias": np.ones(4)})
    state = trainer.state()
    assert_same_bits(averages(state), {name: state[name] for name in averages(state)})


@pytest.mark.parametrize("ema", [1, -0.1, float("nan"), "0.9", True])
def test_a_wrong_decay_is_refused(step, ema):
    with pytest.raises(pg.PoolGradError, match="ema is"):
        pg.Trainer(step, ema=ema)
