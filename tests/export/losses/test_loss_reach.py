"""What the loss reads of a net, beside its prediction."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.heads import assert_loss, net, normal
from tests.support.training import names

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")


def test_the_constants_of_a_final_sigmoid_are_never_trained():
    forward = net("n = Neg(z) e = Exp(n) s = Add(one, e) y = Div(one, s)")
    assert names(pg.export_training_graph(forward, "bce", train="*").graph.output) == ["loss", "w_grad"]


def test_ctc_takes_the_lengths_that_the_model_gives():
    forward = net(
        "y = Identity(z) encoded_lengths = Sub(length, second)",
        x="n, t, 3",
        inputs=", int64[n] length",
        outputs="float[n, t, 4] y, int64[n] encoded_lengths",
    )
    step, labels = pg.export_training_graph(forward, "ctc"), np.array([[1, 2], [3, 3]])
    batch = {"x": normal(2, 6, 3), "length": np.array([4, 6]), "labels": labels}

    def judge(frames):
        return lambda z: functional.ctc_loss(
            z.log_softmax(2).transpose(0, 1), torch.tensor(labels), frames, [2, 2]
        )

    assert_loss(step, batch, judge([3, 5]))
    assert_loss(step, batch | {"logit_lengths": np.array([6, 4])}, judge([6, 4]))
