"""Batch axes, fixed batches and loaded states, against Python. Run by `.ci/slow javascript-package`."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.export import pipeline as export
from tests.export.test_batch_axes import CASES, data_of, forward_of
from tests.javascript.hosts import JavaScriptError
from tests.javascript.support import OPEN, assert_close
from tests.support.small_nets import dense, net, normal

pytestmark = pytest.mark.slow

DATA = {"x": normal(6, 4), "labels": np.arange(6) % 3}


@pytest.mark.parametrize("name", [name for name in CASES if name != "attention"])
def test_each_input_is_cut_along_its_own_axis(node, exported, name):
    path = exported(forward_of(*CASES[name], "s1"), loss="mse", learning_rate=0)
    code = "return [...await trainer.fit(data, { batchSize: 4 }), (await trainer.evaluate(data)).loss]"
    assert node.run(OPEN + code, path=path, data=data_of(*CASES[name])) == pytest.approx([0, 0], abs=1e-10)


@pytest.mark.parametrize(("name", "batch"), [("state", "?"), ("attention", "s1")])
def test_data_is_refused_where_another_axis_may_be_the_batchs(node, exported, name, batch):
    path = exported(forward_of(*CASES[name], batch), loss="mse")
    with pytest.raises(JavaScriptError, match="whether axis 1 of"):
        node.run(OPEN + "await trainer.fit(data)", path=path, data=data_of(*CASES[name]))


@pytest.mark.parametrize(
    ("options", "message"), [({}, "pass batchSize: 1"), ({"class_weights": [1, 2, 3]}, "cancel out")]
)
def test_a_batch_that_is_fixed_at_one_is_not_trained_in_silence(
    node, exported, monkeypatch, options, message
):
    monkeypatch.setattr(export, "_open_batch", lambda *_: {})
    with pytest.raises(JavaScriptError, match=message):
        node.run(OPEN + "await trainer.fit(data)", path=exported(dense(1), **options), data=DATA)


def test_an_epoch_that_began_on_an_iterable_starts_again(node, exported):
    python = pg.Trainer(path := exported(dense()))
    python.fit([{name: x[:2] for name, x in DATA.items()}] * 3, on_step=lambda _: True)
    python.save(path)
    state = node.run(OPEN + "await trainer.fit(data); return trainer.state()", path=path, data=DATA)
    python.fit(DATA)
    assert_close(state, python.state())


def test_a_models_own_loss_draws_pythons_masks(node, exported):
    body = "a = Mul(x, w) d = Dropout(a, ratio, on) loss = ReduceMean<keepdims = 0>(d)"
    forward = net("(float[n, 4] x) => (float loss)", body, w=(4,), ratio=np.float32(0.5), on=True)
    python, batch = pg.Trainer(path := exported(forward, loss="none", train="w")), {"x": DATA["x"]}
    losses = node.run(
        OPEN + "return [await trainer.step(batch), await trainer.step(batch)]", path=path, batch=batch
    )
    assert losses == pytest.approx([python.step(batch), python.step(batch)], 1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("{ 'optimizer/w/exp_avg': new Int8Array(12) }", "quantised or rounded"),
        (
            "{ 'optimizer/w/exp_avg': { type: 'float16', dims: [4, 3], data: new Float32Array(12) } }",
            "rounded",
        ),
        ("{ 'optimizer/w/exp_avg_sq': new Array(12).fill(-1) }", "no negative number"),
        ("{ spread: [1, -1, 1] }", "no negative number"),
        ("{ 'optimizer/bias_correction1': 7 }", "expected 0 to 1"),
    ],
)
def test_values_that_training_cannot_give_are_refused(node, exported, values, message):
    tail = "y, next_mean, next_spread = BatchNormalization<training_mode = 1>(h, scale, shift, mean, spread)"
    path = exported(dense(tail=tail, scale=(3,), shift=(3,), mean=(3,), spread=np.ones(3, np.float32)))
    with pytest.raises(JavaScriptError, match=message):
        node.run(f"{OPEN} await trainer.loadState({values})", path=path)


def test_the_inference_model_has_the_users_signature(node, exported, tmp_path):
    forward = net("(float[1, 4] x, float[4, 3] w) => (float[1, 3] y)", "y = MatMul(x, w)", w=(4, 3))
    code = "await trainer.fit(data); await trainer.save(shipped, { inference: true })"
    node.run(OPEN + code, path=exported(forward), data=DATA, shipped=tmp_path / "model.onnx")
    onnx.checker.check_model(shipped := onnx.load(tmp_path / "model.onnx"), full_check=True)
    assert (shipped.graph.input, shipped.graph.output) == (forward.graph.input, forward.graph.output)
