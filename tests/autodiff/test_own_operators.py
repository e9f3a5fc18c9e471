"""The operators that rules write: what fusion and the standard forms make of them."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.pytorch_calls import STACK_KEY
from tests.autodiff.cases import case
from tests.support.gradients import assert_gradients_match, backward_model, finite_differences
from tests.support.graphs import parse
from tests.support.sessions import run_model

IMAGE, SQUARE = (2, 3, 4, 5), (3, 3, 1, 1)
_CROP = 'coordinate_transformation_mode = "tf_crop_and_resize", mode = "linear", axes = [3, 2]'
LAYERS = [
    case("y = Conv<strides = [2, 1], pads = [1, 0, 0, 1]>(x, w, c)", x=IMAGE, w=(2, 3, 2, 2), c=(2,)),
    case("y = ConvTranspose<strides = [2, 2]>(x, w, c)", x=IMAGE, w=(3, 2, 3, 3), c=(2,)),
    case("y = ConvTranspose<strides = [2, 2], output_shape = [8, 10]>(x, w)", x=IMAGE, w=(3, 2, 3, 3)),
    case('y = Resize<mode = "linear">(x, "", "", n)', x=IMAGE, n=[2, 3, 7, 5]),
    case(f'y = Resize<{_CROP}>(x, roi, "", n)', x=IMAGE, roi=np.array([0.25, 0, 0.75, 1]), n=[4, 6]),
    case("y = SoftmaxCrossEntropyLoss<ignore_index = 1>(x, i)", x=(3, 4), i=[3, 1, 0]),
]


def nodes_of(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


@pytest.mark.parametrize("example", LAYERS, ids=str)
def test_the_reference_runs_them_as_they_are_written(example):
    """`check` judges a Gradient node by them."""
    forward, feeds = pg.reference.evaluator(example.model(np.float64)), example.feeds()
    seed = np.random.default_rng(0).standard_normal(np.shape(forward.run(None, feeds)[0]))
    backward = pg.reference.evaluator(backward_model(example.model(np.float64), example.wrt))
    got = backward.run([f"g/{name}" for name in example.wrt], {**feeds, "d/y": np.asarray(seed)})
    expected = {
        name: finite_differences(lambda given: {"y": forward.run(None, given)[0]}, feeds, {"y": seed}, name)
        for name in example.wrt
    }
    assert_gradients_match(dict(zip(example.wrt, got, strict=True)), expected, tolerance=1e-6)


@pytest.mark.parametrize("example", LAYERS[:3], ids=str)
def test_every_convolution_gradient_gets_a_kernel(example):
    step = pg.export_training_graph(example.model(), "none", wrt=example.wrt)
    ours = [node for node in step.graph.node if node.op_type.startswith("Convolution")]
    assert len(nodes_of(step, "ConvolutionWeightGrad")) == 1
    assert not any(given.name == "channels_last" for node in ours for given in node.attribute)


@pytest.mark.parametrize("between", ["Slice(a, s, e, i, k)", 'Resize(a, "", "", n)'])
def test_the_channels_stay_last_through_a_gradient(between):
    text = f"a = Conv(x, w) t = {between} y = Conv(t, v)"
    example = case(text, x=IMAGE, w=SQUARE, v=SQUARE, s=[1], e=[5], i=[3], k=[2], n=[2, 3, 8, 10])
    step = pg.export_training_graph(example.model(), "none", wrt=["w", "v"])
    assert len(nodes_of(step, "Transpose")) == 3  # of x, y and y_grad


@pytest.mark.parametrize(
    ("between", "selects"),
    [("Dropout(r, ratio, on)", False), ("Slice(r, s, e, i, k)", False), ("Sqrt(r)", True)],
)
def test_relu_selects_only_where_an_infinity_may_meet_a_dead_unit(between, selects):
    settings = {"ratio": np.array(0.25), "on": np.array(True), "s": [1], "e": [5], "i": [3], "k": [2]}
    example = case(f"r = Relu(x) t = {between} y = Conv(t, w)", x=IMAGE, w=SQUARE, **settings)
    (gradient,) = nodes_of(backward_model(example.model(), ["x"]), "ActivationGrad")
    assert selects != any(given.name == "by_product" for given in gradient.attribute)


_NORM = "<float[2] scale = {2, 3}, float[2] bias = {0, 1}, float[2] mean = {0, 0}, float[2] var = {1, 1}>"
_TRAINING = "BatchNormalization<training_mode = 1, momentum = 0.75>(x, scale, bias, mean, var)"


def test_a_batch_norm_under_a_gradient_node_moves_its_statistics():
    model = parse(f"""g (float[3, 2] x) => (float[3, 2] dx) {_NORM} {{
        z, m, v = {_TRAINING}
        y = Exp(z)
        dx = ai.onnx.preview.training.Gradient<xs = ["x"], y = "y">(x)
    }}""")
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    x = torch.tensor([[1.0, 2], [4, -1], [0, 5]], requires_grad=True)
    weights = torch.tensor([2.0, 3]), torch.tensor([0.0, 1])
    functional.batch_norm(x, None, None, *weights, training=True).exp().sum().backward()
    got = run_model(pg.rewrite(model), {"x": x.detach().numpy()})
    np.testing.assert_allclose(got["dx"], x.grad, atol=1e-4)
    np.testing.assert_allclose(got["mean_next"], 0.25 * x.detach().mean(0), rtol=1e-6)


@pytest.mark.parametrize("last", ["", "y = Exp(z)"])
def test_a_doubt_about_a_batch_norm_outlives_its_node(last):
    model = parse(
        f"g (float[3, 2] x) => (float[3, 2] {last[:1] or 'z'}) {_NORM} {{ z, m, v = {_TRAINING} {last} }}"
    )
    stack = 'y = Own.apply(x)\n  File "net.py", line 1, in forward\n'
    model.graph.node[0].metadata_props.add(key=STACK_KEY, value=stack)
    with pytest.raises(UnsupportedError, match="own backward"):
        backward_model(model, ["x"])


def test_the_gradients_come_before_the_statistics():
    model = parse(f"g (float[3, 2] x) => (float[3, 2] z) {_NORM} {{ z, m, v = {_TRAINING} }}")
    names = [value.name for value in pg.export_training_graph(model, "mse").graph.output]
    assert names == ["loss", "scale_grad", "bias_grad", "mean_next", "var_next"]
