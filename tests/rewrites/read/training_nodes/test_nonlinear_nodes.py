"""Activations, losses and normalisation against PyTorch's autograd."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_node

import onnx_poolgrad as pg
from tests.support.graphs import MICROSOFT, model_of
from tests.support.sessions import run_model


def noise(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


def autograd(function, dy, *inputs):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    y = function(*leaves)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def assert_lowered(nodes, feeds, expected, constants=None, opset=17, tolerance=2e-5):
    for symbolic, target in itertools.product(((), ("x", "dy", "labels")), ("standard", "custom")):
        model = pg.rewrite(model_of(nodes, feeds, list(expected), constants, symbolic, opset), target)
        assert target == "custom" or {node.domain for node in model.graph.node} == {""}
        got = run_model(model, feeds, library=target == "custom")
        for name, truth in expected.items():
            assert got[name].shape == truth.shape
            np.testing.assert_allclose(got[name], truth, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("op", "gradient", "saved", "given", "function"),
    [
        ("Relu", "ReluGrad", "y", {}, F.relu),
        ("LeakyRelu", "LeakyReluGrad", "y", {"alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
        ("LeakyRelu", "LeakyReluGrad", "y", {"alpha": -0.5}, lambda x: F.leaky_relu(x, -0.5)),
        ("Sigmoid", "SigmoidGrad", "y", {}, torch.sigmoid),
        ("Tanh", "TanhGrad", "y", {}, torch.tanh),
        ("Softmax", "SoftmaxGrad_13", "y", {"axis": 1}, lambda x: F.softmax(x, 1)),
        ("Softmax", "SoftmaxGrad_13", "y", {}, lambda x: F.softmax(x, -1)),
        ("LogSoftmax", "LogSoftmaxGrad_13", "y", {"axis": -2}, lambda x: F.log_softmax(x, -2)),
        ("Gelu", "GeluGrad", "x", {}, F.gelu),
        ("FastGelu", "FastGeluGrad", "x", {}, lambda x: F.gelu(x, approximate="tanh")),
        ("QuickGelu", "QuickGeluGrad", "x", {}, lambda x: x * torch.sigmoid(1.702 * x)),
        ("QuickGelu", "QuickGeluGrad", "x", {"alpha": 1.0}, F.silu),
    ],
)
def test_activation(op, gradient, saved, given, function):
    x, dy = noise((2, 3, 5), (2, 3, 5))
    nodes = [
        make_node(op, ["x"], ["y"], domain=MICROSOFT if "Gelu" in op else "", **given),
        make_node(gradient, ["dy", saved], ["dx"], domain=MICROSOFT, **given),
    ]
    assert_lowered(
        nodes, {"x": 3 * x, "dy": dy}, dict(zip(["y", "dx"], autograd(function, dy, 3 * x), strict=True))
    )


def test_a_dead_relu_stops_an_infinite_gradient():
    feeds = {"x": np.float32([0, 0, 2]), "dy": np.float32([np.inf, np.nan, 3])}
    node = make_node("ReluGrad", ["dy", "x"], ["dx"], domain=MICROSOFT)
    assert_lowered([node], feeds, {"dx": np.float32([0, 0, 3])})


def test_a_dead_relu_under_a_root_gets_no_nan():
    nodes = [
        make_node("Relu", ["x"], ["y"]),
        make_node("Sqrt", ["y"], ["root"]),
        make_node("MatMul", ["dy", "weight"], ["d_root"]),
        make_node("Div", ["d_root", "root"], ["twice"]),
        make_node("Mul", ["twice", "half"], ["d_y"]),
        make_node("ReluGrad", ["d_y", "y"], ["dx"], domain=MICROSOFT),
    ]
    feeds = {"x": np.float32([[-1, 4]]), "dy": np.float32([[2]])}
    constants = {"weight": np.float32([[1, 6]]), "half": np.float32(0.5)}
    assert_lowered(nodes, feeds, {"dx": np.float32([[0, 3]])}, constants)


@pytest.mark.parametrize("training", [True, False])
def test_dropout_gradient_uses_the_forward_mask(training):
    nodes = [
        make_node("Dropout", ["x", "ratio", "training"], ["y", "mask"]),
        make_node("DropoutGrad", ["x", "mask", "ratio", "training"], ["dx"], domain=MICROSOFT),
    ]
    feeds = {"x": np.ones(200, np.float32), "training": np.array(training)}
    got = run_model(pg.rewrite(model_of(nodes, feeds, ["y", "dx"], {"ratio": np.float32(0.75)})), feeds)
    assert set(got["dx"]) == ({0, 4} if training else {1})
    np.testing.assert_array_equal(got["dx"], got["y"])


@pytest.mark.parametrize("pixels", [(), (3, 2)])
@pytest.mark.parametrize("ignored", [None, 1, -100])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction, weighted, ignored, pixels):
    labels = np.arange(5 * np.prod(pixels, dtype=int)).reshape(5, *pixels) % 4
    labels[0] = ignored or 0
    x, dy = noise((5, 4, *pixels), labels.shape if reduction == "none" else ())
    weights = {"weights": np.float32([0.5, 2, 1, 3])} if weighted else {}
    given = {"reduction": reduction} | ({} if ignored is None else {"ignore_index": ignored})
    nodes = [
        make_node("SoftmaxCrossEntropyLoss", ["x", "labels", *weights], ["y", "log_prob"], **given),
        make_node(
            "SoftmaxCrossEntropyLossGrad",
            ["dy", "log_prob", "labels", *weights],
            ["dx"],
            domain=MICROSOFT,
            **given,
        ),
    ]
    weight = torch.tensor(weights["weights"], dtype=torch.float64) if weighted else None
    y, dx = autograd(lambda x: F.cross_entropy(x, torch.tensor(labels), weight, **given), dy, x)
    assert_lowered(nodes, {"x": x, "labels": labels, "dy": dy}, {"y": y, "dx": dx}, weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 2e-2)])
@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5), (2, 3, 9, 8), (2, 3, 2, 3, 4)])
def test_batch_norm(shape, dtype, tolerance):
    x, dy, scale, bias, mean, variance = (array.astype(dtype) for array in noise(shape, shape, 3, 3, 3, 3))
    x += 5
    nodes = [
        make_node(
            "BatchNormInternal",
            ["x", "scale", "bias", "mean", "variance"],
            ["y", "mean_next", "variance_next", "saved_mean", "inverse"],
            domain=MICROSOFT,
            momentum=0.8,
            epsilon=1e-3,
        ),
        make_node(
            "BatchNormalizationGrad",
            ["dy", "x", "scale", "saved_mean", "inverse"],
            ["dx", "dscale", "dbias"],
            domain=MICROSOFT,
        ),
    ]
    truth = autograd(lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=1e-3), dy, x, scale, bias)
    axes = (0, *range(2, len(shape)))
    expected = dict(zip(["y", "dx", "dscale", "dbias"], truth, strict=True))
    expected["mean_next"] = 0.8 * mean + 0.2 * x.mean(axes, float)
    expected["variance_next"] = 0.8 * variance + 0.2 * x.var(axes, float)
    feeds = {"x": x, "dy": dy, "scale": scale, "bias": bias, "mean": mean, "variance": variance}
    assert_lowered(nodes, feeds, expected, tolerance=tolerance)


@pytest.mark.parametrize("opset", [16, 17])
@pytest.mark.parametrize("axis", [-1, 1])
def test_layer_norm(axis, opset):
    shape = (2, 3, 5)
    x, dy, scale, bias = noise(shape, shape, shape[axis:], shape[axis:])
    saved = ["mean", "inverse"]
    nodes = [
        make_node("LayerNormalization", ["x", "scale", "bias"], ["y", *saved], axis=axis),
        make_node(
            "LayerNormalizationGrad",
            ["dy", "x", "scale", *saved],
            ["dx", "ds", "db"],
            domain=MICROSOFT,
            axis=axis,
        ),
    ]
    truth = autograd(lambda x, w, b: F.layer_norm(x, shape[axis:], w, b), dy, x, scale, bias)
    feeds = {"x": x, "dy": dy, "scale": scale, "bias": bias}
    assert_lowered(nodes, feeds, dict(zip(["y", "dx", "ds", "db"], truth, strict=True)), opset=opset)


def test_division_with_broadcasting():
    x, z, dy = noise((2, 1, 5), (3, 1), (2, 3, 5))
    _, dx, dz = autograd(torch.div, dy, x, z)
    node = make_node("DivGrad", ["dy", "x", "z"], ["dx", "dz"], domain=MICROSOFT)
    assert_lowered([node], {"x": x, "z": z, "dy": dy}, {"dx": dx, "dz": dz})
