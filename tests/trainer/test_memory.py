"""What will not fit in memory is refused, with the size that it needs."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime import free_memory
from onnx_poolgrad.trainer import memory
from tests.support.graphs import parse


@pytest.fixture(scope="module")
def step():
    """Each sample has 1,000 hidden floats, and the backward pass needs two such tensors at once."""
    net = parse("g (float[N, 1] x) => (float[N, 1] y) { h = MatMul(x, v) a = Tanh(h) y = MatMul(a, w) }")
    for name, shape in (("v", (1, 1000)), ("w", (1000, 1))):
        weights = np.random.default_rng(shape).standard_normal(shape, np.float32)
        net.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return pg.export_training_graph(net, "mse", "adamw")


def batch(count):
    return dict.fromkeys(("x", "target"), np.broadcast_to(np.float32(1), (count, 1)))


def with_room(monkeypatch, room):
    monkeypatch.setattr(memory, "free_bytes", lambda: room)
    monkeypatch.setattr(memory, "own_bytes", lambda: 0)


def test_the_peak_counts_what_is_alive_at_once(step):
    peak = memory.peak_bytes(load_model(step), {"x": (5000, 1), "target": (5000, 1)})
    assert 2 * 20e6 <= peak <= 3.01 * 20e6


def test_a_batch_too_large_changes_nothing(step, monkeypatch):
    with_room(monkeypatch, 10**8)
    trainer = pg.Trainer(step, threads=1)
    trainer.step(batch(10))
    before = trainer.state()
    with pytest.raises(
        pg.PoolGradError, match=r"shape \[100000, 1\] needs about .* GB.*100 MB is free.*--accumulate"
    ):
        trainer.step(batch(100_000))
    np.testing.assert_equal(trainer.state(), before)
    assert np.isfinite(trainer.step(batch(1000)))


def test_weights_too_large_are_refused_before_they_are_loaded(step, monkeypatch):
    with_room(monkeypatch, 30_000)
    with pytest.raises(pg.PoolGradError, match="To need less: train fewer weights, with --lora"):
        pg.Trainer(step)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/one",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file"),
        ),
    ],
)
def test_a_container_s_limit_counts_but_not_its_page_cache(line, folder, files, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    for name, text in zip(
        (*files[:2], "memory.stat"), ("9000", "5000", f"{files[2]} 300\nanon 4700"), strict=True
    ):
        (tmp_path / folder / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(free_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "_OWN_GROUPS", tmp_path / "cgroup")
    assert free_memory.free_bytes() == 4300


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_the_command_refuses_a_batch_beyond_the_process_s_limit(step, tmp_path):
    onnx.save(step, tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **batch(10**6))
    train = "-m onnx_poolgrad train step.onnx --data data.npz --batch-size 1000000 --threads 1 -o out.onnx"
    command = f"ulimit -d 3000000; exec '{sys.executable}' {train}"
    ended = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2
    assert re.search(r"needs about \d+\.\d GB of memory, and [0-3]\.\d GB is free", ended.stderr)
