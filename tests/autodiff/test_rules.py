"""Each rule, as onnxruntime runs it in float32, against float64 finite differences of the forward graph."""

import re

import numpy as np
import pytest
import torch

from onnx_poolgrad import reference
from onnx_poolgrad.autodiff.registry import RULES
from tests.autodiff.cases import CASES, IMAGE, case, parse_nodes
from tests.autodiff.fused_cases import FUSED_CASES
from tests.support.gradients import assert_gradients_match, finite_differences, gradients

# The rules that cast or write constants, of those whose forward op onnxruntime has in all three types.
_TYPED = (
    "Pow",
    "Clip",
    "GroupNorm",
    "BatchNorm",
    "LayerNorm",
    "GlobalAverage",
    "ReduceMean<keep",
    "Negative",
)
OTHER_TYPES = [next(example for example in CASES if op in example.text) for op in _TYPED]


def expected_gradients(example):
    evaluator = reference.evaluator(example.model(np.float64, text=example.twin))

    def forward(feeds):
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    feeds, rng = example.feeds(), np.random.default_rng(0)
    seeds = {
        name: np.array(rng.standard_normal(np.shape(y)), np.float32) for name, y in forward(feeds).items()
    }
    return seeds, {name: finite_differences(forward, feeds, seeds, name) for name in example.wrt}


@pytest.mark.parametrize("example", CASES, ids=str)
def test_rule_matches_finite_differences(example):
    seeds, expected = expected_gradients(example)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), example.feeds(np.float32), seeds, example.wrt)
        assert_gradients_match(got, expected, tolerance=2e-5)


@pytest.mark.parametrize("example", OTHER_TYPES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 2e-2)])
def test_other_float_types(example, dtype, tolerance):
    seeds, expected = expected_gradients(example)
    seeds = {name: seed.astype(dtype) for name, seed in seeds.items()}
    got = gradients(example.model(dtype), example.feeds(dtype), seeds, example.wrt)
    assert {gradient.dtype for gradient in got.values()} == {np.dtype(dtype)}
    assert_gradients_match(got, expected, tolerance)


def test_every_rule_has_a_case():
    covered = {(node.domain, node.op_type) for example in CASES for node in parse_nodes(example.text)}
    # The driver makes the first from a training-mode BatchNormalization, and the others are tested below.
    apart = {("com.microsoft", "BatchNormInternal"), ("", "GridSample"), ("", "AffineGrid")}
    apart |= {("", "RoiAlign"), ("", "MaxRoiPool")}  # in tests/operators
    apart |= {("onnx_poolgrad", "Activation"), ("onnx_poolgrad", "Normalization")}  # in test_recognition.py
    apart |= {(node.domain, node.op_type) for example in FUSED_CASES for node in parse_nodes(example.text)}
    quantized = re.compile("[Qq]uantize|Integer|^Q[ALE]|NBits|Bnb4")  # in test_quantized.py
    assert {key for key in RULES.keys() - covered - apart if not quantized.search(key[1])} == set()


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize(
    ("x_shape", "grid_shape", "corners"), [(IMAGE, (2, 3, 2, 2), 0), ((1, 2, 2, 3, 4), (1, 2, 3, 2, 3), 1)]
)
def test_grid_sample_matches_pytorch(x_shape, grid_shape, corners, padding):
    text = f'y = GridSample<padding_mode = "{padding}", align_corners = {corners}>(x, grid)'
    example = case(text, low=-1.3, high=1.3, x=x_shape, grid=grid_shape)
    feeds = example.feeds(np.float32)
    x, grid = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    y = torch.nn.functional.grid_sample(x, grid, padding_mode=padding, align_corners=bool(corners))
    dy = y.detach().cos()
    y.backward(dy)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), feeds, {"y": dy.numpy()}, example.wrt)
        assert_gradients_match(got, {"x": x.grad.numpy(), "grid": grid.grad.numpy()}, tolerance=2e-5)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize(("theta_shape", "size"), [((2, 2, 3), IMAGE), ((2, 3, 4), (2, 1, 2, 3, 4))])
def test_affine_grid_matches_pytorch(theta_shape, size, corners):
    example = case(f"y = AffineGrid<align_corners = {corners}>(x, size)", x=theta_shape, size=list(size))
    feeds = example.feeds(np.float32)
    theta = torch.tensor(feeds["x"], requires_grad=True)
    y = torch.nn.functional.affine_grid(theta, size, align_corners=bool(corners))
    dy = y.detach().cos()
    y.backward(dy)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), feeds, {"y": dy.numpy()}, ["x"])
        assert_gradients_match(got, {"x": theta.grad.numpy()}, tolerance=2e-5)
