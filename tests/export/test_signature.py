"""The inference model takes what the user's file takes."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model

X = np.float32([[1, 2], [3, 5]])


def shipped(net, **options):
    trainer = pg.Trainer(pg.export_training_graph(net, "mse", "sgd", **options), threads=1)
    return pg.Trainer(trainer.step_graph(), threads=1).inference_model()


def test_adapters_can_still_be_swapped_in():
    net = parse("""g (float[N, 2] x, float[2, R] a, float[R, 2] b) => (float[N, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}> {
        m = MatMul(x, w)  p = MatMul(x, a)  q = MatMul(p, b)  y = Add(m, q) }""")
    for name, shape in (("a", (2, 0)), ("b", (0, 2))):
        net.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, np.float32), name))
    model = shipped(net, train="w")
    assert model.graph.input == net.graph.input
    for feeds in ({"x": X}, {"x": X, "a": X[:, :1], "b": X[:1]}):
        np.testing.assert_array_equal(run_model(model, feeds)["y"], run_model(net, feeds)["y"])


@pytest.mark.parametrize("batch", ["N", "1"])
def test_a_setting_and_a_switch_keep_their_effect_and_their_places(batch):
    net = parse(f"""g (float heat, float[{batch}, 2] x, bool raw) => (float[{batch}, 2] y)
        <float[2, 2] w = {{1, 2, 3, 4}}, float heat = {{2}}, bool raw = {{1}}> {{
        m = MatMul(x, w)  z = Div(m, heat)
        y = If(raw) <then_branch = a () => (float[?, 2] p) {{ p = Identity(z) }},
                     else_branch = b () => (float[?, 2] q) {{ q = Softmax(z) }}> }}""")
    model = shipped(net)
    assert model.graph.input == net.graph.input
    for more in ({}, {"heat": np.array(5, np.float32)}, {"raw": np.array(False)}):
        feeds = {"x": X[:1]} | more
        np.testing.assert_array_equal(run_model(model, feeds)["y"], run_model(net, feeds)["y"])


def test_a_weight_that_is_an_input_has_its_trained_value_as_the_default():
    net = parse("""g (float[N, 2] x, float[2, 2] w) => (float[N, 2] y)
        <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }""")
    trainer = pg.Trainer(pg.export_training_graph(net, "mse", "sgd", train="w"), threads=1)
    trainer.step({"x": X, "target": X}, 0.1)
    model = trainer.inference_model()
    assert model.graph.input == net.graph.input
    np.testing.assert_allclose(run_model(model, {"x": X})["y"], X @ trainer.state()["w"], rtol=1e-6)
