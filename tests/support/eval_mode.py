"""Trains a small module here and in PyTorch, and compares the inference model with its eval()."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module
from tests.support.gradients import export_from_torch
from tests.support.sessions import run_model

X = torch.randn(3, 4, 3, 2, generator=torch.Generator().manual_seed(0)) * 2 + 1


def slow(*values):
    """A case for `.ci/slow eval-mode`, as the dynamo exporter takes seconds."""
    return pytest.param(*values, marks=pytest.mark.slow)


class Net(nn.Module):
    """A layer, and then some functions of the net and the layer's result side by side."""

    def __init__(self, *functions, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.functions, self.first = functions, nn.Conv2d(4, 4, 1)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        x = self.first(x).sin() + x
        return torch.cat([function(self, x).flatten(1) for function in self.functions], 1)


def exported(net, exporter, x=X, **options):
    """Tracing moves the running statistics, so the net goes on from where the file is."""
    if exporter == "module":
        return export_module(net, x, input_names=["input"], **options)
    if exporter == "torchscript":
        return export_from_torch(net, x, dynamo=False, dynamic=(), **options)
    return export_from_torch(net, x, dynamo=True, optimize=exporter == "optimized", **options)


def assert_is_eval(trainer, net, x=X):
    wanted, batch = copy.deepcopy(net).eval()(x).detach().numpy(), {"input": x.numpy()}
    shipped = run_model(trainer.inference_model(), batch, library=False)
    for results in (shipped, trainer.predict(batch)):
        np.testing.assert_allclose(next(iter(results.values())), wanted, rtol=2e-4, atol=2e-5)
    assert trainer.evaluate(batch | {"target": 0 * wanted}).loss == pytest.approx((wanted**2).mean(), 1e-4)


def trained_alike(forward, net, **options):
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd", **options), threads=1)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for x in (X, X.flip(1) * 2, X - 1):
        optimizer.zero_grad()
        (y := net(x)).square().mean().backward()
        optimizer.step()
        trainer.step({"input": x.numpy(), "target": np.zeros(y.shape)}, learning_rate=0.05)
    return trainer


def in_training(function):
    return lambda net, x: function(x) if net.training else x


def per_sample(x):
    return x.shape[0], 1, 1, 1


MASKS = [
    in_training(lambda x: x * x.new_empty(per_sample(x)).bernoulli_(0.7).div_(0.7)),
    in_training(lambda x: x * x.new_empty(per_sample(x)).bernoulli_(0.995) / 0.995),
    in_training(lambda x: x.div(0.4) * (0.4 + torch.rand(per_sample(x))).floor()),
    in_training(lambda x: torch.where(torch.rand_like(x) < 0.2, 0.0, x * 1.25)),
    in_training(lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)) * 2),
    in_training(lambda x: x * torch.bernoulli(1 - 0.2 * torch.ones_like(x)) / 0.8),
    lambda net, x: functional.dropout(x, 0.3, net.training),
    lambda net, x: functional.scaled_dot_product_attention(x, x, x, None, 0.3 * net.training),
]
