"""Real MPI ranks against one process on the joined batches."""

import sys

import numpy as np
import onnx
import pytest
from torch import nn

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.mpi import mpiexec
from tests.support.training import assert_same_bits, classifier, forward_of, labelled, rows, segmenter, stored

TRAIN = [sys.executable, "-m", "onnx_poolgrad", "train", "step.onnx", "-o", "out.onnx"]

# Rank 0's part of each batch of 7; rank 1 gets the rest.
CUTS = [4, 1, 0, 7, 5]
RECIPE = {"accumulate": 2, "max_grad_norm": 0.3, "schedule": "cosine", "warmup": 2}
STEPS_ON_SHARDS = f"""
import numpy as np
from mpi4py import MPI
import onnx_poolgrad as pg

world = MPI.COMM_WORLD
for name in ("weighted", "mse", "sum", "norm"):
    trainer, data = pg.Trainer(f"{{name}}.onnx", communicator=world), np.load(f"{{name}}.npz")
    shards = [slice(cut, None) if world.rank else slice(cut) for cut in {CUTS}]
    losses = [trainer.step({{key: data[key][shard] for key in data}}) for shard in shards]
    np.savez(f"{{name}}-{{world.rank}}.npz", losses=losses, **trainer.state())

for name in ("weighted", "half"):
    data = np.load(f"{{name}}.npz")
    straight, first = (pg.Trainer(f"{{name}}.onnx", communicator=world, **{RECIPE}) for _ in range(2))
    straight.fit(data, 4, 3)
    first.fit(data, 4, 3, on_step=lambda progress: progress.epoch == 2 and progress.batch == 2)
    first.save("saved.onnx")
    world.Barrier()
    second = pg.Trainer("saved.onnx", communicator=world)
    second.fit(data, 3)
    assert second.step_graph() == straight.step_graph()
    np.savez(f"{{name}}-recipe-{{world.rank}}.npz", **second.state())

trainer, seen = pg.Trainer("growing.onnx", communicator=world), []
try:
    trainer.fit(np.load("growing.npz"), 100, on_step=lambda _: seen.append(trainer.state()["w"]))
except pg.PoolGradError:
    np.savez(f"growing-{{world.rank}}.npz", seen=seen, w=trainer.state()["w"])
"""


def summing_step():
    """A step graph from elsewhere, whose loss is a sum."""
    return onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 17]>
        g (float[n] x, float[1] w) => (float total, float[1] w_grad) <float[1] w = {1}> {
            y = Mul(x, w) total = ReduceSum<keepdims = 0>(y) w_grad = ReduceSum(x)
        }"""
    )


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder, pixels = tmp_path_factory.mktemp("mpi"), labelled(7, per_pixel=True)
    pixels["labels"][0] = pixels["labels"][3, 2:] = 255
    sgd = {"optimizer": "sgd", "learning_rate": 0.2, "momentum": 0.9}
    weights = {"class_weights": [0.1, 1, 4, 2], "ignore_index": 255}
    target = np.random.default_rng(0).random((7, 4))
    cases = {
        "weighted": (pg.export_training_graph(forward_of(segmenter()), **sgd, **weights), pixels),
        "mse": (
            pg.export_training_graph(forward_of(classifier()), "mse", "adamw", learning_rate=0.02),
            {"input": pixels["input"], "target": target},
        ),
        "sum": (pg.Trainer(summing_step(), **sgd).step_graph(), {"x": target[:, 0]}),
        "norm": (
            pg.export_training_graph(
                forward_of(classifier(nn.BatchNorm2d(4))), optimizer="sgd", freeze="0.*"
            ),
            labelled(7),
        ),
    }
    scaling = "g ({0}[n] x) => ({0}[n] y) <float[1] w = {{1}}> {{ v = CastLike(w, x) y = Mul(x, v) }}"
    # Only one of the ranks gets a sample whose gradient overflows at first.
    line = {"x": [1, 2, 1, 40, 2, 1, 2], "target": np.zeros(7)}
    for name, kind, loss, rate in (("half", "float16", "l1", 0.1), ("growing", "float", "mse", 1)):
        forward = parse(scaling.format(kind), 17, domains=())
        cases[name] = pg.export_training_graph(forward, loss, "sgd", learning_rate=rate), line
    for name, (step, data) in cases.items():
        onnx.save(step, folder / f"{name}.onnx")
        np.savez(folder / f"{name}.npz", **data)
    done = mpiexec(folder, "-n", "2", sys.executable, "-m", "mpi4py", "-c", STEPS_ON_SHARDS)
    assert done.returncode == 0, done.stderr
    runs = {name: case for name, case in cases.items() if name != "half"}
    runs |= {f"{name}-recipe": cases[name] for name in ("weighted", "half")}
    return {
        name: (*case, [dict(np.load(folder / f"{name}-{rank}.npz")) for rank in (0, 1)])
        for name, case in runs.items()
    }


@pytest.mark.parametrize(("name", "tolerance"), [("weighted-recipe", 1e-5), ("half-recipe", 1e-3)])
def test_a_resumed_recipe_gives_the_weights_of_one_process(sharded, name, tolerance):
    step, data, (first, second) = sharded[name]
    alone = pg.Trainer(step, **RECIPE)
    alone.fit(data, 4, 3)
    assert_same_bits(first, second)
    for key, value in alone.state().items():
        np.testing.assert_allclose(first[key], value, atol=tolerance, rtol=0)


def test_all_ranks_go_back_when_training_diverges(sharded):
    _, _, (first, second) = sharded["growing"]
    assert_same_bits(first, second)
    assert first["w"] == first["seen"][-2] != first["seen"][-1]


@pytest.mark.parametrize("name", ["weighted", "mse", "sum"])
def test_uneven_empty_and_ignored_shards_give_the_joined_batchs_step(sharded, name):
    step, data, (first, second) = sharded[name]
    alone = pg.Trainer(step)
    losses = [alone.step(data) for _ in CUTS]
    assert_same_bits(first, second)
    np.testing.assert_allclose(first["losses"], losses, rtol=1e-5)
    for key, value in alone.state().items():
        np.testing.assert_allclose(first[key], value, atol=1e-5, rtol=0)


def test_running_means_are_those_of_the_joined_batch(sharded):
    step, data, (first, second) = sharded["norm"]
    alone = pg.Trainer(step)
    for _ in CUTS:
        alone.step(data)
    assert_same_bits(first, second)
    np.testing.assert_allclose(first["1.running_mean"], alone.state()["1.running_mean"], atol=1e-6)


@pytest.fixture
def folder(tmp_path):
    step = pg.export_training_graph(
        forward_of(classifier()), optimizer="sgd", learning_rate=0.1, momentum=0.9
    )
    onnx.save(step, tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **labelled(15))
    return tmp_path


def test_the_command_gives_the_weights_and_scores_of_one_process(folder):
    # Batches of 7, 7 and 1.
    flags = ["--data", "data.npz", "--held-out", "data.npz", "--epochs", "3", "--batch-size", "7"]
    done = mpiexec(folder, "-n", "2", *TRAIN, *flags)
    assert done.returncode == 0, done.stderr

    alone = pg.Trainer(folder / "step.onnx")
    alone.fit(labelled(15), epochs=3, batch_size=7)
    saved = stored(onnx.load(folder / "out.onnx"))
    for name, value in alone.state().items():
        np.testing.assert_allclose(saved[name], value, atol=1e-5, rtol=0)
    scores = alone.evaluate(labelled(15))
    assert done.stdout.count("epoch 3") == done.stdout.count("Wrote") == 1
    assert f"held-out loss {scores.loss:.4g}  accuracy {scores.accuracy:.2%}" in done.stdout


@pytest.mark.parametrize(("other", "message"), [("missing.npz", "missing.npz"), ("less.npz", "ranks differ")])
def test_one_failed_rank_ends_the_job(folder, other, message):
    np.savez(folder / "less.npz", **rows(labelled(15), slice(9)))
    done = mpiexec(folder, "-n", "1", *TRAIN, "--data", "data.npz", ":", "-n", "1", *TRAIN, "--data", other)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (folder / "out.onnx").exists()
