"""Small nets as people write them, with plain names and round numbers to start from."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.sessions import run_model
from tests.support.weights import net, normal, traced, trained_by

DENSE = "g (float[n, 3] x) => (y) { h = MatMul(x, p) y = Add(h, q) }"


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        (DENSE, {"p": np.ones((3, 2)), "q": np.zeros(2)}),
        (DENSE, {"p": np.full((3, 1), 0.1), "q": np.zeros(1)}),
        ("g (float[n, 3] x) => (y) { y = MatMul(x, p) }", {"p": np.full((3, 2), 0.5)}),
        ("g (float[n, 1, 5] x) => (y) { y = Conv(x, p, q) }", {"p": np.ones((2, 1, 3)), "q": np.zeros(2)}),
        ("g (int64[n] x) => (y) { y = Gather(p, x) }", {"p": np.ones((3, 2))}),
        ("g (float[n, 3] x) => (y) { h = Mul(x, p) y = Add(h, q) }", {"p": np.ones(3), "q": np.zeros(3)}),
        (
            "g (float[n, 3, 4] x) => (y) { y = InstanceNormalization(x, p, q) }",
            {"p": np.ones(3), "q": np.zeros(3)},
        ),
        (
            "g (float[n, 3] x) => (y) { a = Gemm(x, p, q) h = Tanh(a) y = Gemm(h, p, q) }",
            {"p": np.ones((3, 3)), "q": np.zeros(3)},
        ),
        (
            "g (float[n, 3] x) => (y) { a = MatMul(x, p) h = Tanh(a) y = MatMul(h, q) }",
            {"p": np.eye(3, 4), "q": np.eye(4, 3)},
        ),
        ("g (int64[n] x) => (y) { h = Gather(p, x) y = MatMul(h, q) }", {"p": np.eye(3), "q": np.eye(3)}),
    ],
)
def test_each_tensor_of_a_layer_is_one_parameter_however_it_starts(text, stored):
    assert trained_by(net(text, stored)) == set(stored)


def test_a_sum_that_is_written_as_a_product_stays_one():
    text = "g (float[n, 3] x) => (y) { h = MatMul(x, w) y = MatMul(h, p) }"
    assert trained_by(net(text, {"w": normal(3, 3), "p": np.ones((3, 1))})) == {"w"}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_constant_weight_that_lost_its_name_is_known_by_its_bias():
    layer = nn.Linear(3, 2)
    nn.init.constant_(layer.weight, 1)
    assert len(trained_by(traced(layer, torch.zeros(2, 5, 3)))) == 2


def test_a_layer_that_starts_as_a_bilinear_filter_is_known_by_its_bias():
    text = "g (float[n, 1, 5] x) => (y) { h = ConvTranspose(x, weight, bias) y = Mul(h, w) }"
    stored = {"weight": [[[0.25, 0.75, 0.75, 0.25]]], "w": [0.3]}
    assert trained_by(net(text, stored | {"bias": normal(1)})) == {"weight", "bias", "w"}
    assert trained_by(net(text, stored | {"bias": [0]})) == {"w"}


def test_a_recurrent_layers_constant_weights_are_trained():
    text = "g (float[5, n, 3] x) => (y) { y = RNN<hidden_size = 2>(x, p, q) }"
    stored, renamed = {"p": np.ones((1, 2, 3)), "q": np.ones((1, 2, 2))}, {"p": "11", "q": "12"}
    assert trained_by(net(text, stored, "pytorch", renamed)) == {"11", "12"}


@pytest.mark.parametrize(
    ("sizes", "shape", "nodes"),
    [
        ((4,), (4,), "y = Mul(x, w)"),
        ((3, 2, 2), (3, 1, 1), "y = Mul(x, w)"),
        ((2, 3), (2, 3), "v = Identity(w) y = Mul(x, v)"),
    ],
)
def test_equal_rows_of_a_weight_do_not_pass_for_a_fixed_batch(sizes, shape, nodes):
    text = f"g (float{list(sizes)} x) => (float{list(sizes)} y) {{ {nodes} }}"
    step, x = pg.export_training_graph(net(text, {"w": np.ones(shape)}), "mse"), normal(*sizes)
    got = run_model(step, {"x": x, "target": 0 * x})["w_grad"]
    expected = (2 * x**2 / x.size).reshape(*shape, -1).sum(-1)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_classes_are_on_axis_one_where_the_labels_shape_would_show_a_mistake():
    x, w, labels = normal(2, 3, 5), normal(3, 1), np.arange(10).reshape(2, 5) % 3
    trainer = pg.Trainer(
        pg.export_training_graph(net("g (float[n, 3, 5] x) => (y) { y = Mul(x, w) }", {"w": w})), threads=1
    )
    expected = nn.functional.cross_entropy(torch.tensor(x * w), torch.tensor(labels))
    assert trainer.step({"x": x, "labels": labels}) == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(pg.PoolGradError, match="labels"):
        trainer.step({"x": x, "labels": labels[:, :3]})
