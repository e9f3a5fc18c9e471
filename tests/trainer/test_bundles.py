"""The C trainer gives the bits that Python does, and the two take each other's state."""

import ctypes
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors

import onnx_poolgrad as pg
from tests.support import decoders
from tests.support.c_trainer import CError, CTrainer, Tensor
from tests.support.recipe import half_batches, half_step_graph
from tests.support.small_nets import dense, net, normal, step_of
from tests.support.training import assert_same_bits

RECIPE = {"accumulate": 3, "max_grad_norm": 0.3, "schedule": "cosine", "warmup": 2, "total_updates": 9}


def layers(width=8):
    return net(
        "(float[n, 4] x) => (float[n, 3] y)",
        """h = MatMul(x, w)  k, m, v = BatchNormalization <training_mode = 1> (h, scale, bias, mean, variance)
        t = Tanh(k)  d = Dropout(t, ratio, training)  e = MatMul(d, wide)  y = MatMul(e, last)""",
        **{"w": (4, width), "wide": (width, width), "last": (width, 3), "scale": (width,), "bias": (width,)},
        **{"mean": (width,), "variance": np.ones(width, "f"), "ratio": np.float32(0.2), "training": True},
    )


def batches(count=10):
    """Of several sizes, some with ignored labels."""
    labels = [np.array([0, 1, 2, -100, 1, 0, 2])[: 3 + seed % 5] for seed in range(count)]
    return [{"x": normal(len(y), 4, seed=seed), "labels": y} for seed, y in enumerate(labels)]


def finite_batches():
    return [batch for batch in half_batches() if np.isfinite(batch["input"]).all()]


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        notes = {key: json.loads(text) for key, text in file.metadata().items() if "checksum" not in key}
        return notes, {name: file.get_tensor(name).tobytes() for name in file.keys()}  # noqa: SIM118


def plain_outputs(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def adamw(forward, **options):
    return step_of(forward, optimizer="adamw", learning_rate=0.01, **options)


CASES = {
    "one run": lambda: (adamw(layers()), {"max_grad_norm": 0.3, "ema": 0.9}, batches()),
    "stages": lambda: (adamw(layers(), class_weights=[1, 2, 3]), RECIPE | {"ema": 0.9}, batches()),
    "lora": lambda: (adamw(layers(128), lora="wide", lora_dropout=0.1), RECIPE, batches()),
    "standard": lambda: (step_of(layers(), target="standard", momentum=0.9), {}, batches()),
    "mixed": lambda: (adamw(layers(), precision="mixed"), {}, batches()),
    "float16": lambda: (half_step_graph("custom"), {"accumulate": 2, "ema": 0.5}, finite_batches()),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_goes_through_c_is_an_unbroken_one(case, tmp_path):
    step, recipe, data = CASES[case]()
    trainer, app = pg.Trainer(step, seed=2**70, threads=1, **recipe), tmp_path / "äpp"
    for batch in data[:2]:
        trainer.step(batch)
    trainer.save_bundle(app)
    for part in (data[2:4], data[4:8]):
        with CTrainer(app) as c:
            np.testing.assert_array_equal(list(map(c.step, part)), list(map(trainer.step, part)))
            c.call("save")
    trainer.save_state(tmp_path / "unbroken.safetensors")
    assert contents(app / "state.safetensors") == contents(tmp_path / "unbroken.safetensors")

    feeds = {name: x for name, x in data[0].items() if name not in ("labels", "target")}
    expected, scores = trainer.predict(feeds), trainer.evaluate(data[1])
    with CTrainer(app) as c:
        assert c.steps() == 8
        assert_same_bits(c.predict(feeds), expected)
        accuracy = np.nan if scores.accuracy is None else scores.accuracy
        np.testing.assert_allclose(c.evaluate(data[1]), (scores.loss, accuracy), rtol=1e-6)
    # onnxruntime leaves out the rounding of an average to its half weight.
    rounding = 2**-10 * np.abs(expected["output"]).max() if case == "float16" else 1e-4
    merged = plain_outputs(trainer.inference_model().SerializeToString(), feeds)
    np.testing.assert_allclose(plain_outputs(app / "model.onnx", feeds), merged, atol=rounding)
    onnx.checker.check_model(app / "model.onnx")

    resumed = pg.Trainer(step, threads=1, **recipe)
    resumed.load_state(app / "state.safetensors")
    assert list(map(resumed.step, data[8:])) == list(map(trainer.step, data[8:]))
    assert_same_bits(resumed.state(), trainer.state())


def test_a_4_bit_language_model_trains_and_keeps_its_own_inputs(tmp_path):
    forward = decoders.load("llama-builder-int4")
    trainer = pg.Trainer(adamw(forward, loss="next-token", lora="*_proj*"), threads=1)
    trainer.save_bundle(tmp_path)
    with CTrainer(tmp_path) as c:
        for batch in (decoders.UNMASKED, decoders.LEFT, decoders.RIGHT):
            assert c.step(batch) == trainer.step(batch)
        with pytest.raises(CError, match=r"'input_ids' holds .* rows of a table"):
            c.step(decoders.RIGHT | {"input_ids": decoders.TOKENS + decoders.WORDS})
        c.call("save")
    ports = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert [port.name for port in ports] == [value.name for value in forward.graph.input]
    sizes = json.loads((decoders.FILES / "llama-builder-int4.json").read_text())["model"]["decoder"]
    empty = np.zeros([1, sizes["num_key_value_heads"], 0, sizes["head_size"]], "f")
    feeds = {port.name: empty for port in ports if "past" in port.name}
    feeds |= {"input_ids": decoders.TOKENS[:1], "attention_mask": decoders.MASK[:1]}
    shipped = plain_outputs(trainer.inference_model().SerializeToString(), feeds)[0]
    np.testing.assert_allclose(plain_outputs(tmp_path / "model.onnx", feeds)[0], shipped, atol=1e-4)


def test_a_batch_without_labels_keeps_its_place_among_accumulated_steps(tmp_path):
    trainer, (full, blank) = pg.Trainer(step_of(dense()), accumulate=2, threads=1), batches(2)
    blank["labels"] = np.full_like(blank["labels"], -100)
    trainer.save_bundle(tmp_path)
    order = [blank, full, full, blank, blank, blank, full, full]
    with CTrainer(tmp_path) as c:
        np.testing.assert_array_equal(list(map(c.step, order)), list(map(trainer.step, order)))
        assert_same_bits(c.weights(), trainer.state())


def test_c_takes_a_state_from_python_and_the_model_is_never_wrong(tmp_path):
    trainer, data, app = pg.Trainer(adamw(layers()), threads=1, **RECIPE), batches(), tmp_path / "app"
    trainer.save_bundle(app)
    feeds = {"x": data[0]["x"]}

    def assert_model_follows():
        np.testing.assert_allclose(
            plain_outputs(app / "model.onnx", feeds)[0], trainer.predict(feeds)["y"], atol=1e-5
        )

    for batch in data[:4]:
        trainer.step(batch)
    trainer.save_state(app / "state.safetensors")
    assert_model_follows()
    with pytest.raises(pg.PoolGradError, match="bundle of another graph"):
        pg.Trainer(step_of(dense())).save_state(app / "state.safetensors")

    trainer.step(data[4])
    trainer.save_state(tmp_path / "elsewhere.safetensors")
    shutil.copy(tmp_path / "elsewhere.safetensors", app / "state.safetensors")
    with pytest.raises(Exception, match=r"copied_in|out of bounds"):
        assert_model_follows()
    with CTrainer(app) as c:
        assert list(map(c.step, data[5:])) == list(map(trainer.step, data[5:]))
        c.call("save")
    assert_model_follows()


def test_weights_and_the_rate_are_set_as_in_python(tmp_path):
    step, data = half_step_graph("custom"), finite_batches()[:3]
    pg.Trainer(step, ema=0.5, warmup=2).save_bundle(tmp_path / "app")
    trainer = pg.Trainer(step, ema=0.5, warmup=2, learning_rate=0.125, threads=1)
    with CTrainer(tmp_path / "app") as c:
        assert [name for name, _ in map(Tensor.described, c.listed("inputs"))] == list(data[0])
        halved = {name: weight / 2 for name, weight in c.weights().items()}
        trainer.load_state(halved)
        for name, weight in halved.items():
            c.set_weight(name, weight)
        c.call("set_learning_rate", ctypes.c_float(0.125))
        assert list(map(c.step, data)) == list(map(trainer.step, data))
        c.call("save")
    trainer.save_state(tmp_path / "python.safetensors")
    assert contents(tmp_path / "app/state.safetensors") == contents(tmp_path / "python.safetensors")


def test_the_host_stands_in_for_a_schedule_that_was_a_function(tmp_path):
    trainer, (batch,) = pg.Trainer(step_of(dense()), schedule=lambda _: 0.25, threads=1), batches(1)
    trainer.save_bundle(tmp_path)
    with CTrainer(tmp_path) as c:
        with pytest.raises(CError, match="poolgrad_set_learning_rate"):
            c.step(batch)
        c.call("set_learning_rate", ctypes.c_float(0.25))
        assert [c.step(batch) for _ in range(3)] == [trainer.step(batch) for _ in range(3)]


def test_frozen_weights_are_stored_once(tmp_path):
    pg.Trainer(adamw(layers(512), lora="wide")).save_bundle(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.5 * 512 * 512 * 4
