"""Models that compute their own loss, in parts against whole batches."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning
from tests.support import heads
from tests.support.graphs import parse
from tests.support.mpi import run_on_two_ranks
from tests.support.sessions import run_model

CROSS_ENTROPY = """rows = Constant<value_ints = [-1, 3]>() all = Constant<value_ints = [-1]>()
    scores = Reshape(y, rows) flat = Reshape(labels, all)
    entropy = SoftmaxCrossEntropyLoss<ignore_index = -100>(scores, flat)"""
MASKED = """zero = Constant<value_int = 0>() counts = GreaterOrEqual(labels, zero) mask = Cast<to = 1>(counts)
    last = Constant<value_ints = [2]>() each = ReduceSum<keepdims = 0>(square, last) kept = Mul(each, mask)
    total = ReduceSum<keepdims = 0>(kept) count = ReduceSum<keepdims = 0>(mask)"""
MEAN = "mean = ReduceMean<keepdims = 0>(square)"
PENALTY = "penalty = ReduceSumSquare<keepdims = 0>(w)"

EXACT = {
    "ignored labels": f"{CROSS_ENTROPY} loss = Identity(entropy)",
    "scaled sum": """total = ReduceSum<keepdims = 0>(square) k = Constant<value_float = 0.1>()
        loss = Mul(total, k)""",
    "masked mean": f"""{MASKED} one = Constant<value_float = 1.0>() safe = Max(count, one)
        loss = Div(total, safe)""",
    "mean and penalty": f"{MEAN} {PENALTY} loss = Add(mean, penalty)",
    "two means": f"{MEAN} size = Abs(y) other = ReduceMean<keepdims = 0>(size) loss = Add(mean, other)",
    "sum over the batch size": """total = ReduceSum<keepdims = 0>(square) shape = Shape(x)
        zero = Constant<value_int = 0>() n = Gather(shape, zero) count = Cast<to = 1>(n)
        loss = Div(total, count)""",
    "selected": """zero = Constant<value_float = 0.0>() chosen = Greater(x, zero) places = NonZero(chosen)
        rows = Transpose(places) picked = GatherND(square, rows) loss = ReduceMean<keepdims = 0>(picked)""",
}
# These can be scored exactly, but no single weight for each rank gives their gradient.
INEXACT_GRADIENT = {
    "root": f"{MEAN} loss = Sqrt(mean)",
    "unlike means": f"{CROSS_ENTROPY} {MEAN} loss = Add(entropy, mean)",
    "sum and penalty": f"total = ReduceSum<keepdims = 0>(square) {PENALTY} loss = Add(total, penalty)",
}
MIXING = {
    "largest": "loss = ReduceMax<keepdims = 0>(square)",
    "variance": "centre = ReduceMean(y) off = Sub(y, centre) loss = ReduceSumSquare<keepdims = 0>(off)",
}

random = np.random.default_rng(0)
DATA = {"x": random.standard_normal((7, 4, 3), np.float32), "labels": random.integers(3, size=(7, 4))}
DATA["labels"][:2, 1:] = DATA["labels"][2] = -100


def forward_with(text):
    head = "g (float[n, t, 3] x, int64[n, t] labels) => (float loss)"
    weights = "<float[3, 3] w = {1, 0, 2, 0, -1, 1, 3, 1, 0}>"
    return parse(f"{head} {weights} {{ y = MatMul(x, w) square = Mul(y, y) {text} }}", domains=())


def step_with(text):
    return pg.export_training_graph(forward_with(text), "none", "sgd", learning_rate=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXACT | INEXACT_GRADIENT)
def test_the_score_does_not_depend_on_the_batch_size(name):
    text = (EXACT | INEXACT_GRADIENT)[name]
    trainer, whole = pg.Trainer(step_with(text)), run_model(forward_with(text), DATA)["loss"].item()
    assert [trainer.evaluate(DATA, size).loss for size in (1, 3, 7)] == pytest.approx([whole] * 3, rel=1e-5)


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_samples_is_told(name):
    with pytest.warns(PoolGradWarning, match="does not show how its loss combines samples"):
        pg.Trainer(step_with(MIXING[name])).evaluate(DATA, 3)


def test_two_ranks_take_one_process_step_or_say_that_they_cannot(tmp_path):
    cases = EXACT | INEXACT_GRADIENT | MIXING
    del cases["unlike means"]  # test_parts.py has those.
    for name, text in cases.items():
        onnx.save(step_with(text), tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "data.npz", **DATA)
    run_on_two_ranks(
        tmp_path,
        f"""
        data = {{name: np.split(x, [3])[world.rank] for name, x in np.load("data.npz").items()}}
        for name in {list(cases)}:
            trainer = pg.Trainer(f"{{name}}.onnx", communicator=world)
            with warnings.catch_warnings(record=True, action="always") as caught:
                loss = trainer.step(data)
            np.savez(f"{{name}}-{{world.rank}}.npz", loss=loss, warnings=len(caught), **trainer.state())
        """,
    )
    for name in cases:
        got, alone = np.load(tmp_path / f"{name}-1.npz"), pg.Trainer(tmp_path / f"{name}.onnx")
        assert got["warnings"] == (name not in EXACT), name
        if name in EXACT:
            assert got["loss"] == pytest.approx(alone.step(DATA), rel=1e-5), name
            np.testing.assert_allclose(got["w"], alone.state()["w"], atol=1e-6, err_msg=name)


def test_a_fault_on_one_rank_is_raised_on_all(tmp_path):
    onnx.save(step_with(EXACT["ignored labels"]), tmp_path / "step.onnx")
    np.savez(tmp_path / "data.npz", **DATA)
    run_on_two_ranks(
        tmp_path,
        """
        from onnx_poolgrad.trainer import parallel
        parallel.MOST_ITEMS_AT_ONCE = 5
        trainer, good, faults = pg.Trainer("step.onnx", communicator=world), dict(np.load("data.npz")), 0
        for spoilt in ({"labels": good["labels"] + 500}, {"x": good["x"][:, :3]}, {"x": "text"}):
            for call in (trainer.step, trainer.evaluate, trainer.fit):
                try:
                    call(good | spoilt if world.rank == (call == trainer.step) else good)
                except pg.PoolGradError:
                    faults += 1
        trainer.step(good)
        np.savez(f"{world.rank}.npz", faults=faults, **trainer.state())
        """,
    )
    alone = pg.Trainer(tmp_path / "step.onnx")
    alone.step(DATA)
    for rank in range(2):
        got = np.load(tmp_path / f"{rank}.npz")
        assert got["faults"] == 9
        np.testing.assert_allclose(got["w"], alone.state()["w"], atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_loss_function_that_reads_no_target_needs_none():
    def energy(b, y, target):
        return b.ReduceMean(b.Mul(y, y))

    forward, x = heads.net("y = Identity(z)"), heads.normal(5, 3)
    step = pg.export_training_graph(forward, energy)
    loss = heads.assert_loss(step, {"x": x}, lambda z: z.square().mean())
    trainer = pg.Trainer(step, learning_rate=0)
    assert trainer.evaluate({"x": x}, 2).loss == pytest.approx(loss, rel=1e-5)
    assert trainer.fit([x]) == pytest.approx([loss], rel=1e-5)
    assert trainer.step({"x": x, "target": np.zeros((5, 4))}) == pytest.approx(loss, rel=1e-5)

    both = pg.export_training_graph(forward, ["cross-entropy", energy], prediction=["y", "y"])
    assert [value.name for value in both.graph.input] == ["x", "y_labels", "w"]
