"""onnxruntime-training's nodes, other than pools, convolutions and Resize, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from onnx_poolgrad.errors import DataError, GeometryError
from onnx_poolgrad.reference.nodes import updates
from tests.support.pooling import assert_close
from tests.support.single_node import on_reference

SHAPE = np.array([3, 4, 5])


def run(op_type, inputs, outputs=1, **attributes):
    return on_reference(f"com.microsoft::{op_type}", inputs, outputs, **attributes)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def autograd(function, *inputs):
    """Y, a random dY, and the list of the inputs' gradients."""
    tensors = [torch.tensor(value, requires_grad=True) for value in inputs]
    y = function(*tensors)
    dy = normal(*y.shape, seed=9)
    return y.detach().numpy(), dy, [g.numpy() for g in torch.autograd.grad(y, tensors, torch.tensor(dy))]


def flattened(function):
    return lambda x: function(x.flatten(1), 1).reshape(x.shape)


@pytest.mark.parametrize(
    ("op_type", "attributes", "function"),
    [
        ("ReluGrad", {}, torch.relu),
        ("TanhGrad", {}, torch.tanh),
        ("SigmoidGrad", {}, torch.sigmoid),
        ("LeakyReluGrad", {}, functional.leaky_relu),
        ("LeakyReluGrad", {"alpha": 0.25}, lambda x: functional.leaky_relu(x, 0.25)),
        ("SoftmaxGrad_13", {}, lambda x: x.softmax(-1)),
        ("SoftmaxGrad_13", {"axis": 0}, lambda x: x.softmax(0)),
        ("LogSoftmaxGrad_13", {"axis": -2}, lambda x: x.log_softmax(1)),
        ("SoftmaxGrad", {}, flattened(torch.softmax)),
        ("LogSoftmaxGrad", {"axis": -2}, flattened(torch.log_softmax)),
    ],
)
def test_gradients_from_the_output(op_type, attributes, function):
    y, dy, dx = autograd(function, normal(*SHAPE))
    assert_close(run(op_type, [dy, y], **attributes), dx)


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("forward", "backward", "attributes", "biases", "function"),
    [
        ("Gelu", "GeluGrad", {}, 0, functional.gelu),
        ("FastGelu", "FastGeluGrad", {}, 0, tanh_gelu),
        ("QuickGelu", "QuickGeluGrad", {}, 0, lambda x: x * torch.sigmoid(1.702 * x)),
        ("QuickGelu", "QuickGeluGrad", {"alpha": 1.0}, 0, functional.silu),
        ("BiasGelu", "BiasGeluGrad_dX", {}, 1, lambda x, b: functional.gelu(x + b)),
        ("FastGelu", "BiasFastGeluGrad_dX", {}, 1, lambda x, b: tanh_gelu(x + b)),
    ],
)
def test_gradients_from_the_input(forward, backward, attributes, biases, function):
    inputs = [3 * normal(*SHAPE)] + [normal(5, seed=1)] * biases
    y, dy, gradients = autograd(function, *inputs)
    assert_close(run(forward, inputs, **attributes), [y])
    assert_close(run(backward, [dy, *inputs], **attributes), gradients[:1])


@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 5), (2, 4, 3, 2, 2)])
def test_batch_norm(shape):
    x, (scale, b, mean), var = normal(*shape), normal(3, 4, seed=1), np.arange(1.0, 5)
    running = [torch.tensor(mean), torch.tensor(var)]
    y, dy, gradients = autograd(
        lambda x, *affine: functional.batch_norm(x, *running, *affine, True, 0.25, 0.125), x, scale, b
    )
    outputs = run("BatchNormInternal", [x, scale, b, mean, var], 5, momentum=0.75, epsilon=0.125)
    # PyTorch's running variance is unbiased, ONNX's is not.
    biased = 0.75 * var + (running[1].numpy() - 0.75 * var) * (1 - 4 / x.size)
    assert_close(outputs[:3], [y, running[0].numpy(), biased])
    assert_close(run("BatchNormalizationGrad", [dy, x, scale, *outputs[3:]], 3, epsilon=0.125), gradients)


@pytest.mark.parametrize("axis", [-1, 1, 0])
def test_layer_norm(axis):
    x, (scale, b) = normal(*SHAPE), normal(2, *SHAPE[axis:], seed=1)
    y, dy, gradients = autograd(lambda x, *affine: functional.layer_norm(x, b.shape, *affine), x, scale, b)
    got, *statistics = on_reference("LayerNormalization", [x, scale, b], 3, axis=axis, stash_type=11)
    assert_close(got, y)
    assert_close(run("LayerNormalizationGrad", [dy, x, scale, *statistics], 3, axis=axis), gradients)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weights", [None, np.array([0.5, 2, 1, 0.25])])
@pytest.mark.parametrize("ignored", [None, 2, -100, 255])
def test_cross_entropy(reduction, weights, ignored):
    for shape in [(6, 4), (2, 4, 3, 5)]:
        scores, labels = normal(*shape), np.random.default_rng(0).integers(0, 4, (shape[0], *shape[2:]))
        settings = {"reduction": reduction} | ({} if ignored is None else {"ignore_index": ignored})
        labels.flat[::3] = ignored or 0
        given = [torch.tensor(labels), None if weights is None else torch.tensor(weights)]
        loss, d_loss, gradient = autograd(
            lambda x, given=given, settings=settings: functional.cross_entropy(x, *given, **settings), scores
        )
        got, log_prob = on_reference("SoftmaxCrossEntropyLoss", [scores, labels, weights], 2, **settings)
        assert_close(got, loss)
        assert_close(
            run("SoftmaxCrossEntropyLossGrad", [d_loss, log_prob, labels, weights], **settings), gradient
        )
        rest = [labels, weights, ignored]
        assert_close(run("SoftmaxCrossEntropyLossInternal", [scores, *rest], reduction=reduction), [loss])
        got = run(
            "SoftmaxCrossEntropyLossInternalGrad", [d_loss, log_prob, *rest, scores], reduction=reduction
        )
        assert_close(got, [gradient[0] + scores])


def test_ignoring_every_label_gives_no_gradient():
    inputs = [1.0, np.log(np.full((2, 4), 0.25)), [7, 7]]
    assert_close(run("SoftmaxCrossEntropyLossGrad", inputs, ignore_index=7), [np.zeros((2, 4))])


@pytest.mark.parametrize(("labels", "message"), [([0, 4], "is 4"), ([-1, 0], "is -1"), ([[0, 1]], "shape")])
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(DataError, match=message):
        on_reference("SoftmaxCrossEntropyLoss", [normal(2, 4), labels])


@pytest.mark.parametrize(
    ("bounds", "function"),
    [
        ([[1], [-1]], lambda x: x[1:-1]),
        ([[0, -3], [2**63 - 1, 9], [-1, 1], [2, 1]], lambda x: x[:, -3:, ::2]),
        ([[-1], [-(2**63)], [2], [-2]], lambda x: x.flip(2)[:, :, ::2]),
    ],
)
def test_slice_grad(bounds, function):
    _, dy, dx = autograd(function, normal(*SHAPE))
    assert_close(run("SliceGrad", [dy, SHAPE, *bounds]), dx)


@pytest.mark.parametrize("indices", [-1, [[3, 0], [0, -1]]])
def test_gather_grad(indices):
    _, dy, dx = autograd(lambda x: x[:, torch.tensor(indices)], normal(*SHAPE))
    assert_close(run("GatherGrad", [SHAPE, indices, dy], axis=-2), dx)


def test_gather_elements_and_nd_grads():
    picks = torch.tensor(np.random.default_rng(0).integers(0, 4, (3, 6, 2)))
    _, dy, dx = autograd(lambda x: x.gather(1, picks), normal(*SHAPE))
    assert_close(run("GatherElementsGrad", [dy, SHAPE, picks], axis=1), dx)
    _, dy, dx = autograd(lambda x: x[torch.arange(3)[:, None], picks[..., 0], picks[..., 1]], normal(*SHAPE))
    assert_close(run("GatherNDGrad", [SHAPE, picks, dy], batch_dims=1), dx)


def test_broadcast_gradients():
    a, b = normal(3, 1, 1, 5), normal(1, 4, 1, seed=1)
    _, dy, gradients = autograd(torch.div, a, b)
    assert_close(run("DivGrad", [dy, a, b], 2), gradients)
    _, dy, gradients = autograd(torch.add, a, b)
    for axes, gradient in zip(run("BroadcastGradientArgs", [a.shape, b.shape], 2), gradients, strict=True):
        assert_close(run("ReduceSumTraining", [dy, axes])[0].reshape(gradient.shape), gradient)


def test_dropout_grad_follows_the_forward_mask_and_mode():
    x = normal(20, 20)
    y, mask = on_reference("Dropout", [x, 0.25, True], 2, seed=1)
    assert 0.65 < mask.mean() < 0.85
    assert_close([y, *run("DropoutGrad", [x, mask, 0.25, True])], [x * mask / 0.75] * 2)
    assert_close(run("DropoutGrad", [x, mask, 0.25, False]), [x])


def test_split_undoes_concat():
    parts = [normal(2, length) for length in (3, 0, 1)]
    joined, lengths = run("ConcatTraining", parts, 2, axis=-1)
    assert_close(run("SplitTraining", [joined, lengths], 3, axis=-1), parts)
    with pytest.raises(GeometryError, match="expected 3 in all"):
        run("SplitTraining", [parts[0], lengths], 3, axis=-1)


def test_scale_and_accumulate():
    x = normal(3)
    assert_close(run("Scale", [x, [4]]) + run("Scale", [x, 4], scale_down=1), [x * 4, x / 4])
    assert_close(run("InPlaceAccumulatorV2", [x, 2 * x, [False]], 2)[1], 3 * x)
    assert_close(run("InPlaceAccumulatorV2", [x, 2 * x, [True]], 2)[1], 2 * x)


@pytest.mark.parametrize("mode", [0, 1])
def test_adamw(mode):
    weights, first, second = [normal(5)], [np.zeros(5)], [np.zeros(5)]
    parameter = torch.tensor(weights[0])
    optimizer = torch.optim.AdamW([parameter], lr=0.1, eps=0.01, weight_decay=0 if mode else 0.5)
    for step in (1, 2, 3):
        gradient = normal(5, seed=step)
        parameter.grad = torch.tensor(gradient)
        # Mode 1 is PyTorch's update with a larger epsilon, and the decay after it.
        optimizer.param_groups[0]["eps"] = 0.01 / (1 - 0.999**step) ** 0.5 if mode else 0.01
        optimizer.step()
        parameter *= 1 - 0.1 * 0.5 * mode
        inputs = np.array([0.1]), np.array([step]), weights, [gradient], first, second
        _, weights, first, second = updates.adamw_optimizer(
            *inputs, epsilon=0.01, weight_decay=0.5, adam_mode=mode
        )
        assert_close(weights, [parameter.numpy()])


def test_sgd():
    rate, weights, gradients = np.array([0.5]), [np.array([1.0, 2])], [np.array([4.0, -2])]
    assert_close(updates.sgd_optimizer_v2(rate, weights, gradients)[1], [np.array([-1.0, 3])])
    assert_close(updates.sgd_optimizer_v2(rate, weights, gradients, np.array([False]))[1], weights)
