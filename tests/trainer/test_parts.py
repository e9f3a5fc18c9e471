"""A batch that runs in parts, against PyTorch and against a graph that takes it whole."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.export import pipeline as export
from tests.support.mpi import run_on_two_ranks
from tests.support.small_nets import assert_same_state, dense, net, normal, step_of
from tests.support.training import rows

WEIGHTS = [1.0, 2.0, 40.0]
DATA = {"x": normal(40, 4), "labels": np.where(np.arange(40) % 7 == 1, -100, np.arange(40) % 3)}
HEADS = {
    "x": DATA["x"],
    "a_labels": DATA["labels"],
    "b_labels": np.roll(DATA["labels"], 3),
    "c_target": normal(40, 3),
}


@pytest.fixture(autouse=True)
def _batch_stays_fixed(monkeypatch):
    monkeypatch.setattr(export, "_open_batch", lambda *_: {})


def three_heads(size):
    results = ", ".join(f"float[{size}, 3] {name}" for name in "abc")
    body = "a = MatMul(x, w) b = Mul(a, v) c = Tanh(a)"
    forward = net(f"(float[{size}, 4] x) => ({results})", body, w=(4, 3), v=(3,))
    return step_of(forward, ["cross-entropy", "cross-entropy", "mse"], class_weights=WEIGHTS)


@pytest.mark.parametrize("size", [1, 4, 12])
def test_a_batch_of_any_size_gives_pytorchs_step(size):
    trainer = pg.Trainer(step_of(dense(size), class_weights=WEIGHTS), threads=1, max_grad_norm=0.3)
    w = torch.tensor(trainer.state()["w"], requires_grad=True)
    for count in (1, 3, 4, 7, 11, 12, 23):
        batch = rows(DATA, slice(count))
        scores = torch.tensor(batch["x"]) @ w
        loss = functional.cross_entropy(scores, torch.tensor(batch["labels"]), torch.tensor(WEIGHTS))
        np.testing.assert_allclose(trainer.predict(batch)["y"], scores.detach(), atol=1e-5)
        assert trainer.evaluate([batch]).loss == pytest.approx(loss.item(), abs=1e-5)
        assert trainer.step(batch) == pytest.approx(loss.item(), abs=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_([w], 0.3)
        w = (w - 0.5 * w.grad).detach().requires_grad_()
        np.testing.assert_allclose(trainer.state()["w"], w.detach(), atol=1e-5)


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize(
    ("data", "batch_size"), [(DATA, None), (DATA, 7), ([rows(DATA, slice(13)), DATA], None)]
)
def test_fit_goes_as_with_an_open_batch(size, data, batch_size):
    steps = (step_of(dense(each), class_weights=WEIGHTS) for each in (size, "n"))
    fixed, free = (pg.Trainer(step, threads=1, accumulate=2) for step in steps)
    assert fixed.fit(data, 2, batch_size) == pytest.approx(free.fit(data, 2, batch_size), rel=1e-5)
    assert_same_state(fixed, free)


def test_a_resumed_run_keeps_its_batch_size():
    first, seen = pg.Trainer(step_of(dense(1)), threads=1), []
    first.fit(DATA, batch_size=1, on_step=lambda at: at.batch == 37)
    pg.Trainer(first.step_graph(), threads=1).fit(DATA, on_step=seen.append)
    assert [at.samples for at in seen] == [1, 1, 1]


@pytest.mark.parametrize("size", [1, 4])
def test_each_of_several_means_gets_its_own_weight(size):
    fixed, free = (pg.Trainer(three_heads(each), threads=1) for each in (size, "n"))
    batch = rows(HEADS, slice(11))
    assert fixed.step(batch) == pytest.approx(free.step(batch), rel=1e-5)
    assert_same_state(fixed, free)


def test_unlike_means_that_cannot_be_weighed_are_refused():
    trainer = pg.Trainer(three_heads("n"), threads=1, accumulate=2)
    trainer.step(rows(HEADS, slice(2)))
    with pytest.raises(pg.PoolGradError, match=r"several means.*--accumulate 1"):
        trainer.step(rows(HEADS, slice(2, 5)))
    body = """y = MatMul(x, w) entropy = SoftmaxCrossEntropyLoss<ignore_index = -100>(y, labels)
        mean = ReduceMean<keepdims = 0>(y) loss = Add(entropy, mean)"""
    forward = net("(float[2, 4] x, int64[2] labels) => (float loss)", body, w=(4, 3))
    with pytest.raises(pg.PoolGradError, match=r"several means.*--batch-size 2"):
        pg.Trainer(step_of(forward, "none"), threads=1).step(rows(DATA, slice(4)))


def test_a_loss_that_compares_samples_keeps_its_batch_size():
    def shares(b, prediction, target):
        return b.ReduceMean(b.Mul(b.Softmax(prediction, axis=0), target))

    trainer, seen = pg.Trainer(step_of(dense(4), shares), threads=1), []
    data = {"x": normal(10, 4), "target": normal(10, 3)}
    trainer.fit(data, on_step=seen.append)
    assert [at.samples for at in seen] == [4, 4, 4]
    for call in (lambda: trainer.step(data), lambda: trainer.fit(data, batch_size=10)):
        with pytest.raises(pg.PoolGradError, match=r"fixed at 4.*takes 4, not 10"):
            call()


def test_a_net_that_drops_its_batch_axis_takes_stacked_targets():
    forward = net("(float[1, 4] x) => (float[3] y)", "h = MatMul(x, w) y = Squeeze(h)", w=(4, 3))
    fixed, free = (pg.Trainer(step_of(each, "mse"), threads=1) for each in (forward, dense()))
    data = {"x": normal(5, 4), "target": normal(5, 3)}
    np.testing.assert_allclose(fixed.predict(data)["y"], free.predict(data)["y"], atol=1e-6)
    assert fixed.evaluate(data).loss == pytest.approx(free.evaluate(data).loss, rel=1e-5)
    assert fixed.fit(data, batch_size=2) == pytest.approx(free.fit(data, batch_size=2), rel=1e-5)
    assert_same_state(fixed, free)


def test_each_part_draws_masks_of_its_own():
    body = "h = Mul(x, w) y = Dropout(h, ratio, on)"
    stored = {"w": np.ones(64, np.float32), "ratio": np.float32(0.5), "on": True}
    forward = net("(float[1, 64] x) => (float[1, 64] y)", body, **stored)
    trainer = pg.Trainer(step_of(forward, "mse", train="w"), threads=1)
    trainer.step({"x": np.ones((24, 64)), "target": np.zeros((24, 64))})
    assert (trainer.state()["w"] != 1).all()


@pytest.mark.parametrize("ignored", [[0], [1], [2], [0, 1], [0, 1, 2]])
def test_a_step_with_only_ignored_labels_keeps_its_place_in_the_update(ignored):
    step, batch = step_of(dense(), momentum=0.9), {"x": normal(3, 4), "labels": np.arange(3)}
    sparse = batch | {"labels": np.where(np.isin(np.arange(3), ignored), -100, np.arange(3))}
    parted, whole = pg.Trainer(step, threads=1, accumulate=3), pg.Trainer(step, threads=1)
    for each in (batch, sparse, batch):
        for index in range(3):
            assert math.isnan(parted.step(rows(each, [index]))) == (each is sparse and index in ignored)
            parted = pg.Trainer(parted.step_graph(), threads=1) if each is sparse and not index else parted
        if (each["labels"] >= 0).any():
            whole.step(each)
        assert_same_state(parted, whole)


def test_ranks_share_a_batch_of_a_fixed_graph(tmp_path):
    onnx.save(three_heads(3), tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **HEADS)
    script = """
        trainer = pg.Trainer("step.onnx", communicator=world, threads=1)
        losses = trainer.fit("data.npz", batch_size=13)
        np.savez(f"{world.rank}.npz", losses=[*losses, trainer.evaluate("data.npz").loss], **trainer.state())
        """
    run_on_two_ranks(tmp_path, script)
    alone, got = pg.Trainer(three_heads("n"), threads=1), np.load(tmp_path / "1.npz")
    assert got["losses"] == pytest.approx(
        [*alone.fit(HEADS, batch_size=13), alone.evaluate(HEADS).loss], rel=1e-5
    )
    np.testing.assert_allclose(got["w"], alone.state()["w"], atol=1e-5)
