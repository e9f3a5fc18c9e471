"""SeededDropout, CrossEntropy and EmbeddingGrad."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.custom_ops.judging import (
    ABSENT,
    KEY,
    PRIME,
    assert_near,
    assert_refuses,
    dropout_factors,
    leaf,
    normal,
    on_each_isa,
)

LOSS_OUTPUTS = ["losses", "dLogits"]


@pytest.mark.parametrize("key", [KEY, np.int64([PRIME - 1] * 4), np.int64([1, PRIME - 9, 0, 0])], ids=str)
@pytest.mark.parametrize(
    ("shape", "ratio"), [((), 0.1), ((0, 3), 0.5), ((37,), 0.0), ((301, 333), 0.3)], ids=str
)
def test_dropout_follows_its_hash(shape, ratio, key):
    x, addend = normal(0, *shape), normal(1, *shape)
    expected = x * np.float32(dropout_factors(shape, ratio, key))
    for given, added in [(ABSENT, 0), (addend, addend)]:
        for (y,) in on_each_isa("SeededDropout", {"X": x, "key": key, "Addend": given}, ["Y"], ratio=ratio):
            np.testing.assert_array_equal(y, expected + added)


def test_dropout_drops_its_share_even_of_infinities():
    feeds = {"X": np.full(100_000, np.inf, np.float32), "key": KEY, "Addend": ABSENT}
    for (y,) in on_each_isa("SeededDropout", feeds, ["Y"], ratio=0.25):
        assert np.mean(y == 0) == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize(
    ("changes", "ratio", "message"),
    [
        ({"key": KEY[:0]}, 0.5, r"key has shape \[0\], expected \[4\]"),
        ({"key": np.int64([1, 2, PRIME, 4])}, 0.5, f"key holds {PRIME}, expected values from 0"),
        ({"key": -KEY}, 0.5, "key holds -1234567891"),
        ({}, 1.0, "ratio is 1, expected at least 0 and less than 1"),
    ],
)
def test_bad_dropout(changes, ratio, message):
    feeds = {"X": normal(0, 5), "key": KEY, "Addend": ABSENT}
    assert_refuses("SeededDropout", feeds, ["Y"], changes, message, ratio=ratio)


def loss_feeds(rows, classes):
    labels = np.random.default_rng(0).integers(0, classes, rows)
    return {"Logits": normal(1, rows, classes) * 5 + 300, "labels": labels, "shares": normal(2, rows)}


@pytest.mark.parametrize(("rows", "classes"), [(0, 5), (9000, 2), (70, 1001), (3, 250_000)])
def test_cross_entropy(rows, classes):
    feeds = loss_feeds(rows, classes)
    feeds["Logits"][np.arange(rows // 2), feeds["labels"][: rows // 2] - 1] = -np.inf
    logits = leaf(feeds["Logits"])
    expected = functional.cross_entropy(logits, torch.tensor(feeds["labels"]), reduction="none")
    expected.backward(leaf(feeds["shares"]))
    for losses, gradient in on_each_isa("CrossEntropy", feeds, LOSS_OUTPUTS):
        assert_near(losses, expected, 3e-7)
        assert_near(gradient, logits.grad, 5e-7)


def test_a_row_without_a_share_is_never_looked_at():
    feeds = loss_feeds(3, 21)
    feeds["shares"][1], feeds["labels"][1], feeds["Logits"][1:, 4] = 0, -100, np.nan
    for losses, gradient in on_each_isa("CrossEntropy", feeds, LOSS_OUTPUTS):
        assert losses[0] > 0
        assert [losses[1], *gradient[1]] == [0] * 22
        assert np.isnan([losses[2], *gradient[2]]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": np.int64([0, 5, 0])}, "labels holds 5 in row 1, which is out of range: expected 0 to 4"),
        ({"labels": np.int64([0, 0, -1])}, "labels holds -1 in row 2"),
        ({"shares": normal(0, 2)}, r"shares has shape \[2\], expected \[3\]"),
        ({"Logits": normal(0, 3, 5, 1)}, "Logits has rank 3, expected 2"),
    ],
)
def test_bad_cross_entropy(changes, message):
    assert_refuses("CrossEntropy", loss_feeds(3, 5), LOSS_OUTPUTS, changes, message)


def embedding_feeds(shape, table):
    indices = np.asarray(np.random.default_rng(0).integers(-table[0], table[0], shape))
    return {"dY": normal(1, *shape, table[1]), "indices": indices, "x_shape": np.int64(table)}


@pytest.mark.parametrize(
    ("shape", "table"),
    [((), (3, 1)), ((0, 4), (5, 6)), ((9, 200), (50, 43)), ((4, 30), (50_000, 64))],
    ids=str,
)
def test_embedding_gradient(shape, table):
    feeds, weight = embedding_feeds(shape, table), leaf(np.zeros(table))
    functional.embedding(torch.tensor(feeds["indices"] % table[0]), weight).backward(leaf(feeds["dY"]))
    for (dx,) in on_each_isa("EmbeddingGrad", feeds, ["dX"]):
        assert_near(dx, weight.grad, 5e-7)
    named = np.unique(feeds["indices"] % table[0])
    for sums, rows in on_each_isa("SparseEmbeddingGrad", feeds, ["dRows", "rows"]):
        assert len(rows) == min(feeds["indices"].size, table[0])
        np.testing.assert_array_equal(rows, named.take(range(len(rows)), mode="clip") if len(rows) else [])
        assert_near(sums[: len(named)], weight.grad[named], 5e-7)
        assert not sums[len(named) :].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"indices": np.int64([0, 5])},
            "indices holds 5 at offset 1, which is out of range: expected -5 to 4",
        ),
        ({"indices": np.int64([-6, 0])}, "indices holds -6 at offset 0"),
        ({"x_shape": np.int64([5, 4])}, r"dY has shape \[2, 3\], expected \[2, 4\]"),
        ({"x_shape": np.int64([0, 3])}, "expected a row for the indices to name"),
        ({"x_shape": np.int64([5])}, r"x_shape is \[5\], expected 2 sizes"),
    ],
)
def test_bad_embedding(changes, message):
    assert_refuses("EmbeddingGrad", embedding_feeds((2,), (5, 3)), ["dX"], changes, message)
    assert_refuses("SparseEmbeddingGrad", embedding_feeds((2,), (5, 3)), ["dRows", "rows"], changes, message)
