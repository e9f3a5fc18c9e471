"""Each input is cut along its own batch axis. The targets are the net's own results, so the loss is 0."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.export import pipeline as export
from tests.support.sessions import run_model
from tests.support.small_nets import net, normal, step_of

STATE = "s = Gather(h, first) a = MatMul(x, w) y = Add(a, s)"
GRU = "all, last = GRU<hidden_size = 3>(x, gw, gr, , , h) "
STORED = {"w": (3, 3), "gw": (1, 9, 3), "gr": (1, 9, 3), "first": np.int64(0)}

# The inputs and the result. B is the batch, and every other open size is as large as the data's count.
CASES = {
    "state": ({"x": "B, 3", "h": "2, B, 3"}, "B, 3", STATE),
    "state first": ({"h": "2, B, 3", "x": "B, 3"}, "B, 3", STATE),
    "time-major": ({"x": "s0, B, 3", "h": "1, B, 3"}, "s0, B, 3", GRU + "y = Gather<axis = 1>(all, first)"),
    "fixed time": ({"x": "6, B, 3", "h": "1, B, 3"}, "6, B, 3", GRU + "y = Gather<axis = 1>(all, first)"),
    "last state": ({"x": "s0, B, 3", "h": "1, B, 3"}, "B, 3", GRU + "y = Gather(last, first)"),
    "pooled time": ({"x": "6, B, 3"}, "B, 3", "a = MatMul(x, w) y = ReduceMean<axes = [0], keepdims = 0>(a)"),
    "attention": (
        {"x": "6, B, 3"},
        "6, B, 3",
        """a = MatMul(x, w) rows = Constant<value_ints = [6, -1, 3]>() r = Reshape(a, rows)
        q = Transpose<perm = [1, 0, 2]>(r) k = Transpose<perm = [1, 2, 0]>(r) s = MatMul(q, k)
        p = Softmax(s) o = MatMul(p, q) y = Transpose<perm = [1, 0, 2]>(o)""",
    ),
    "positions": ({"x": "B, s0, 3", "p": "s0, 3"}, "B, s0, 3", "a = Add(x, p) y = MatMul(a, w)"),
    "positions first": (
        {"p": "s0, 3", "x": "B, s0, 3"},
        "B, 3",
        "a = Add(x, p) c = MatMul(a, w) y = ReduceMax<axes = [1], keepdims = 0>(c)",
    ),
    "constant": ({"x": "B, 3", "k": "3"}, "B, 3", "a = Mul(x, k) y = MatMul(a, w)"),
}


@pytest.fixture(autouse=True)
def _batch_stays_fixed(monkeypatch):
    monkeypatch.setattr(export, "_open_batch", lambda *_: {})


def forward_of(inputs, result, body, batch):
    listed = ", ".join(f"float[{dims}] {name}" for name, dims in inputs.items())
    stored = {name: value for name, value in STORED.items() if f" {name}" in body}
    return net(f"({listed}) => (float[{result}] y)".replace("B", batch), body, **stored)


def data_of(inputs, result, body, count=6):
    sizes = {
        name: [int(x) if x.isdigit() else count for x in dims.split(", ")] for name, dims in inputs.items()
    }
    data = {name: normal(*shape, seed=index) for index, (name, shape) in enumerate(sizes.items())}
    return data | {"target": run_model(forward_of(inputs, result, body, "s1"), data)["y"]}


def assert_exact(forward, data):
    trainer, seen = pg.Trainer(step_of(forward, "mse", learning_rate=0), threads=1), []
    assert trainer.fit(data, batch_size=4, on_step=seen.append)[0] < 1e-10
    assert [at.samples for at in seen] == [4, 2]
    assert trainer.step(data) < 1e-10
    assert trainer.evaluate(data, 4).loss < 1e-10
    np.testing.assert_allclose(trainer.predict(data)["y"], data["target"], atol=1e-5)
    return trainer


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        *((name, batch) for name in CASES for batch in ("?", "4")),
        ("state", "2"),
        ("fixed time", "1"),
        ("last state", "1"),
        ("state first", "s1"),
    ],
)
def test_each_input_is_cut_along_its_own_axis(name, batch):
    assert_exact(forward_of(*CASES[name], batch), data_of(*CASES[name]))


def test_a_held_out_part_keeps_each_sample_with_its_state():
    trainer, data = pg.Trainer(step_of(forward_of(*CASES["state"], "n"), "mse")), data_of(*CASES["state"], 30)
    assert [trainer.evaluate(part, 4).loss for part in pg.hold_out(data, 0.4)] == pytest.approx(
        [0, 0], abs=1e-10
    )


@pytest.mark.parametrize(("time", "batch"), [("seq", "s1"), ("s0", "batch"), ("5", "N")])
def test_names_tell_where_the_nodes_do_not(time, batch):
    shape = f"float[{time}, {batch}, 3]"
    x = normal(5, 6, 3)
    forward = net(f"({shape} x) => ({shape} y)", "y = MatMul(x, w)", w=(3, 3))
    assert_exact(forward, {"x": x, "target": run_model(forward, {"x": x})["y"]})


CLASSES = ({"x": "B, 3", "k": "s0, 3"}, "B, s0", "a = MatMul(x, w) t = Transpose(k) y = MatMul(a, t)")
DOUBTFUL = {
    "pairs": ({"x": "B, 3", "k": "B, B"}, "B, 3", "a = MatMul(x, w) y = MatMul(k, a)"),
    "fixed rows": ({"x": "6, B, 3"}, "6, B, 3", "y = MatMul(x, w)"),
    "crossed": (CLASSES[0], "B, 1", CLASSES[2].replace("y =", "c =") + " y = ReduceMax<axes = [1]>(c)"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_data_is_not_cut_where_the_graph_cannot_tell(name):
    trainer, data = pg.Trainer(step_of(forward_of(*DOUBTFUL[name], "s1"), "mse")), data_of(*DOUBTFUL[name])
    with pytest.raises(pg.PoolGradError, match="cannot be cut into batches"):
        trainer.fit(data, batch_size=4)
    assert trainer.fit(data)[0] < 1e-10


def test_the_time_of_one_sequence_is_never_shuffled():
    body = "u = Unsqueeze(x, one) all = GRU<hidden_size = 3>(u, gw, gr) y = Squeeze(all, both)"
    stored = {"gw": (1, 9, 3), "gr": (1, 9, 3), "one": [1], "both": [1, 2]}
    forward, x = net("(float[s0, 3] x) => (float[s0, 3] y)", body, **stored), normal(6, 3)
    trainer, data = pg.Trainer(step_of(forward, "mse")), {"x": x, "target": run_model(forward, {"x": x})["y"]}
    with pytest.raises(pg.PoolGradError, match="combines the items along axis 0 of 'x'"):
        trainer.fit(data, batch_size=4)
    assert trainer.fit(data)[0] < 1e-10


def test_a_state_of_the_wrong_length_is_refused():
    trainer, data = pg.Trainer(step_of(forward_of(*CASES["state"], "n"), "mse")), data_of(*CASES["state"])
    with pytest.raises(pg.PoolGradError, match="6 in 'x', 5 in 'h'"):
        trainer.fit(data | {"h": data["h"][:, :5]})
