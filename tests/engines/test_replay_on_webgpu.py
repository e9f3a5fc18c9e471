"""A step that WebGPU captures and replays, against the CPU's, on batches that keep changing."""

import numpy as np
import pytest
import torch

import onnx_poolgrad as pg
from onnx_poolgrad.runtime import replaying
from tests.autodiff.nets import NETS, build
from tests.support.device_graphs import SEQUENCE_NETS, sequence_step
from tests.support.gradients import export_from_torch

pytestmark = pytest.mark.slow

SETTINGS = {"optimizer": "sgd", "momentum": 0.9, "learning_rate": 0.01, "seed": 1}


@pytest.fixture
def replays(monkeypatch):
    """For each run that is replayed, its graph's capture."""
    found, run = [], replaying.Replay.run
    monkeypatch.setattr(replaying.Replay, "run", lambda self, inputs: found.append(self) or run(self, inputs))
    return found


def tokens(name, count):
    rng = np.random.default_rng(0)
    batches = [
        {"input": rng.integers(1, 20, (2, 5)), "labels": rng.integers(3, size=2)} for _ in range(count)
    ]
    return sequence_step(name)[0], batches


def images(name, count):
    net, shape = build(name, training=True), NETS[name][1]
    step = pg.export_training_graph(export_from_torch(net, torch.randn(shape), False, (0,)), "mse")
    wanted = net(torch.randn(shape)).shape
    return step, [
        {"input": torch.randn(shape).numpy(), "target": torch.randn(wanted).numpy()} for _ in range(count)
    ]


def trainers(step, options=None, **settings):
    return [
        pg.Trainer(step, providers=[x], **SETTINGS | settings) for x in ("cpu", ("webgpu", options or {}))
    ]


def assert_alike(cpu, gpu, batches):
    np.testing.assert_allclose(list(map(gpu.step, batches)), list(map(cpu.step, batches)), rtol=1e-3)
    state = gpu.state()
    for name, value in cpu.state().items():
        np.testing.assert_allclose(state[name], value, rtol=1e-3, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("name", [*SEQUENCE_NETS, "resnet", "vgg", "mobilenet", "unet", "attention"])
def test_both_stages_are_replayed(name, replays):
    step, batches = (tokens if name in SEQUENCE_NETS else images)(name, 6)
    cpu, gpu = trainers(step)
    assert_alike(cpu, gpu, batches[:3])
    replays.clear()
    assert_alike(cpu, gpu, batches[3:])
    assert len(replays) == 6 and len(set(replays)) == 2


def test_a_replay_sees_whatever_changes_after_the_capture(replays):
    step, batches = images("resnet", 12)
    cpu, gpu = trainers(step, accumulate=2, max_grad_norm=0.5, ema=0.5, schedule="cosine", total_updates=20)
    assert_alike(cpu, gpu, batches[:8])
    assert replays
    with pytest.raises(pg.PoolGradError, match="holds NaN"):
        gpu.step(batches[0] | {"input": batches[0]["input"] * np.nan})
    assert_alike(cpu, gpu, [])
    name, value = next(iter(cpu.state().items()))
    for trainer in (cpu, gpu):
        trainer.load_state({name: value / 2})
    larger = {name: np.concatenate([batches[0][name], batches[1][name]]) for name in batches[0]}
    assert_alike(cpu, gpu, [larger, *batches[8:]])
    assert gpu.evaluate(larger).loss == pytest.approx(cpu.evaluate(larger).loss, rel=1e-3)


def test_a_replay_that_would_go_stale_is_not_used(monkeypatch):
    monkeypatch.setattr(replaying, "avoid_copies", lambda part: [])
    step, batches = tokens("gru", 3)
    with pytest.warns(pg.PoolGradWarning, match="cannot replay it: the replay gives another"):
        assert_alike(*trainers(step, {"enableGraphCapture": "1"}), [batches[0]] * 3 + batches)


def test_it_can_be_turned_off(replays):
    step, batches = tokens("gru", 4)
    assert_alike(*trainers(step, {"enableGraphCapture": "0"}), batches)
    assert not replays
