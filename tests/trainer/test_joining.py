"""The usual step is one run, which gives what the stages give."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.trainer import joining, stepping
from tests.support.graphs import parse
from tests.support.training import classifier, forward_of, labelled


@pytest.fixture
def runs(monkeypatch):
    """Each run's session."""
    seen, run = [], onnxruntime.InferenceSession.run_with_iobinding
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run_with_iobinding",
        lambda *given: (seen.append(given[0]), run(*given)),
    )
    return seen


@pytest.mark.parametrize(
    ("exported", "settings"),
    [
        ({"optimizer": "adamw", "no_decay": "*bias"}, {}),
        (
            {"optimizer": "adamw"},
            {"max_grad_norm": 0.1, "schedule": "cosine", "total_updates": 9, "warmup": 2},
        ),
        ({"optimizer": "sgd", "seed_input": True}, {"schedule": lambda count: 0.1 / (1 + count)}),
        ({"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1}, {"max_grad_norm": 0.1}),
    ],
)
def test_one_run_gives_the_bits_of_the_stages(exported, settings, runs, monkeypatch):
    step = pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout())), **exported)
    batches = [labelled(size, seed) for seed, size in enumerate([6, 6, 3, 900, 6])]
    monkeypatch.setattr(joining, "_LARGE", 10)
    joined, staged = pg.Trainer(step, **settings), pg.Trainer(step, **settings)
    losses = [joined.step(batch) for batch in batches]
    assert len(runs) == len(batches)
    monkeypatch.setattr(stepping, "joined_step", lambda *_: None)
    assert [staged.step(batch) for batch in batches] == losses
    assert len(runs) >= 3 * len(batches)
    assert joined.step_graph() == staged.step_graph()


class Towers(nn.Module):
    """One table is read once, one three times, and one by a product too."""

    def __init__(self):
        super().__init__()
        self.once, self.thrice, self.tied = (nn.Embedding(50, 6) for _ in range(3))

    def forward(self, ids):
        pooled = self.once(ids).sum(1) + self.tied(ids[:, 0])
        crossed = self.thrice(ids[:, 1]) * self.thrice(ids[:, 2]) + self.thrice(ids[:, :2]).mean(1)
        return (pooled + crossed) @ self.tied.weight.T


@pytest.mark.parametrize(
    ("name", "judge", "settings"),
    [
        ("adamw", torch.optim.AdamW, {}),
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_table_trains_as_by_its_dense_gradient(name, judge, settings, monkeypatch):
    torch.manual_seed(0)
    net, random, parts = Towers(), np.random.default_rng(0), []
    example, file = torch.zeros(2, 4, dtype=torch.int64), io.BytesIO()
    naming = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "n"}}}
    torch.onnx.export(net, (example,), file, dynamo=False, do_constant_folding=False, **naming)
    step = pg.export_training_graph(onnx.load_from_string(file.getvalue()), optimizer=name, **settings)
    monkeypatch.setattr(joining, "_LARGE", 1)
    monkeypatch.setattr(stepping, "joined_step", lambda *x: parts.append(joining.joined_step(*x)) or parts[0])
    trainer, optimizer = (
        pg.Trainer(step, learning_rate=0.05, max_grad_norm=1),
        judge(net.parameters(), 0.05, **settings),
    )
    for size in (5, 1, 40, 5):
        ids, labels = random.integers(0, 50 if size > 5 else 8, (size, 4)), random.integers(0, 50, size)
        trainer.step({"ids": ids, "labels": labels})
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(torch.tensor(ids)), torch.tensor(labels)).backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 1) > 1
        optimizer.step()
    kinds = [node.op_type for node in parts[0].graph]
    assert (kinds.count("EmbeddingGrad"), sum("TableUpdate" in kind for kind in kinds)) == (1, 2)
    for key, weight in net.named_parameters():
        np.testing.assert_allclose(trainer.state()[key], weight.detach(), atol=2e-5)


def test_a_batch_that_is_not_finite_changes_nothing():
    step = pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4))), optimizer="adamw")
    straight, troubled, batch = pg.Trainer(step), pg.Trainer(step), labelled(4)
    assert straight.step(batch) == troubled.step(batch)
    with pytest.raises(pg.PoolGradError, match="holds NaN"):
        troubled.step(batch | {"input": batch["input"] * np.nan})
    assert straight.step_graph() == troubled.step_graph()
    assert straight.step(batch) == troubled.step(batch)
    assert straight.step_graph() == troubled.step_graph()


def test_a_gradient_too_large_for_one_run_is_still_applied():
    forward = parse("g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Mul(x, w) }", domains=())
    trainer = pg.Trainer(pg.export_training_graph(forward, "l1", "sgd", learning_rate=0.5))
    for x in (1, 4 * joining.LARGEST_NORM):
        trainer.step({"x": [x], "target": [-1]})
    assert trainer.state()["w"] == pytest.approx(0.5 - 2 * joining.LARGEST_NORM)


def test_settings_that_a_state_file_brings_hold(tmp_path):
    step, batch = pg.export_training_graph(forward_of(classifier()), optimizer="sgd"), labelled(4)
    first, second = pg.Trainer(step, max_grad_norm=0.01, warmup=5), pg.Trainer(step)
    second.step(batch)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert first.step(batch) == second.step(batch)
    assert first.step_graph() == second.step_graph()
