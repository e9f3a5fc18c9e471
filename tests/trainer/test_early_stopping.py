"""One weight walks at a steady pace from 0 past the held-out target, so the best epoch is known."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support.graphs import parse

DATA = {"x": np.ones(4), "target": np.full(4, 100)}


def near(weight):
    return {"x": np.ones(3), "target": np.full(3, weight)}


@pytest.fixture(scope="module")
def step():
    forward = parse("g (float[n] x) => (float[n] y) <float[1] w = {0}> { y = Mul(x, w) }", domains=())
    return pg.export_training_graph(forward, "l1", "sgd", learning_rate=0.5)


class Unsized:
    def __iter__(self):
        return iter([DATA, DATA])


@pytest.mark.parametrize("patience", [1, 3])
@pytest.mark.parametrize("data", [(DATA, 20, 2), ([DATA, DATA], 20), (Unsized(), 20)])
def test_it_stops_after_so_many_epochs_without_a_lower_loss(step, data, patience):
    trainer = pg.Trainer(step)
    assert (
        len(trainer.fit(*data, held_out=near(2.5), patience=patience)) == 2 + patience
    )  # A tie is no lower.
    assert [scores.loss for scores in trainer.held_out_scores] == [1.5, 0.5, 0.5, 1.5, 2.5][: 2 + patience]
    assert trainer.state()["w"] == 2 + patience


def test_a_lower_loss_starts_the_count_again(step):
    trainer, weights, seen = pg.Trainer(step, learning_rate=0), iter([4, 2, 2, 9, 0]), []

    def move(progress):
        seen.append((progress.held_out.loss, progress.is_out_of_patience))
        trainer.load_state({"w": [next(weights)]})

    trainer.fit(DATA, 9, held_out=near(1.5), patience=2, on_step=move)
    assert seen == [(1.5, False), (2.5, False), (0.5, False), (0.5, False), (7.5, True)]


@pytest.mark.parametrize("as_state", [False, True])
@pytest.mark.parametrize("steps", [6, 7])
def test_a_resumed_run_stops_where_an_unbroken_one_does(step, steps, as_state, tmp_path):
    trainer, taken = pg.Trainer(step), iter(range(1, 99))
    trainer.fit(DATA, 20, 2, near(2), 3, on_step=lambda _: next(taken) == steps)
    resumed = pg.Trainer(step if as_state else trainer.step_graph())
    if as_state:
        trainer.save_state(tmp_path / "state")
        resumed.load_state(tmp_path / "state")
    resumed.fit(DATA, 20, held_out=near(2), patience=3)
    assert resumed.state()["w"] == 5


def test_other_data_or_a_stop_gives_new_patience(step):
    trainer = pg.Trainer(step)
    trainer.fit(DATA, 3, 2, held_out=near(2), patience=2)
    assert len(trainer.fit(DATA, 20, held_out=near(8), patience=2)) == 7
    assert len(trainer.fit(DATA, 20, held_out=near(8), patience=2)) == 2


def test_a_fraction_is_held_out(step):
    data, trainer = {"x": np.arange(50.0), "target": np.arange(50.0)}, pg.Trainer(step, learning_rate=0.01)
    trainer.fit(data, 2, held_out=0.3)
    assert trainer.held_out_scores[-1] == trainer.evaluate(pg.hold_out(data, 0.3)[1])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"patience": 2}, "needs held-out data"),
        ({"held_out": near(1), "patience": 0}, "patience is 0"),
        ({"held_out": {"x": np.ones(2)}}, "held-out data: the data lacks 'target'"),
        ({"held_out": iter([near(1)])}, "only once"),
        ({"held_out": 10}, "fraction is 10"),
    ],
)
def test_faults_show_before_any_training(step, settings, complaint):
    trainer = pg.Trainer(step)
    with pytest.raises(pg.PoolGradError, match=complaint):
        trainer.fit(DATA, 2, **settings)
    assert trainer.state()["w"] == 0
