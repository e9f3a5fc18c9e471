"""Activation and ActivationGrad."""

import numpy as np
import pytest

from tests.custom_ops.judging import (
    ABSENT,
    ACTIVATIONS,
    assert_near,
    assert_refuses,
    leaf,
    normal,
    on_each_isa,
)

ALPHA = 1.75


def forward(name, x, gate=ABSENT, alpha=ALPHA):
    return on_each_isa("Activation", {"X": x, "Gate": gate}, ["Y"], activation=name, alpha=alpha)


def backward(name, dy, x, gate=ABSENT, alpha=ALPHA):
    feeds = {"dY": dy, "X": x, "Gate": gate}
    return on_each_isa("ActivationGrad", feeds, ["dX", "dGate"], activation=name, alpha=alpha)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_slopes_along_the_line_and_on_the_kinks(name):
    x = np.float32([*np.linspace(-20, 20, 40_001), -3, -0.0, 0, 3, 6, 1e-20, -1e-20])
    judged = leaf(x)
    expected = ACTIVATIONS[name](judged, ALPHA)
    expected.sum().backward()
    for (y,) in forward(name, x):
        np.testing.assert_allclose(y, expected.detach(), rtol=1e-6, atol=1e-7)
    for dx, d_gate in backward(name, np.ones_like(x), x):
        np.testing.assert_allclose(dx, judged.grad, rtol=0, atol=1e-6)
        assert d_gate.shape == (0,)


@pytest.mark.parametrize("shape", [(), (0, 5), (3, 7, 11)], ids=str)
@pytest.mark.parametrize("name", ["relu", "silu", "gelu_tanh"])
def test_a_gate(name, shape):
    x, gate, dy = (normal(seed, *shape) for seed in range(3))
    leaves = leaf(x), leaf(gate)
    expected = ACTIVATIONS[name](leaves[0], ALPHA) * leaves[1]
    expected.backward(leaf(dy))
    for (y,) in forward(name, x, gate):
        assert_near(y, expected)
    for gradients in backward(name, dy, x, gate):
        for gradient, judged in zip(gradients, leaves, strict=True):
            assert_near(gradient, judged.grad)


@pytest.mark.parametrize("name", ["silu", "hard_swish", "gelu", "gelu_tanh", "mish", "relu"])
def test_huge_arguments_give_no_nan_and_a_nan_stays(name):
    huge = np.float32([1e4, 1e20, 3e38, np.inf])
    x = np.float32([*huge, *-huge, np.nan])
    for (y,) in forward(name, x):
        np.testing.assert_array_equal(y, [*huge, 0, 0, 0, 0, np.nan])
    for dx, _ in backward(name, np.ones_like(x), x):
        assert dx[:8].tolist() == [1] * 4 + [0] * 4


@pytest.mark.parametrize(
    ("name", "dead"), [("relu", 0), ("relu6", 6), ("hard_swish", -3), ("leaky_relu", -1)]
)
def test_a_dead_unit_passes_nothing(name, dead):
    dy = np.float32([np.inf, -np.inf, np.nan] * 7)
    for dx, _ in backward(name, dy, np.full_like(dy, dead), alpha=0.0):
        assert dx.tolist() == [0] * 21


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"Gate": normal(0, 3)}, {}, r"Gate has shape \[3\], expected \[2, 3\], or \[0\] if absent"),
        ({"dY": normal(0, 3, 2)}, {}, r"dY has shape \[3, 2\], expected \[2, 3\]"),
        ({}, {"activation": "swish"}, "activation is 'swish', expected one of none, relu,"),
        ({}, {"activation": "leaky_relu", "alpha": -1.0}, "alpha is -1, expected a slope of at least 0"),
    ],
)
def test_bad_input(changes, attributes, message):
    feeds = {"dY": normal(0, 2, 3), "X": normal(1, 2, 3), "Gate": ABSENT}
    assert_refuses("ActivationGrad", feeds, ["dX", "dGate"], changes, message, **attributes)
