"""Normalization and NormalizationGrad."""

import numpy as np
import pytest
import torch

from tests.custom_ops import one_node
from tests.custom_ops.judging import (
    ABSENT,
    ACTIVATIONS,
    assert_near,
    assert_refuses,
    assert_same_bits,
    leaf,
    normal,
    on_each_isa,
)
from tests.support import native

OUTPUTS, GRADIENTS = ["Y", "mean", "inverse", "variance"], ["dX", "dScale", "dBias", "dSum"]
EACH_KIND = [
    ("batch", 1, (5, 9, 7, 20)),
    ("group", 4, (5, 9, 7, 20)),
    ("last", 1, (6, 9, 43)),
    ("rms", 1, (70, 43)),
]
SHAPES = [
    *EACH_KIND,
    ("batch", 1, (9, 1030)),
    ("batch", 1, (4, 61, 67, 3)),
    ("batch", 1, (2, 5, 19, 23, 48)),
    ("group", 6, (40, 500, 6)),
    ("group", 3, (2, 75, 75, 33)),
    ("group", 2, (7, 16)),
    ("last", 1, (9001,)),
    ("last", 1, (700, 96)),
]


def forward_feeds(x, **given):
    names = ["scale", "bias", "Addend", "given_mean", "given_inverse"]
    return {"X": x, **dict.fromkeys(names, ABSENT), **given}


def backward_feeds(dy, x, **given):
    return {
        "dY": dy,
        "X": x,
        **dict.fromkeys(["scale", "bias", "Y", "mean", "inverse", "Addend"], ABSENT),
        **given,
    }


def parameters(channels):
    return {"scale": normal(2, channels), "bias": normal(3, channels)}


def standardised(x, over, groups, frozen=False):
    """The normalised value, and its mean, inverse and variance."""
    channels = x.shape[-1]
    view, shape = {
        "batch": ((1, -1, channels, 1), [-1]),
        "group": ((len(x), -1, groups, channels // groups), [-1, groups]),
    }.get(over, ((-1, 1, 1, channels), [-1]))
    source = (x.detach() if frozen else x).reshape(view)
    mean = source.mean((1, 3), keepdim=True) * (over != "rms")
    variance = (source - mean).square().mean((1, 3), keepdim=True)
    inverse = (variance + 1e-5).rsqrt()
    value = ((x.reshape(view) - mean) * inverse).reshape(x.shape)
    return value, [each.detach().reshape(shape) for each in (mean, inverse, variance)]


def check(over, groups, shape, activation, residual=False, frozen=False, affine=True):
    x, dy, addend = normal(0, *shape) * 2 + 1, normal(1, *shape), normal(4, *shape)
    given = parameters(shape[-1]) if affine else {}
    leaves = [
        leaf(x),
        leaf(given.get("scale", np.ones(shape[-1]))),
        leaf(given.get("bias", np.zeros(shape[-1]))),
    ]
    value, statistics = standardised(leaves[0], over, groups, frozen)
    argument = value * leaves[1] + leaves[2] + torch.tensor(addend) * residual
    expected = ACTIVATIONS[activation](argument, 0.5)
    gradients = list(torch.autograd.grad(expected, [*leaves, argument], leaf(dy)))
    gradients[0] = gradients[0] + torch.tensor(addend) * residual
    attributes = {"over": over, "groups": groups, "activation": activation, "alpha": 0.5}
    given["Addend"] = addend if residual else ABSENT

    for y, *results in on_each_isa("Normalization", forward_feeds(x, **given), OUTPUTS, **attributes):
        for result, judged in zip([y, *results], [expected, *statistics], strict=True):
            assert_near(result, judged)
    feeds = backward_feeds(dy, x, **given, mean=results[0], inverse=results[1], Y=y if residual else ABSENT)
    attributes |= {"frozen": int(frozen), "with_sum": int(residual)}
    for results in on_each_isa("NormalizationGrad", feeds, GRADIENTS, **attributes):
        for result, judged in zip(results, gradients if residual else [*gradients[:3], ABSENT], strict=True):
            assert_near(result, judged, 5e-6)


@pytest.mark.parametrize(("over", "groups", "shape"), SHAPES, ids=str)
def test_shapes(over, groups, shape):
    check(over, groups, shape, "silu")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("over", "groups", "shape"), EACH_KIND[::2], ids=str)
def test_activations(over, groups, shape, activation):
    check(over, groups, shape, activation)


@pytest.mark.parametrize(
    "options",
    [{"residual": True}, {"frozen": True}, {"frozen": True, "residual": True}, {"affine": False}],
    ids=str,
)
@pytest.mark.parametrize(("over", "groups", "shape"), EACH_KIND, ids=str)
def test_options(over, groups, shape, options):
    check(over, groups, shape, "relu", **options)


@pytest.mark.parametrize("isa", native.ISAS)
@pytest.mark.parametrize(("over", "groups", "shape"), EACH_KIND, ids=str)
def test_recomputing_gives_the_same_bits(over, groups, shape, isa):
    """The bias all but cancels the first cell, so rounding decides which side of the kink that is on."""
    x, given = normal(0, *shape), parameters(shape[-1])
    attributes = {"over": over, "groups": groups, "activation": "relu", "isa": isa}
    value, _ = standardised(leaf(x), over, groups)
    given["bias"] = np.float32(-value.detach().numpy().reshape(-1, shape[-1])[0] * given["scale"])
    y, mean, inverse, _ = one_node.run("Normalization", forward_feeds(x, **given), OUTPUTS, **attributes)

    feeds = forward_feeds(x, **given, given_mean=mean, given_inverse=inverse)
    assert_same_bits(one_node.run("Normalization", feeds, OUTPUTS, **attributes), [y, ABSENT, ABSENT, ABSENT])
    feeds = backward_feeds(np.ones_like(x), x, **given, mean=mean, inverse=inverse)
    d_sum = one_node.run("NormalizationGrad", feeds, GRADIENTS, with_sum=1, **attributes)[3]
    np.testing.assert_array_equal(d_sum, y > 0)


@pytest.mark.parametrize(
    ("over", "groups", "shape"),
    [("batch", 1, (2_000_000, 2)), ("group", 2, (1, 250_000, 16)), ("last", 1, (2, 2_000_000))],
    ids=str,
)
def test_a_mean_far_from_zero_over_millions_of_cells(over, groups, shape):
    x = normal(0, *shape) + 1000
    x.flat[0] = 990
    _, statistics = standardised(leaf(x), over, groups)
    for isa in native.ISAS:
        results = one_node.run("Normalization", forward_feeds(x), OUTPUTS, 1, isa, over=over, groups=groups)
        for result, judged in zip(results[1:], statistics, strict=True):
            assert_near(result, judged, 1e-6)


@pytest.mark.parametrize(
    ("over", "shape", "statistics"),
    [
        ("batch", (0, 4, 6), (6,)),
        ("group", (0, 4, 6), (0, 1)),
        ("group", (2, 0, 6), (2, 1)),
        ("last", (0, 6), (0,)),
    ],
    ids=str,
)
def test_no_cells(over, shape, statistics):
    x = normal(0, *shape)
    y, mean, inverse, variance = one_node.run("Normalization", forward_feeds(x), OUTPUTS, over=over)
    assert y.shape == shape
    assert_same_bits([mean, variance], [np.zeros(statistics, np.float32)] * 2)
    feeds = backward_feeds(x, x, mean=mean, inverse=inverse)
    dx, d_scale, d_bias, _ = one_node.run("NormalizationGrad", feeds, GRADIENTS, over=over)
    assert dx.shape == shape
    assert d_scale.tolist() == d_bias.tolist() == [0] * 6


def test_a_dead_unit_keeps_an_infinite_gradient_out_of_the_sums():
    x = normal(0, 50, 11)
    y, mean, inverse, _ = one_node.run("Normalization", forward_feeds(x), OUTPUTS, activation="relu")
    results = [
        one_node.run(
            "NormalizationGrad",
            backward_feeds(
                np.where(y > 0, normal(1, 50, 11), np.float32(dead)), x, mean=mean, inverse=inverse
            ),
            GRADIENTS,
            activation="relu",
        )
        for dead in (0, np.inf)
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"X": normal(0, 6)}, {}, "X has rank 1, expected at least 2"),
        ({"scale": normal(0, 5)}, {}, r"scale has shape \[5\], expected \[6\], or \[0\] if absent"),
        ({"Addend": normal(0, 6)}, {}, r"Addend has shape \[6\], expected \[2, 3, 6\]"),
        ({"given_inverse": normal(0, 6)}, {}, r"given_mean has shape \[0\], expected \[6\]"),
        ({}, {"over": "group", "groups": 4}, "groups is 4, expected a divisor of X's 6 channels"),
        ({}, {"channels_last": 0}, "channels_last is 0, expected 1"),
        ({}, {"epsilon": -1.0}, "epsilon is -1, expected at least 0"),
        ({}, {"over": "layer"}, "over is 'layer', expected one of batch, group, last, rms"),
    ],
)
def test_bad_forward_input(changes, attributes, message):
    assert_refuses(
        "Normalization", forward_feeds(normal(0, 2, 3, 6)), OUTPUTS, changes, message, **attributes
    )


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"dY": normal(0, 6, 2)}, {}, r"dY has shape \[6, 2\], expected \[2, 6\]"),
        ({}, {"over": "last"}, r"inverse has shape \[6\], expected \[2\]"),
        ({"Y": normal(0, 2, 6)}, {"activation": "silu"}, "Y is present, expected"),
    ],
)
def test_bad_backward_input(changes, attributes, message):
    feeds = backward_feeds(normal(0, 2, 6), normal(1, 2, 6), mean=normal(2, 6), inverse=normal(3, 6))
    assert_refuses("NormalizationGrad", feeds, GRADIENTS, changes, message, **attributes)
