"""The trainer holds one copy of the state, and still behaves as if each step made a new one."""

import errno
import signal
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.format.recipe import CLIPPED, FRESH, TOTAL
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.runtime.sessions import Session, to_buffers
from onnx_poolgrad.trainer import journal
from onnx_poolgrad.trainer.stages import Stages
from onnx_poolgrad.trainer.updating import Updater
from tests.support.graphs import parse
from tests.support.model_files import save_external
from tests.support.sessions import run_model
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, stored

OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Transpose": np.transpose,
    "Identity": np.copy,
}


def test_no_reader_runs_after_an_update_in_any_graph():
    """Graphs in which each next value reads any old ones, so that most orders would spoil a result."""
    random, names, written = np.random.default_rng(0), ["a", "b", "c"], []
    for _ in range(60):
        values = {name: random.integers(1, 5, (3, 3)).astype(np.float32) for name in names}
        buffers, lines = to_buffers({name: array.copy() for name, array in values.items()}), []
        for result in random.permutation([*"tuv", *(f"{name}_next" for name in names)]):
            op_type = random.choice(list(OPERATORS))
            operands = random.choice(list(values), 1 + (op_type in ("Add", "Sub", "Mul")))
            values[result] = OPERATORS[op_type](*(values[name] for name in operands))
            lines.append(f"{result} = {op_type}({', '.join(operands)})")
        inputs, outputs = (", ".join(f"float[3, 3] {name}{end}" for name in names) for end in ("", "_next"))
        model = load_model(parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}", domains=()))
        others = Session(model, names, 1).advance(buffers, {}, {})
        for name in names:
            written.append(f"{name}_next" not in others)
            got = to_array(buffers[name] if written[-1] else others[f"{name}_next"])
            np.testing.assert_array_equal(got, values[f"{name}_next"], str(lines))
    assert 0.1 < np.mean(written) < 0.9


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize(
    "settings", [{"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1}, {"optimizer": "adamw"}]
)
def test_all_weights_are_overwritten_with_what_the_pure_function_gives(settings, target):
    step = pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4))), target=target, **settings)
    model = load_model(step)
    stages = Stages(model, roles := Roles(model.graph))
    for source in (FRESH, TOTAL, CLIPPED):
        assert overwritable(stages.update(source).graph, writer_may_read=True) == {
            *roles.trained,
            *roles.moments,
        }
    assert overwritable(stages.accumulation(FRESH).graph, writer_may_read=True) == set(roles.accumulators)

    trainer, session, state = pg.Trainer(step, threads=1), pg.create_session(step), {}
    for batch in (labelled(6, seed) for seed in range(5)):
        outputs = dict(
            zip([y.name for y in step.graph.output], session.run(None, batch | state), strict=True)
        )
        state = {name.removesuffix("_next"): y for name, y in outputs.items() if name.endswith("_next")}
        assert trainer.step(batch) == pytest.approx(outputs["loss"], rel=1e-6)
    for name, value in trainer.state().items():
        np.testing.assert_allclose(value, state[name], rtol=1e-5, atol=1e-7)


def scaling_step(optimizer="sgd", **settings):
    forward = parse("g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Mul(x, w) }", domains=())
    return pg.export_training_graph(forward, "l1", optimizer, **settings)


@pytest.mark.parametrize(
    ("settings", "x", "rate"),
    [
        ({"optimizer": "sgd"}, 1e20, 1e20),
        ({"optimizer": "sgd", "weight_decay": 1e30}, 1, 1e10),
        ({"optimizer": "adamw"}, 1e22, 0.1),
        ({"optimizer": "adamw", "eps": 0}, 0, 0.1),
        ({"optimizer": "adamw"}, 1, 1e39),
    ],
)
def test_an_update_that_would_overflow_is_not_begun(settings, x, rate):
    trainer = pg.Trainer(scaling_step(**settings))
    before = trainer.step_graph()
    with pytest.raises(pg.PoolGradError, match="would no longer be finite"):
        trainer.step({"x": [x], "target": [-1]}, rate)
    assert trainer.step_graph() == before


@pytest.mark.parametrize(
    ("target", "owner", "method"), [("custom", Session, "advance"), ("standard", Updater, "_advance")]
)
def test_an_interrupt_waits_for_the_step_to_end(target, owner, method, monkeypatch):
    forward = forward_of(classifier(nn.BatchNorm2d(4)))
    step = pg.export_training_graph(forward, optimizer="adamw", target=target)
    straight, broken, advance = pg.Trainer(step), pg.Trainer(step), getattr(owner, method)
    straight.step(labelled(4))
    monkeypatch.setattr(owner, method, lambda *given: (advance(*given), signal.raise_signal(signal.SIGINT)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        broken.step(labelled(4))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert broken.step_graph() == straight.step_graph()


def diverging(accumulate=1):
    forward = parse(
        """g (float[n] x) => (float[n] y) <float[1] w = {1}, float ratio = {0.1}, bool on = {1}> {
            h = Mul(x, w) y = Dropout(h, ratio, on)
        }""",
        domains=(),
    )
    step = pg.export_training_graph(forward, "mse", "sgd", learning_rate=50, momentum=0.5)
    return pg.Trainer(step, accumulate=accumulate), {"x": np.linspace(1, 2, 24), "target": np.zeros(24)}


@pytest.mark.parametrize(("most_steps", "accumulate"), [(1, 1), (2, 1), (3, 1), (200, 1), (4, 3)])
def test_going_back_gives_the_very_state_whose_loss_was_last_finite(most_steps, accumulate, monkeypatch):
    monkeypatch.setattr(journal, "MOST_STEPS", most_steps)
    (trainer, data), seen = diverging(accumulate), []
    with pytest.raises(pg.PoolGradError, match="the loss is inf"):
        trainer.fit(data, 100, 8, on_step=lambda _: seen.append(trainer.step_graph()))
    assert len(seen) > 6
    assert trainer.step_graph() == seen[-2]


def test_training_goes_on_without_room_for_the_way_back(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", full)
    trainer, data = diverging()
    with pytest.warns(pg.PoolGradWarning, match="No space left"):
        assert len(trainer.fit(data, 1, 8)) == 1


WIDTH = 512
WIDE_BATCH = {"x": np.ones((2, WIDTH), np.float32), "labels": np.arange(2)}


def wide_forward(layers=8):
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers)).replace("h0", "x")
    forward = parse(f"g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] h{layers}) {{ {body} }}", domains=())
    for i in range(layers):
        weight = np.random.default_rng(i).normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
        forward.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    return forward


def test_loading_and_saving_take_no_second_copy(tmp_path):
    onnx.save(pg.export_training_graph(wide_forward(), optimizer="adamw"), path := tmp_path / "step.onnx")
    tracemalloc.start()
    trainer = pg.Trainer(path)
    trainer.fit(WIDE_BATCH)
    trainer.save(path)
    trainer.save(tmp_path / "model.onnx", inference=True)
    trainer.save_state(tmp_path / "state")
    trainer.load_state(tmp_path / "state")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * path.stat().st_size
    assert_same_bits(pg.Trainer(path).state(), trainer.state())


@pytest.mark.parametrize("is_external", [False, True])
def test_frozen_weights_outlive_their_file(is_external, tmp_path):
    forward, path = wide_forward(), tmp_path / "step.onnx"
    step = pg.export_training_graph(forward, optimizer="sgd", train="w3")
    expected, frozen = run_model(step, WIDE_BATCH), stored(step)["w0"]
    save_external(step, path, "step.onnx.data") if is_external else onnx.save(step, path)
    trainer = pg.Trainer(path)
    if is_external and (maps := Path("/proc/self/maps")).exists():
        assert f"{path}.data" in maps.read_text()
    trainer.save(path)
    assert list(tmp_path.iterdir()) == [path]
    path.write_bytes(b"")
    assert trainer.step(WIDE_BATCH) == pytest.approx(expected["loss"], rel=1e-5)
    np.testing.assert_allclose(trainer.state()["w3"], expected["w3_next"], atol=1e-6)
    np.testing.assert_array_equal(stored(trainer.step_graph())["w0"], frozen)
    shipped = run_model(trainer.inference_model(), {"x": WIDE_BATCH["x"]})
    np.testing.assert_allclose(trainer.predict(WIDE_BATCH)["h8"], shipped["h8"], atol=1e-4)


def test_a_lora_state_is_the_size_of_the_adapters_and_their_moments(tmp_path):
    trainer = pg.Trainer(pg.export_training_graph(wide_forward(2), lora="w*", lora_rank=8))
    trainer.save_state(path := tmp_path / "state")
    layers, factors, with_moments = 2, 2, 3
    assert 1 < path.stat().st_size / (layers * factors * with_moments * WIDTH * 8 * 4) < 1.02


def test_a_trainer_does_not_follow_the_proto_that_it_was_made_from():
    forward = wide_forward()
    forward.graph.node.append(onnx.helper.make_node("Add", ["h8", "bias"], ["y"]))
    forward.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, WIDTH), np.float32), "bias"))
    forward.graph.output[0].name = "y"
    step = pg.export_training_graph(forward, "mse", "sgd", train="w3")
    trainer, before = pg.Trainer(step), stored(step)
    for tensor in step.graph.initializer:
        tensor.raw_data = bytes(len(tensor.raw_data))
    assert_same_bits(stored(trainer.step_graph()), before)


def test_a_data_file_that_is_written_over_is_not_trained_on(tmp_path):
    step = pg.export_training_graph(wide_forward(2), optimizer="sgd", train="w1")
    trainer = pg.Trainer(save_external(step, tmp_path / "step.onnx"))
    trainer.step(WIDE_BATCH)
    (tmp_path / "weights.bin").write_bytes(b"")
    for call in (lambda: trainer.step(WIDE_BATCH), trainer.step_graph):
        with pytest.raises(pg.PoolGradError, match=r"weights\.bin has changed"):
            call()


@pytest.mark.parametrize("providers", [["cpu"], "CPUExecutionProvider", [("CPUExecutionProvider", {})]])
def test_the_cpu_may_be_named(providers):
    assert pg.Trainer(scaling_step(), providers=providers).step({"x": [3], "target": [1]}) == 2


@pytest.mark.parametrize("providers", [["NoSuchExecutionProvider", "cpu"], ["cpu", "nosuch"], [3], 3])
def test_a_missing_provider_is_an_error(providers):
    with pytest.raises(pg.PoolGradError, match="provider"):
        pg.Trainer(scaling_step(), providers=providers)
