"""Judges a model in another tool's dialect by PyTorch's gradient."""

import numpy as np
import torch

import onnx_poolgrad as pg
from tests.support.corpus import ROOT
from tests.support.sessions import run_model
from tests.support.small_nets import normal

DIALECTS = ROOT / "models" / "dialects"


def backward(function, x):
    """Y, a made-up dY, and PyTorch's dX for it, worked out in float64."""
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = function(leaf)
    dy = normal(*y.shape, seed=1)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return y.detach().numpy().astype(np.float32), dy, leaf.grad.numpy()


def assert_gives(model, feeds, expected, **options):
    """Both on the native kernels and as standard operators."""
    for target in ("custom", "standard"):
        results = run_model(pg.rewrite(model, target, **options), feeds, library=target == "custom")
        for name, wanted in expected.items():
            assert results[name].shape == np.shape(wanted), (target, name)
            np.testing.assert_allclose(results[name], wanted, 1e-5, 1e-5, err_msg=f"{name} on {target}")
