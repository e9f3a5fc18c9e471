"""Accumulation, clipping, schedules, weights without decay and loss scaling, against PyTorch."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import onnx_poolgrad as pg
from onnx_poolgrad.export.recipe import decisions
from tests.support.graphs import parse
from tests.support.recipe import ROUNDED
from tests.support.training import (
    assert_same_bits,
    classifier,
    forward_of,
    labelled,
    rows,
    stored,
    torch_loss,
)

SGD = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.9}
BATCHES = [labelled(size, seed) for seed, size in enumerate([5, 2, 7] * 4)]


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(forward_of(classifier()), **SGD)


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)


def joined(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def train_in_pytorch(net, optimizer, batches, max_norm=None, scheduler=None, **loss_settings):
    norms = []
    for batch in batches:
        optimizer.zero_grad()
        torch_loss(net, batch, **loss_settings).backward()
        norms.append(nn.utils.clip_grad_norm_(net.parameters(), max_norm or np.inf).item())
        optimizer.step()
        if scheduler:
            scheduler.step()
    return norms


def assert_same_weights(trainer, net):
    state = trainer.state()
    for name, weight in net.named_parameters():
        np.testing.assert_allclose(state[name], weight.detach(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_accumulated_steps_are_one_clipped_step_on_all_their_samples(accumulate, target):
    net, batches, weights = classifier(), copy.deepcopy(BATCHES), [0.2, 1, 3, 1]
    batches[0]["labels"][:3] = -100
    step = pg.export_training_graph(forward_of(net), class_weights=weights, target=target, **SGD)
    trainer = pg.Trainer(step, accumulate=accumulate, max_grad_norm=1.2)
    for batch in batches:
        trainer.step(batch)
    whole = [joined(batches[start : start + accumulate]) for start in range(0, 12, accumulate)]
    norms = train_in_pytorch(net, sgd(net), whole, 1.2, weight=torch.tensor(weights))
    assert min(norms) < 1.2 < max(norms)
    assert_same_weights(trainer, net)


def test_the_gradients_of_a_summed_loss_add_up():
    step = parse(
        """g (float[n] x, float[1] w) => (float total, float[1] w_grad) <float[1] w = {1}> {
            y = Mul(x, w) total = ReduceSum<keepdims = 0>(y) w_grad = ReduceSum(x)
        }""",
        domains=(),
    )
    trainer, seen = pg.Trainer(step, "sgd", learning_rate=1, accumulate=2), []
    for x in ([1, 2], [4], [8], [16, 32]):
        trainer.step({"x": x})
        seen.append(trainer.state()["w"].item())
    assert seen == [1, -6, -6, -62]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", lambda updates: 0.1 * 0.8**updates])
def test_schedules_follow_pytorchs(step, schedule):
    net, trainer = classifier(), pg.Trainer(step, schedule=schedule, warmup=3, accumulate=2)
    trainer.fit(BATCHES[:6], epochs=3)

    optimizer = sgd(net)
    warming = lr_scheduler.LinearLR(optimizer, 1 / 3, total_iters=2)
    if callable(schedule):
        scheduler = lr_scheduler.ChainedScheduler([warming, lr_scheduler.ExponentialLR(optimizer, 0.8)])
    elif schedule == "cosine":
        scheduler = lr_scheduler.SequentialLR(
            optimizer, [warming, lr_scheduler.CosineAnnealingLR(optimizer, 6)], [3]
        )
    else:
        falling = lr_scheduler.LinearLR(optimizer, 1, int(schedule == "constant"), 6)
        scheduler = lr_scheduler.SequentialLR(optimizer, [warming, falling], [3])
    train_in_pytorch(net, optimizer, [joined(BATCHES[i : i + 2]) for i in (0, 2, 4)] * 3, None, scheduler)
    assert_same_weights(trainer, net)


def test_a_schedule_needs_its_end(step):
    with pytest.raises(pg.PoolGradError, match="give total_updates"):
        pg.Trainer(step, schedule="cosine").step(BATCHES[0])
    told, fitted = pg.Trainer(step, schedule="linear", total_updates=3), pg.Trainer(step, schedule="linear")
    fitted.fit(BATCHES[:3])
    for batch in BATCHES[:3]:
        told.step(batch)
    assert_same_bits(told.state(), fitted.state())
    with pytest.warns(pg.PoolGradWarning, match="ended after 3 updates"):
        told.step(BATCHES[0])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_weights_without_decay(optimizer):
    net, settings = classifier(), {"learning_rate": 0.02, "weight_decay": 0.7}
    if optimizer == "sgd":
        trainer = pg.Trainer(pg.export_training_graph(forward_of(net), no_decay="*.bias"), "sgd", **settings)
    else:
        step = pg.export_training_graph(forward_of(net), optimizer="adamw", no_decay=["*.bias"], **settings)
        trainer = pg.Trainer(step)
    trainer.fit(BATCHES)
    groups = [
        {"params": [p for name, p in net.named_parameters() if name.endswith(kind)], "weight_decay": decay}
        for kind, decay in (("bias", 0), ("weight", 0.7))
    ]
    train_in_pytorch(
        net, {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](groups, 0.02), BATCHES
    )
    assert_same_weights(trainer, net)
    with pytest.raises(pg.PoolGradError, match="'bais' matches no weight"):
        pg.export_training_graph(forward_of(net), no_decay="bais")


@pytest.mark.parametrize(("stop_after", "as_state"), [(3, False), (5, False), (7, True)])
def test_a_recipe_resumes_to_the_same_bits_from_any_step(stop_after, as_state, tmp_path):
    step = pg.export_training_graph(
        forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.3))), optimizer="adamw"
    )
    recipe = {"accumulate": 3, "max_grad_norm": 0.5, "schedule": "cosine", "warmup": 2, "learning_rate": 0.03}
    data, seen, path = labelled(22), [], tmp_path / "saved"
    straight, first = pg.Trainer(step, **recipe), pg.Trainer(step, **recipe)
    straight.fit(data, 4, 6)
    first.fit(data, 4, 6, on_step=lambda progress: seen.append(progress) or len(seen) == stop_after)
    first.save_state(path) if as_state else first.save(path)
    second = pg.Trainer(step if as_state else path)
    if as_state:
        second.load_state(path)
    else:
        onnx.checker.check_model(path)
    for _ in range(4 - stop_after // 4):
        second.fit(data)
    assert second.step_graph() == straight.step_graph()


def test_a_refused_step_leaves_what_has_been_accumulated(step):
    trainer, straight = pg.Trainer(step, accumulate=2), pg.Trainer(step, accumulate=2)
    for batch in BATCHES[:4]:
        with pytest.raises(pg.PoolGradError, match="holds NaN"):
            trainer.step(batch | {"input": batch["input"] * np.nan})
        with pytest.raises(pg.PoolGradError, match="no loss"):
            trainer.step(rows(batch, slice(0)))
        assert trainer.step(batch) == straight.step(batch)
    assert trainer.step_graph() == straight.step_graph()


def test_a_function_must_be_given_again(step):
    saved = pg.Trainer(step, schedule=lambda updates: 0.1).step_graph()
    with pytest.raises(pg.PoolGradError, match="pass it again"):
        pg.Trainer(saved).step(BATCHES[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate": 0},
        {"accumulate": 1.5},
        {"max_grad_norm": 0},
        {"max_grad_norm": -1},
        {"warmup": 0.1},
        {"schedule": "cos"},
    ],
)
def test_wrong_settings_are_named(step, settings):
    with pytest.raises(pg.PoolGradError, match=next(iter(settings))):
        pg.Trainer(step, **settings)


def half_step(factor, learning_rate):
    """The gradient passes through float16 as `factor`, and reaches w as `factor` times x."""
    forward = parse(
        f"""g (float16[n, 2] x) => (float[n, 2] y)
        <float factor = {{{factor:.10f}}}, int64[1] axes = {{0}}> {{
            h = Unsqueeze(w, axes) {ROUNDED}
            product = Mul(x, rounded) wide = Cast<to = 1>(product) y = Mul(wide, factor)
        }}""",
        domains=(),
    )
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, np.float16), "w"))
    return pg.export_training_graph(forward, "l1", "sgd", learning_rate=learning_rate)


def scale_of(trainer):
    return stored(trainer.step_graph())["recipe/loss_scale"]


HALF_BATCH = {"x": np.float16([[1, 3]]), "target": np.float32([[-1, -1]])}


@pytest.mark.parametrize(("factor", "rate", "accumulate"), [(1e-8, 1e6, 1), (1e-8, 1e6, 2), (100, 1e-4, 1)])
def test_float16_gradients_are_those_of_pytorchs_scaler(factor, rate, accumulate):
    trainer = pg.Trainer(half_step(factor, rate), accumulate=accumulate)
    for _ in range(3 * accumulate):
        trainer.step(HALF_BATCH)

    w, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer, moves = torch.optim.SGD([w], rate), 0
    while moves < 3:  # It skips a batch that overflows, where we try again.
        optimizer.zero_grad()
        y = (torch.tensor(HALF_BATCH["x"]) * w.half()).float() * factor
        scale = scaler.get_scale()
        scaler.scale(nn.functional.l1_loss(y, torch.tensor(HALF_BATCH["target"]))).backward()
        scaler.step(optimizer)
        scaler.update()
        moves += scaler.get_scale() == scale
    assert w.max() < 0.99
    np.testing.assert_allclose(1 - trainer.state()["optimizer/w/float32"], 1 - w.detach(), rtol=1e-3)
    assert scale_of(trainer) == scaler.get_scale()


def test_the_scale_grows_and_resumes(monkeypatch):
    monkeypatch.setattr(decisions, "_GROWTH_INTERVAL", 3)
    straight = resumed = pg.Trainer(half_step(1e-8, 1e6))
    for _ in range(7):
        resumed = pg.Trainer(resumed.step_graph())
        assert resumed.step(HALF_BATCH) == straight.step(HALF_BATCH)
    assert resumed.step_graph() == straight.step_graph()
    assert scale_of(resumed) == 2**18


def test_a_weight_may_not_outgrow_float16():
    trainer = pg.Trainer(half_step(1, 1))
    trainer.step(HALF_BATCH, learning_rate=43_000)
    before = trainer.state()
    assert before["w"][1] == np.float16(1 - 1.5 * 43_000)
    with pytest.raises(pg.PoolGradError, match="'w' would no longer be finite"):
        trainer.step(HALF_BATCH | {"x": np.float16([[1, 1]]), "target": [[-1e5, -1e5]]}, learning_rate=4000)
    assert_same_bits(trainer.state(), before)
