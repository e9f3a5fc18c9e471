"""The ways in which files say that a size may be anything."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.gradients import export_from_torch, torch_gradients
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import assert_gradients_match, classifier, forward_of, labelled, torch_loss


def test_a_batch_size_of_minus_one():
    net, batch = classifier(), labelled(5)
    forward = forward_of(net)
    for value in (*forward.graph.input, *forward.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    losses = pg.Trainer(pg.export_training_graph(forward)).fit(batch, batch_size=5)
    assert losses == pytest.approx([torch_loss(net, batch).item()], rel=1e-5)


def test_an_input_without_a_shape():
    net, batch = classifier(), labelled(5)
    forward = forward_of(net)
    for value in (*forward.graph.input, *forward.graph.output):
        value.type.tensor_type.ClearField("shape")
    assert_gradients_match(run_model(pg.export_training_graph(forward), batch), net, torch_loss(net, batch))


def test_a_placeholder_does_not_make_sizes_equal():
    forward = parse("g (float[None] x, float[None] z) => (float[n] y) { y = Mul(x, z) }")
    feeds = {"x": np.float32([2]), "z": np.float32([1, 2, 3]), "y_grad": np.ones(3, np.float32)}
    assert run_model(pg.export_training_graph(forward, "none", wrt="x"), feeds)["x_grad"].tolist() == [6]


@pytest.mark.parametrize("target", ["custom", "standard"])
def test_annotations_that_still_hold_the_sizes_of_an_input_opened_later(target):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 3, 3, 2), nn.BatchNorm2d(3))
    forward = onnx.shape_inference.infer_shapes(export_from_torch(net, torch.randn(2, 2, 7, 7), False, ()))
    for dim, name in zip(forward.graph.input[0].type.tensor_type.shape.dim[2:], "HW", strict=True):
        dim.dim_param = name
    x = torch.randn(2, 2, 11, 9)
    dy, expected = torch_gradients(net, x)
    step = pg.export_training_graph(forward, "none", wrt="input", target=target)
    outputs = run_model(step, {"input": x.numpy(), "output_grad": dy})
    for name in ("input", "0.weight"):
        np.testing.assert_allclose(outputs[f"{name}_grad"], expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("loss", ["none", "mse"])
def test_a_result_whose_sizes_bear_the_inputs_names_but_differ(loss):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 2, 1), nn.Tanh(), nn.AvgPool2d(2), nn.Softsign()
    net, x = nn.Sequential(*layers), torch.randn(2, 2, 6, 8, requires_grad=True)
    forward = export_from_torch(net, x, False, (0, 2, 3))
    forward.graph.output[0].type.CopyFrom(forward.graph.input[0].type)
    y, given = net(x), torch.randn(2, 2, 3, 4)
    ((y * given).sum() if loss == "none" else nn.functional.mse_loss(y, given)).backward()
    feeds = {"input": x.detach().numpy(), "output_grad" if loss == "none" else "target": given.numpy()}
    outputs = run_model(pg.export_training_graph(forward, loss, wrt="input"), feeds)
    np.testing.assert_allclose(outputs["input_grad"], x.grad, rtol=1e-4, atol=1e-6)
