import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import (
    assert_gradients_match,
    classifier,
    forward_of,
    labelled,
    segmenter,
    torch_loss,
)

ELEMENTWISE = {
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "bce": functional.binary_cross_entropy_with_logits,
}


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize("weights", [None, [0.2, 0.0, 3.0, 1.0]])
@pytest.mark.parametrize("ignored", [None, 255, -1, 2])
def test_cross_entropy(per_pixel, weights, ignored):
    net, batch = segmenter() if per_pixel else classifier(), labelled(9, per_pixel=per_pixel)
    settings = {
        "ignore_index": -100 if ignored is None else ignored,
        "weight": weights and torch.tensor(weights),
    }
    batch["labels"].flat[::4] = settings["ignore_index"]
    step = pg.export_training_graph(forward_of(net), class_weights=weights, ignore_index=ignored)
    assert_gradients_match(run_model(step, batch), net, torch_loss(net, batch, **settings))


@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_elementwise_loss(loss):
    net, x = segmenter(), labelled(3)["input"]
    target = np.random.default_rng(0).random((3, 4, 8, 8), np.float32)
    outputs = run_model(pg.export_training_graph(forward_of(net), loss), {"input": x, "target": target})
    assert_gradients_match(outputs, net, ELEMENTWISE[loss](net(torch.tensor(x)), torch.tensor(target)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", ELEMENTWISE)
def test_elementwise_loss_at_zero_and_far_out(loss, dtype):
    kind = "float" if dtype == np.float32 else "double"
    forward = parse(f"g ({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}", domains=())
    x, target = np.array([0, 0, 200, -200, 0.5], dtype), np.array([0, 1, 0, 1, 0.5], dtype)
    outputs = run_model(pg.export_training_graph(forward, loss, wrt="x"), {"x": x, "target": target})

    leaf = torch.tensor(x, requires_grad=True)
    expected = ELEMENTWISE[loss](leaf, torch.tensor(target))
    expected.backward()
    np.testing.assert_allclose(outputs["loss"], expected.item(), rtol=1e-6)
    np.testing.assert_allclose(outputs["x_grad"], leaf.grad, atol=1e-6)


def test_the_loss_can_be_put_before_a_softmax():
    net, batch = classifier().append(nn.Softmax(1)), labelled(5)
    forward = forward_of(net)
    step = pg.export_training_graph(forward, prediction=forward.graph.node[-1].input[0])
    assert_gradients_match(run_model(step, batch), net, torch_loss(net[:-1], batch))
    probabilities = run_model(pg.Trainer(step).inference_model(), {"input": batch["input"]})["output"]
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-6)
