"""Kinks, ties and zeros, where finite differences say nothing and PyTorch sets the convention."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.autodiff.cases import case, like_x
from tests.support.gradients import gradients

LINE = np.array([-7, -3, -1, -0.0, 0, 0.5, 1, 3, 6, 7])
TIES = np.array(
    [[[[1.0, 3, 3, 0], [3, 0, 0, 0]], [[0, 0, 0, 0], [0, 0, 0, 0]], [[2, 0, 0, 0], [2, 5, 0, 0]]]]
)
ROWS = np.array([[2.0, 3, 4], [0, 3, 4], [0, 0, 4], [0, 0, 0]])
_WINDOW = "kernel_shape = [2, 2], strides = [2, 2]"

KINKS = [
    ("y = Relu(x)", LINE, torch.relu),
    ("y = Abs(x)", LINE, torch.abs),
    ("y = LeakyRelu(x)", LINE, functional.leaky_relu),
    ("y = Elu<alpha = 0.5>(x)", LINE, lambda x: functional.elu(x, 0.5)),
    ("y = Selu(x)", LINE, functional.selu),
    ("y = HardSwish(x)", LINE, functional.hardswish),
    ("y = HardSigmoid<alpha = 0.16666667>(x)", LINE, functional.hardsigmoid),
    ("y = ThresholdedRelu(x)", LINE, lambda x: functional.threshold(x, 1, 0)),
    (like_x("s", 0.25) + "y = PRelu(x, s)", LINE, lambda x: functional.prelu(x, torch.tensor([0.25]))),
    (like_x("a", 0) + like_x("b", 6) + "y = Clip(x, a, b)", LINE, functional.relu6),
    (like_x("a", -1) + like_x("b", 3) + "y = Clip(x, a, b)", LINE, lambda x: x.clamp(-1, 3)),
    (like_x("a", 0) + "y = Max(x, a)", LINE, lambda x: torch.maximum(x, torch.tensor(0.0))),
    (like_x("a", 1) + "y = Min(a, x)", LINE, lambda x: torch.minimum(x, torch.tensor(1.0))),
    *((like_x("p", p) + "y = Pow(x, p)", abs(LINE), lambda x, p=p: x**p) for p in (0, 0.5, 1, 1.5, 2)),
    (like_x("z", 0) + "y = Pow(z, x)", abs(LINE), lambda x: torch.tensor(0.0) ** x),
    ("y = Pad(x, crop)", ROWS, lambda x: functional.pad(x, (-1, 2, 1, -2))),
    (
        'y = Pad<mode = "edge">(x, crop)',
        ROWS,
        lambda x: functional.pad(x[None], (-1, 2, 1, -2), "replicate")[0],
    ),
    ("y = Sqrt(x)", abs(LINE), torch.sqrt),
    ("t = Relu(x) y = Sqrt(t)", LINE, lambda x: x.relu().sqrt()),
    (like_x("a", 0) + "t = Clip(x, a) y = Sqrt(t)", LINE - 0.1, lambda x: x.clamp(min=0).sqrt()),
    (
        like_x("a", 0) + like_x("b", 6) + "t = Clip(x, a, b) y = Sqrt(t)",
        LINE,
        lambda x: functional.relu6(x).sqrt(),
    ),
    ("y = Softplus(x)", LINE * 30, functional.softplus),
    ("y = Elu(x)", LINE * 30, functional.elu),
    ("y = Mish(x)", LINE * 30, functional.mish),
    ("y = Gelu(x)", LINE * 30, functional.gelu),
    ("y = ReduceMax(x, last)", TIES, lambda x: x.amax(-1, keepdim=True)),
    ("y = ReduceMin<keepdims = 0>(x)", TIES, torch.min),
    ("y = ReduceProd(x, last)", ROWS, lambda x: x.prod(-1, keepdim=True)),
    ("y = ReduceL1(x, last)", ROWS, lambda x: x.norm(1, -1, keepdim=True)),
    ("y = ReduceL2(x, last)", ROWS, lambda x: x.norm(2, -1, keepdim=True)),
    (f"y = MaxPool<{_WINDOW}>(x)", TIES, lambda x: functional.max_pool2d(x, 2)),
    ("y = GlobalMaxPool(x)", TIES, lambda x: functional.adaptive_max_pool2d(x, 1)),
    (f"y = LpPool<{_WINDOW}>(x)", TIES, lambda x: functional.lp_pool2d(x, 2, 2)),
    (f"y = LpPool<{_WINDOW}, p = 3>(x)", TIES, lambda x: functional.lp_pool2d(x, 3, 2)),
    ("y = GlobalLpPool(x)", TIES, lambda x: x.norm(2, (2, 3), keepdim=True)),
]


@pytest.mark.parametrize(("text", "x", "function"), KINKS, ids=[" ".join(row[0].split()) for row in KINKS])
def test_gradient_is_pytorchs(text, x, function):
    tensor = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    y = function(tensor)
    dy = torch.linspace(1, 2, y.numel()).reshape(y.shape)
    (expected,) = torch.autograd.grad(y, tensor, dy)
    assert not expected.isnan().any()

    example = case(text, x=x, last=[-1], crop=[1, -1, -2, 2])
    got = gradients(example.model(), example.feeds(np.float32), {"y": dy.numpy()}, ["x"])
    np.testing.assert_allclose(got["x"], expected.numpy(), rtol=1e-5, atol=1e-6)
