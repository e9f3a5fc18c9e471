"""A state is loaded only where it means what it meant."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import onnx_poolgrad as pg
from tests.support.quantized import PRODUCTS, stored_as_weights
from tests.support.small_nets import dense, net, normal, step_of

BATCH = {"x": normal(5, 4), "labels": np.arange(5) % 3}
SQUARES = "optimizer/w/exp_avg_sq"


def saved(step, folder, **settings):
    pg.Trainer(step, **settings).save_state(path := folder / "state.safetensors")
    return path


@pytest.mark.parametrize("name", ["float", "int8", "dynamic", "4 bits"])
def test_adapters_need_their_alpha(name, tmp_path):
    forward = dense() if name == "float" else stored_as_weights(PRODUCTS[name])
    steps = {alpha: step_of(forward, "mse", lora="w", lora_rank=2, lora_alpha=alpha) for alpha in (2, 6)}
    for alpha, other in ((2, 6), (6, 2)):
        pg.Trainer(steps[alpha]).load_state(path := saved(steps[alpha], tmp_path))
        with pytest.raises(pg.PoolGradError, match=f"--lora-alpha {alpha}"):
            pg.Trainer(steps[other]).load_state(path)


def test_adapters_need_their_base(tmp_path):
    other = net("(float[n, 4] x) => (float[n, 3] y)", "y = MatMul(x, w)", w=normal(4, 3, seed=9))
    path, trainer = saved(step_of(dense(), lora="w"), tmp_path), pg.Trainer(step_of(other, lora="w"))
    with pytest.raises(pg.PoolGradError, match="other values of the frozen 'w'"):
        trainer.load_state(path)
    trainer.load_state(safetensors.numpy.load_file(path))


def test_an_optimizers_settings_change_only_when_asked(tmp_path):
    step = pg.export_training_graph(dense())
    path = saved(step, tmp_path, betas=(0.5, 0.9))
    with pytest.raises(pg.PoolGradError, match=r"trained with betas=\[0.5, 0.9\]"):
        pg.Trainer(step).load_state(path)
    for betas in ((0.5, 0.9), (0.9, 0.999)):
        pg.Trainer(step, betas=betas).load_state(path)


def test_classes_and_preprocessing_go_with_the_state(tmp_path):
    first, second, third = (pg.Trainer(step_of(dense())) for _ in range(3))
    notes = {"class_names": json.dumps(["a", "b", "c"]), "image_preprocessing": json.dumps({"mean": [0.5]})}
    first.metadata.update(notes)
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert {entry.key: entry.value for entry in second.inference_model().metadata_props} == notes
    third.metadata["class_names"] = json.dumps(["c", "b", "a"])
    with pytest.raises(pg.PoolGradError, match="trained on the classes"):
        third.load_state(tmp_path / "state")


@pytest.fixture(scope="module")
def trained():
    tail = "y, next_mean, next_spread = BatchNormalization<training_mode = 1>(h, scale, shift, mean, spread)"
    ones = np.ones(3, np.float32)
    forward = dense(tail=tail, scale=ones, shift=(3,), mean=(3,), spread=ones * 2)
    trainer = pg.Trainer(step_of(forward, optimizer="adamw"), threads=1)
    trainer.step(BATCH)
    return trainer


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SQUARES, lambda x: x.astype(np.float16), "holds float16"),
        (SQUARES, lambda x: x.astype(ml_dtypes.bfloat16), "holds bfloat16"),
        ("optimizer/w/exp_avg", lambda x: (x * 1000).astype(np.int8), "holds int8"),
        ("optimizer/w/exp_avg", lambda x: (x * 1000).astype(np.int32), "holds int32"),
        ("w", lambda x: (x * 100).astype(np.int8), "holds int8"),
        (SQUARES, np.negative, "never negative"),
        ("spread", np.negative, "never negative"),
        ("optimizer/bias_correction1", lambda x: np.array(7, np.float32), "from 0 to 1"),
    ],
)
def test_values_that_training_cannot_give_are_refused(trained, name, change, message, tmp_path):
    trained.save_state(path := tmp_path / "state")
    before = trained.state()
    values = before | {"shift": before["shift"] + 1, name: change(before[name])}
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file(values, path, metadata)
    for source in (values, path):
        with pytest.raises(pg.PoolGradError, match=message):
            trained.load_state(source)
    np.testing.assert_array_equal(trained.state()["shift"], before["shift"])


@pytest.mark.parametrize("edited", ["w", "optimizer/w/float32"])
def test_a_half_weight_and_its_float32_copy_stay_in_step(edited):
    forward = net("(float16[n, 1] x) => (float16[n, 1] y)", "y = MatMul(x, w)", w=np.float16([[1]]))
    trainer = pg.Trainer(step_of(forward, "mse"), threads=1)
    trainer.load_state((trainer.state() if edited == "w" else {}) | {edited: [[3.0]]})
    assert trainer.step({"x": [[1]], "target": [[0]]}, learning_rate=0) == 9
    assert trainer.state()["w"] == 3
