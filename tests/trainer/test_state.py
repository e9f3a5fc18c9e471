import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.training import assert_same_bits, classifier, forward_of, labelled


def noisy_net():
    return classifier(nn.BatchNorm2d(4), nn.Dropout(0.3))


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(forward_of(noisy_net()), optimizer="adamw", freeze="0.*")


def test_a_state_file_holds_what_changes_and_resumes_exactly(step, tmp_path):
    data, path = labelled(22), tmp_path / "state.safetensors"
    straight, first, second = (pg.Trainer(step) for _ in range(3))
    straight.fit(data, 2, 6)
    first.fit(data, 1, 6, on_step=lambda progress: progress.batch == 2)
    first.save_state(path)
    assert_same_bits(safetensors.numpy.load_file(path), first.state())
    assert "0.weight" not in first.state()
    assert list(tmp_path.iterdir()) == [path]

    second.load_state(path)
    second.fit(data, 2)
    assert_same_bits(second.state(), straight.state())


def test_predictions_are_pytorchs_with_the_loaded_weights(step):
    net, batch, trainer = noisy_net().eval(), labelled(5), pg.Trainer(step)
    trainer.predict(batch)
    nn.init.normal_(net[-1].weight)
    net[1].running_var.fill_(2)
    trainer.load_state({"7.weight": net[-1].weight.detach(), "1.running_var": [2] * 4})
    expected = net(torch.tensor(batch["input"])).detach()
    for given in (batch, {"input": batch["input"].tolist()}):
        np.testing.assert_allclose(trainer.predict(given)["output"], expected, atol=1e-5)
    with pytest.raises(pg.PoolGradError, match="lacks 'input'"):
        trainer.predict({"x": batch["input"]})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"0.weight": 0}, "no tensor called '0.weight'"),
        ({"7.bias": np.zeros(5)}, r"shape \[5\], expected \[4\]"),
        ({"7.bias": [np.nan] * 4}, "holds NaN"),
        ({"7.bias": [1e40] * 4}, "too large for float32"),
        ({"7.bias": ["a"] * 4}, "no array of numbers"),
    ],
)
def test_values_that_do_not_fit_change_nothing(step, values, message):
    trainer = pg.Trainer(step)
    before = trainer.state()
    with pytest.raises(pg.PoolGradError, match=message):
        trainer.load_state({"1.bias": np.ones(4)} | values)
    assert_same_bits(trainer.state(), before)


def test_a_damaged_or_missing_state_file_is_named(step, tmp_path):
    trainer, path = pg.Trainer(step), tmp_path / "state.safetensors"
    with pytest.raises(pg.PoolGradError, match="cannot read"):
        trainer.load_state(path)
    trainer.save_state(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(pg.PoolGradError, match="not a whole state file"):
        trainer.load_state(path)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_a_loaded_half_weight_is_the_one_that_trains(kind, tmp_path):
    forward = parse(
        f"g (float[n] x) => (float[n] y) <{kind}[1] w = {{0}}> {{ v = Cast<to = 1>(w) y = Mul(x, v) }}",
        domains=(),
    )
    step = pg.export_training_graph(forward, "l1", "sgd", learning_rate=0.5)
    first, second = pg.Trainer(step), pg.Trainer(step)
    first.load_state({"w": [3]})
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    second.step({"x": [1], "target": [0]})
    assert second.state()["w"] == 2.5
