"""A trainer on XLA, against one on the CPU."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from onnx_poolgrad.errors import DataError, DivergenceError, UsageError
from onnx_poolgrad.runtime.xla import progress, runner
from onnx_poolgrad.runtime.xla.placement import XlaPlacement
from onnx_poolgrad.runtime.xla.runner import XlaRunner
from tests.support import chats, tables
from tests.support.small_nets import dense, net, normal, step_of
from tests.support.training import assert_same_bits, classifier, forward_of, labelled

slow = pytest.mark.slow


def assert_same_state(one, other, tolerance=2e-5):
    state = one.state()
    for name, value in other.state().items():
        np.testing.assert_allclose(state[name], value, atol=tolerance, rtol=1e-4, err_msg=name)


def both(step, **settings):
    return [pg.Trainer(step, providers=[name], **settings) for name in ("cpu", "xla")]


def dropping_step(**options):
    return pg.export_training_graph(forward_of(classifier(nn.BatchNorm2d(4), nn.Dropout(0.3))), **options)


@pytest.fixture
def compiled(monkeypatch):
    """The shapes of the data, for each program that is compiled."""
    seen, compile_ = [], XlaRunner._compile

    def noting(self, arguments):
        seen.append(self._shapes)
        return compile_(self, arguments)

    monkeypatch.setattr(XlaRunner, "_compile", noting)
    return seen


def test_a_run_moves_between_back_ends_with_its_dropout_masks(tmp_path, compiled):
    data, (cpu, xla) = labelled(12), both(dropping_step(), learning_rate=0.02, seed=3)
    np.testing.assert_allclose(xla.fit(data, 2, 6), cpu.fit(data, 2, 6), rtol=1e-5)
    assert len(compiled) == 1
    xla.save(tmp_path / "step.onnx")
    cpu.save_state(tmp_path / "state.safetensors")
    xla.step(labelled(6, seed=1))
    xla.load_state(tmp_path / "state.safetensors")
    expected, moved = cpu.fit(data, 1, 6), pg.Trainer(tmp_path / "step.onnx")
    for trainer in (xla, moved):
        np.testing.assert_allclose(trainer.fit(data, 1, 6), expected, rtol=1e-5)
        assert_same_state(trainer, cpu)
    assert len(compiled) == 1
    assert xla.evaluate(data).loss == pytest.approx(cpu.evaluate(data).loss, rel=1e-5)
    np.testing.assert_allclose(xla.predict(data)["output"], cpu.predict(data)["output"], atol=1e-4)


@slow
@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "weight_decay": 0.1},
        {"optimizer": "sgd", "momentum": 0.9, "accumulate": 2, "max_grad_norm": 0.5, "schedule": "cosine"},
        {"optimizer": "adamw", "ema": 0.8, "max_grad_norm": 0.1, "warmup": 2, "schedule": "linear"},
    ],
)
def test_recipes(settings, target):
    data, (cpu, xla) = labelled(14), both(dropping_step(target=target), learning_rate=0.02, **settings)
    np.testing.assert_allclose(xla.fit(data, 3, 6, 0.2), cpu.fit(data, 3, 6, 0.2), rtol=1e-4)
    assert xla.held_out_scores[-1].loss == pytest.approx(cpu.held_out_scores[-1].loss, rel=1e-4)
    assert_same_state(xla, cpu, 1e-4)
    saved, expected = xla.step_graph().graph, cpu.step_graph().graph
    assert (saved.input, saved.node) == (expected.input, expected.node)


@slow
def test_a_fixed_batch_size_takes_any_batch():
    data, (cpu, xla) = labelled(7), both(step_of(forward_of(classifier(), batch_size=3)))
    assert xla.step(data) == pytest.approx(cpu.step(data), rel=1e-5)
    assert_same_state(xla, cpu)


@slow
def test_mixed_precision_is_bfloat16_with_a_float32_state():
    data, step = labelled(32), dropping_step()
    exact, mixed = (pg.Trainer(step, providers=["xla"], precision=name) for name in ("float32", "mixed"))
    losses = np.array([trainer.fit(data, 3, 16) for trainer in (exact, mixed)])
    assert 1e-6 < np.abs(losses[0] - losses[1]).max() < 1e-2
    assert {x.dtype for x in mixed.state().values()} == {np.dtype(np.float32)}


@slow
def test_recomputed_layers_are_kept_apart_from_their_originals(monkeypatch):
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
    step = pg.export_training_graph(forward_of(classifier(*layers)), optimizer="sgd", recompute=True)
    runners, compile_ = [], XlaRunner._compile
    monkeypatch.setattr(XlaRunner, "_compile", lambda *given: runners.append(given[0]) or compile_(*given))
    cpu, xla = both(step)
    assert xla.step(labelled(4)) == pytest.approx(cpu.step(labelled(4)), rel=1e-5)
    assert_same_state(xla, cpu)
    assert any(node.op_type == "After" for node in runners[0]._model.graph)


def test_a_step_that_will_not_fit_is_refused_before_it_runs(monkeypatch):
    full = SimpleNamespace(process_index=0, memory_stats=lambda: {"bytes_limit": 8, "bytes_in_use": 8})
    refuse = runner._refuse_beyond_room
    monkeypatch.setattr(runner, "_refuse_beyond_room", lambda program, _, what: refuse(program, [full], what))
    trainer = pg.Trainer(step_of(dense()), providers=["xla"])
    before = trainer.state()
    with pytest.raises(UsageError, match=r"'x' \[2, 4\].* of the device's memory"):
        trainer.step({"x": normal(2, 4), "labels": [0, 2]})
    assert_same_bits(trainer.state(), before)


def test_the_state_is_donated():
    trainer, batch = pg.Trainer(step_of(dense()), providers="XLA"), {"x": normal(2, 4), "labels": [0, 2]}
    trainer.step(batch)
    copy = trainer.state()
    kept = {name: x.copy() for name, x in copy.items()}
    trainer.step(batch)
    assert_same_bits(copy, kept)
    array = trainer._state.buffers["w"].pack.array
    trainer.step(batch)
    assert array.is_deleted()


def test_a_step_that_fails_changes_nothing():
    forward = net(
        "(int64[n] ids, float[n, 3] x) => (float[n, 3] y)", "e = Gather(w, ids) y = Mul(e, x)", w=(5, 3)
    )
    trainer, good = (
        pg.Trainer(step_of(forward), providers=["xla"]),
        {"ids": [4, 0], "x": normal(2, 3), "labels": [0, 1]},
    )
    trainer.step(good)
    before = trainer.state()
    with pytest.raises(DataError, match=r"Gather node .* has an index outside -5 to 4"):
        trainer.step(good | {"ids": [5, 0]})
    with pytest.raises(DivergenceError, match="'x' holds NaN"):
        trainer.step(good | {"x": good["x"] * np.nan})
    assert_same_bits(trainer.state(), before)


@slow
def test_a_fit_that_diverges_goes_back_to_a_finite_loss():
    data = {"x": normal(8, 4), "target": normal(8, 3)}
    trainers = both(step_of(dense(), "mse", learning_rate=100.0))
    for trainer in trainers:
        with pytest.raises(DivergenceError):
            trainer.fit(data, 50, 4)
    np.testing.assert_allclose(*(trainer.state()["w"] for trainer in trainers), rtol=1e-3)


@slow
@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_a_norm_keeps_its_digits_beside_a_large_mean(precision):
    """In mixed precision the product rounds its result, so those are numbers that bfloat16 holds."""
    body = "h = Conv(x, w) y, m1, v1 = BatchNormalization<training_mode = 1, momentum = 0.0>(h, s, b, m, v)"
    one = np.ones(1, np.float32)
    stored = {"w": one.reshape(1, 1, 1, 1), "s": one, "b": 0 * one, "m": 0 * one, "v": one}
    forward = net("(float[n, 1, 64, 64] x) => (float[n, 1, 64, 64] y)", body, **stored)
    x = np.full((8, 1, 64, 64), 1000, np.float32)
    x[3, 0, 5, :3] = 1004
    trainer = pg.Trainer(step_of(forward, "mse"), providers=["xla"], precision=precision)
    trainer.step({"x": x, "target": 0 * x})
    assert trainer.state()["v"].item() == pytest.approx(x.astype(float).var(ddof=1), rel=1e-3)


def test_the_next_batch_is_sent_during_the_step(monkeypatch):
    events, send, fetch = [], XlaPlacement.on_device, jax.device_get
    monkeypatch.setattr(XlaPlacement, "on_device", lambda *a: events.append(a[1].ndim) or send(*a))
    monkeypatch.setattr(jax, "device_get", lambda x: events.append("wait") or fetch(x))
    data = {"x": normal(30_000, 4), "labels": np.arange(30_000) % 3}
    pg.Trainer(step_of(dense()), providers=["xla"]).fit(data, 1, 10_000)
    assert [event for event in events if event != 1] == [2, 2, "wait", 2, "wait", "wait"]


def test_a_large_batch_travels_in_pieces():
    batch = {"x": normal(700_001, 4), "labels": np.arange(700_001) % 3}
    cpu, xla = both(step_of(dense()))
    assert xla.step(batch) == pytest.approx(cpu.step(batch), rel=1e-4)
    assert_same_state(xla, cpu)


@slow
def test_chats_are_padded_to_a_few_lengths(tmp_path, compiled):
    tokenizer = chats.write_tokenizer(tmp_path / "tokenizer", chats.template_of("chatml"))
    records = [{"messages": chats.chat("q" * (5 * n), "the answer")} for n in range(1, 25)]
    data = pg.Table(chats.write_lines(tmp_path / "chats.jsonl", records), tokenizer=tokenizer)
    cpu, xla = both(pg.export_training_graph(chats.language_model(), "next-token"))
    np.testing.assert_allclose(xla.fit(data, 1, 2), cpu.fit(data, 1, 2), rtol=1e-4)
    *others, longest = sorted(shapes["input_ids"][1] for shapes in compiled)
    assert others == [32, 64, 128] and 128 < longest < 256


@slow
def test_texts_are_padded_to_a_few_lengths(tmp_path, compiled):
    rows = [["review", "mood"], *([f"a {'very ' * 3 * n}film", "ab"[n % 2]] for n in range(24))]
    tokenizer = tables.write_tokenizer(tmp_path / "tokenizer")
    data = pg.Table(tables.write_csv(tmp_path / "rows.csv", rows), "mood", "review", tokenizer)
    cpu, xla = both(pg.export_training_graph(tables.encoder(), classes=2))
    np.testing.assert_allclose(xla.fit(data, 1, 2), cpu.fit(data, 1, 2), rtol=1e-4)
    assert sorted(shapes["input_ids"][1] for shapes in compiled) == [32, 64, 73]
    for got, expected in zip(xla.predict(data, 2).values(), cpu.predict(data, 2).values(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@slow
def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dropping_step(), "step.onnx")
    np.savez("data.npz", **labelled(12))
    for name in ("cpu", "xla"):
        train = f"train step.onnx --data data.npz -o {name}.onnx --inference-output {name}-net.onnx"
        assert main([*train.split(), "--provider", name]) == 0
        assert main(f"predict {name}-net.onnx --data data.npz -o {name}.csv --provider {name}".split()) == 0
    assert_same_state(pg.Trainer("xla.onnx"), pg.Trainer("cpu.onnx"))
    np.testing.assert_allclose(
        *(np.loadtxt(f"{x}.csv", delimiter=",", skiprows=1) for x in ("cpu", "xla")), atol=1e-3
    )


@pytest.mark.parametrize(
    ("providers", "complaint"),
    [
        (["xla", "cpu"], "goes with no other provider"),
        ([("xla", {"device": 1})], "no option 'device'"),
        ([("xla", {"devices": 0})], "devices is 0"),
        ([("xla", {"devices": 999})], "devices is 999, but JAX has"),
    ],
)
def test_wrong_providers(providers, complaint):
    with pytest.raises(UsageError, match=complaint):
        pg.Trainer(step_of(dense()), providers=providers)


def test_devices_need_xla(tmp_path, capsys):
    onnx.save(step_of(dense()), step := tmp_path / "step.onnx")
    np.savez(data := tmp_path / "data.npz", x=normal(2, 4), labels=[0, 1])
    assert main(["train", str(step), "--data", str(data), "-o", str(tmp_path / "out.onnx"), "--devices", "2"])
    assert "--devices needs --provider xla" in capsys.readouterr().err


def test_a_long_compilation_says_so(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    pg.Trainer(step_of(dense()), providers=["xla"]).step({"x": normal(3, 4), "labels": [0, 1, 2]})
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first.startswith("compiling for") and "'x' [3, 4]" in first and last.startswith("done compiling")


@slow
def test_programs_are_cached_on_disk_and_memory_is_taken_as_needed(tmp_path, monkeypatch):
    onnx.save(step_of(dense()), tmp_path / "step.onnx")
    script = """import os, jax, onnx_poolgrad as pg
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
pg.Trainer("step.onnx", providers=["xla"]).step({"x": [[1, 2, 3, 4]], "labels": [0]})
print(sum(hits) > 0, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])"""
    for name in ("JAX_COMPILATION_CACHE_DIR", "XLA_PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    runs = [
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) for _ in range(2)
    ]
    assert runs == ["False false\n", "True false\n"]
    assert any((tmp_path / "onnx-poolgrad" / "xla").iterdir())


@slow
def test_without_jax_the_error_names_the_extra(tmp_path):
    onnx.save(step_of(dense()), tmp_path / "step.onnx")
    script = """import sys, onnx_poolgrad as pg
sys.modules["jax"] = None
pg.Trainer("step.onnx", providers=["xla"])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "install onnx-poolgrad[xla]" in done.stderr
