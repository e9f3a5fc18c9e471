"""Where only a head trains, `fit` runs the frozen part once for each sample."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.runtime.sessions import Session
from onnx_poolgrad.trainer import features
from tests.support.training import classifier, forward_of, labelled

COUNT = 22


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch whose features were computed."""
    sizes, fetch = [], Session.fetch
    monkeypatch.setattr(features, "LEAST_WORK", 1)
    monkeypatch.setattr(Session, "fetch", lambda *x: sizes.append(len(x[2]["input"])) or fetch(*x))
    return sizes


def head_step(*middle, optimizer="adamw", **settings):
    torch.manual_seed(1)
    net = classifier(nn.Conv2d(4, 4, 3, padding=1), *middle)
    head = f"{len(net) - 1}.*"
    return pg.export_training_graph(forward_of(net), optimizer=optimizer, train=head, **settings)


def plain_fit(monkeypatch, trainer, *arguments, **keywords):
    with monkeypatch.context() as patch:
        patch.setattr(features, "MOST_BYTES", 0)
        return trainer.fit(*arguments, **keywords)


def assert_close(trainer, judge):
    for name, value in judge.state().items():
        np.testing.assert_allclose(trainer.state()[name], value, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "max_grad_norm": 0.1}])
@pytest.mark.parametrize("target", ["custom", "standard"])
def test_each_sample_is_computed_once(target, settings, computed, monkeypatch):
    step, data = head_step(nn.BatchNorm2d(4).eval(), target=target), labelled(COUNT)
    trainer, judge = pg.Trainer(step, **settings), pg.Trainer(step, **settings)
    losses = trainer.fit(data, 2, 4) + trainer.fit(data, 1, 4)
    assert losses == pytest.approx(plain_fit(monkeypatch, judge, data, 3, 4), rel=1e-6)
    assert sum(computed) == COUNT
    assert trainer.step(data) == pytest.approx(judge.step(data), rel=1e-6)
    assert_close(trainer, judge)


def test_a_resumed_run_has_the_same_bits(computed):
    step, data = head_step(), labelled(COUNT)
    straight, stopped = pg.Trainer(step), pg.Trainer(step)
    straight.fit(data, 3, 4)
    stopped.fit(data, 3, 4, on_step=lambda progress: (progress.epoch, progress.batch) == (2, 2))
    resumed = pg.Trainer(stopped.step_graph())
    resumed.fit(data, 2, 4)
    assert resumed.step_graph() == straight.step_graph()
    assert sum(computed) == 3 * COUNT


def test_samples_that_change_are_computed_again(computed, monkeypatch):
    step = head_step()

    def fit(run):
        trainer, data = pg.Trainer(step), labelled(COUNT)
        run(trainer, data, 3, 4, on_step=lambda progress: data["input"][progress.batch].fill(progress.epoch))
        return trainer

    assert_close(fit(pg.Trainer.fit), fit(lambda *given, **more: plain_fit(monkeypatch, *given, **more)))
    assert sum(computed) > COUNT


def test_what_follows_dropout_is_not_kept(computed, monkeypatch):
    step, data = head_step(nn.Dropout()), labelled(COUNT)
    trainer, judge = pg.Trainer(step), pg.Trainer(step)
    assert trainer.fit(data, 3, 4) == pytest.approx(plain_fit(monkeypatch, judge, data, 3, 4), rel=1e-6)
    assert sum(computed) == COUNT


def test_fit_goes_back_through_the_features(computed):
    trainer, seen = pg.Trainer(head_step(optimizer="sgd", loss="mse"), learning_rate=1e3), []
    data = {"input": labelled(COUNT)["input"], "target": np.ones((COUNT, 4))}
    with pytest.raises(pg.PoolGradError, match="the loss is inf"):
        trainer.fit(data, 100, 4, on_step=lambda _: seen.append(trainer.step_graph()))
    assert trainer.step_graph() == seen[-2]
    assert computed
