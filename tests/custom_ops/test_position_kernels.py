"""Rotation, GatheredProduct and its gradient."""

import numpy as np
import pytest
import torch

from tests.custom_ops.judging import assert_near, assert_refuses, leaf, normal, on_each_isa


@pytest.mark.parametrize("tables", [(1, 1, 7), (2, 5, 1), (2, 5, 7)], ids=str)
@pytest.mark.parametrize("half", [3, 32])
def test_rotation_multiplies_complex_numbers(half, tables):
    x, angles = normal(0, 2, 5, 7, 2 * half), normal(1, *tables, half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * np.float64(angles))
    cos, sin = np.cos(angles), np.sin(angles)
    feeds = {"X": x, "Cos": np.concatenate([cos, cos], 3), "Sin": np.concatenate([-sin, sin], 3)}
    for (y,) in on_each_isa("Rotation", feeds, ["Y"]):
        assert_near(y, np.concatenate([turned.real, turned.imag], 3))


def gathering():
    distances = np.clip(np.arange(45) - np.arange(70)[:, None], -30, 29)
    return {"X": normal(0, 3, 70, 20), "Table": normal(1, 3, 60, 20), "indices": distances + 30}


@pytest.mark.parametrize("shift", [0, -30], ids=["in a band", "from both ends"])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gathered_product(transposed, shift):
    feeds = gathering()
    feeds["indices"] += shift
    x, table = leaf(feeds["X"]), leaf(feeds["Table"])
    expected = 0.5 * (x @ table.mT).gather(2, torch.tensor(feeds["indices"] % 60).expand(3, -1, -1))
    expected, given = expected.mT if transposed else expected, {"scale": 0.5, "transposed": transposed}
    for (y,) in on_each_isa("GatheredProduct", feeds, ["Y"], **given):
        assert_near(y, expected)
    gradients = torch.autograd.grad(expected, [x, table], leaf(dy := normal(2, *expected.shape)))
    for results in on_each_isa("GatheredProductGrad", feeds | {"dY": dy}, ["dX", "dTable"], **given):
        for result, gradient in zip(results, gradients, strict=True):
            assert_near(result, gradient)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": np.full((70, 2), 60)}, "indices holds 60 at offset 0, which is out of range"),
        ({"indices": np.zeros((69, 2), np.int64)}, r"indices has shape \[69, 2\], expected \[70, 2\]"),
        ({"Table": normal(0, 1, 60, 20)}, r"Table has shape \[1, 60, 20\], expected \[3, 60, 20\]"),
    ],
)
def test_bad_input(changes, message):
    assert_refuses("GatheredProduct", gathering(), ["Y"], changes, message)


def test_tables_that_do_not_fit_are_refused():
    feeds = {"X": normal(0, 1, 2, 3, 4), "Cos": normal(0, 1, 1, 5, 4), "Sin": normal(0, 1, 1, 5, 4)}
    assert_refuses("Rotation", feeds, ["Y"], {}, r"Cos has shape \[1, 1, 5, 4\], expected whole rows")
