"""Rearrange and BandedProduct."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.custom_ops.judging import assert_near, assert_refuses, normal, on_each_isa


@pytest.mark.parametrize("shape", [(3, 2, 58), (70, 1, 130), (5, 3, 4, 33), (2, 0, 3), (40_000,)], ids=str)
def test_each_order_of_axes_with_and_without_pads(shape):
    x, random = normal(0, *shape), np.random.default_rng(0)
    for order in itertools.permutations(range(len(shape))):
        margins = random.choice([0, 0, 2, -1], (len(shape), 2))
        margins[np.array(shape) < 2] **= 2
        padded = functional.pad(torch.from_numpy(x), margins[::-1].flatten().tolist()).numpy()
        for source, pads in ((x, None), (padded, margins.T.flatten().tolist())):
            for (y,) in on_each_isa("Rearrange", {"X": x}, ["Y"], perm=order, pads=pads):
                np.testing.assert_array_equal(y, source.transpose(order), strict=True)


@pytest.mark.parametrize("columns", [1, 7, 21, 640])
def test_a_banded_product(columns):
    w, x = np.triu(np.tril(normal(0, 40, 25), 2), -3), normal(1, 9, 25, columns)
    for (y,) in on_each_isa("BandedProduct", {"W": w, "X": x}, ["Y"]):
        assert_near(y, np.float64(w) @ x)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"perm": [0, 0]}, r"perm is \[0, 0\], expected an order"),
        ({"perm": [0, 2, 1]}, "X has rank 2, expected 3"),
        ({"perm": [0, 1], "pads": [1, 1]}, "expected 4 values"),
        ({"perm": [0, 1], "pads": [-3, 0, 5, 0]}, "expected one that the pads .* fit"),
    ],
)
def test_a_bad_rearrangement(attributes, message):
    assert_refuses("Rearrange", {"X": normal(0, 2, 3)}, ["Y"], {}, message, **attributes)


@pytest.mark.parametrize(
    ("w", "message"), [((4, 2), r"W has shape \[4, 2\], expected \[4, 3\]"), ((3,), "ranks 1 and 3")]
)
def test_weights_that_do_not_fit(w, message):
    assert_refuses("BandedProduct", {"W": normal(0, *w), "X": normal(1, 2, 3, 5)}, ["Y"], {}, message)
