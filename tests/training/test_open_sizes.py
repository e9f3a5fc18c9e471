"""The ways in which files say that a size may be anything."""

import numpy as np
import pytest

import onnx_poolgrad as pg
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
