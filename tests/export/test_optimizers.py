import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.format import recipe
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import classifier, forward_of, labelled, stored, torch_loss

SETTINGS = [
    ("sgd", {}),
    ("sgd", {"learning_rate": 0.1, "momentum": 0.9}),
    ("sgd", {"learning_rate": 0.1, "momentum": 0.5, "weight_decay": 0.1}),
    ("adamw", {}),
    ("adamw", {"learning_rate": 0.03, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.5}),
]


def torch_steps(net, optimizer, settings, batches, rates=None):
    settings = {"lr" if name == "learning_rate" else name: value for name, value in settings.items()}
    stepper = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer](net.parameters(), **settings)
    losses = []
    for index, batch in enumerate(batches):
        if rates:
            stepper.param_groups[0]["lr"] = rates[index]
        stepper.zero_grad()
        loss = torch_loss(net, batch)
        loss.backward()
        stepper.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("is_attached", [False, True], ids=["exported", "attached"])
@pytest.mark.parametrize(("optimizer", "settings"), SETTINGS)
def test_twenty_steps_follow_pytorch(optimizer, settings, is_attached):
    net, batches = classifier(nn.BatchNorm2d(4)), [labelled(6, seed) for seed in range(20)]
    if is_attached:
        trainer = pg.Trainer(pg.export_training_graph(forward_of(net)), optimizer, **settings)
    else:
        trainer = pg.Trainer(pg.export_training_graph(forward_of(net), optimizer=optimizer, **settings))

    losses = [trainer.step(batch) for batch in batches]
    np.testing.assert_allclose(losses, torch_steps(net, optimizer, settings, batches), atol=1e-5)
    state = trainer.state()
    for name, value in [*net.named_parameters(), ("1.running_mean", net[1].running_mean)]:
        np.testing.assert_allclose(state[name], value.detach(), atol=1e-5)
    onnx.checker.check_model(trainer.step_graph(), full_check=True)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_schedule_needs_no_new_graph(optimizer):
    net, batches, rates = classifier(), [labelled(6, seed) for seed in range(4)], [0.1, 0.0, 0.02, 0.001]
    trainer = pg.Trainer(pg.export_training_graph(forward_of(net), optimizer=optimizer))
    losses = [
        trainer.step(batches[0], learning_rate=rates[0]),
        trainer.step(batches[1], learning_rate=rates[1]),
        trainer.step(batches[2] | {"learning_rate": np.float32(rates[2])}),
        trainer.step(batches[3]),
    ]
    np.testing.assert_allclose(losses, torch_steps(net, optimizer, {}, batches, rates), atol=1e-5)


def test_a_plain_session_trains_by_feeding_each_next_back():
    net, batches = classifier(nn.BatchNorm2d(4)), [labelled(6, seed) for seed in range(5)]
    step = pg.export_training_graph(forward_of(net), optimizer="adamw", target="standard")
    state, losses = {"learning_rate": np.array(0.05, np.float32)}, []
    for batch in batches:
        outputs = run_model(step, batch | state, library=False)
        state |= {name.removesuffix("_next"): v for name, v in outputs.items() if name.endswith("_next")}
        losses.append(outputs["loss"])
    assert state.keys() == stored(step).keys() - set(recipe.SETTINGS) | {"learning_rate"}
    np.testing.assert_allclose(losses, torch_steps(net, "adamw", {"lr": 0.05}, batches), atol=1e-5)


def test_float16_weights_keep_steps_too_small_for_their_type():
    forward = parse("g (float16[n, 1] x) => (float16[n, 1] y) { y = Mul(x, w) }", domains=())
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float16), "w"))
    trainer = pg.Trainer(pg.export_training_graph(forward, "l1", "sgd", learning_rate=1e-4))
    for _ in range(100):
        trainer.step({"x": np.ones((2, 1)), "target": np.zeros((2, 1))})
    assert trainer.state()["w"].dtype == np.float16
    assert trainer.state()["w"] == np.float16(0.99)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_float64_stays_float64(optimizer):
    torch.manual_seed(0)
    net = nn.Sequential(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(8, 4)).double()
    trainer = pg.Trainer(pg.export_training_graph(forward_of(net, dtype=torch.float64), optimizer=optimizer))
    batch = labelled(6)
    batch["input"] = batch["input"].astype(np.float64)
    losses = [trainer.step(batch, 0.125) for _ in range(3)]
    # The factors that all weights share are float32.
    np.testing.assert_allclose(losses, torch_steps(net, optimizer, {"lr": 0.125}, [batch] * 3), rtol=1e-6)
    assert trainer.state()["2.weight"].dtype == np.float64


def test_a_graphs_own_optimizer_may_be_named_again_but_not_changed():
    step = pg.export_training_graph(forward_of(classifier()), optimizer="sgd", momentum=0.9)
    assert "optimizer/0.weight/momentum" in pg.Trainer(step, "sgd", momentum=0.9).state()
    for arguments in ({"optimizer": "adamw"}, {"momentum": 0.5}, {"eps": 0.1}):
        with pytest.raises(pg.PoolGradError, match="already has an optimizer"):
            pg.Trainer(step, **arguments)
