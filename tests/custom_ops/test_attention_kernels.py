"""FusedAttention, BiasedAttention and their gradients."""

import itertools

import numpy as np
import pytest
import torch

from tests.custom_ops import one_node
from tests.custom_ops.judging import (
    ABSENT,
    KEY,
    assert_near,
    assert_refuses,
    dropout_factors,
    leaf,
    normal,
    on_each_isa,
)

OUTPUTS, GRADIENTS = ["Y", "Statistics"], ["dQ", "dK", "dV"]
LOWEST = np.finfo(np.float32).min
SCALE = 0.3


def operands(batch=2, heads=4, groups=2, queries=83, keys=107, key_width=20, value_width=33):
    return {
        "Q": normal(0, batch, heads, queries, key_width),
        "K": normal(1, batch, groups, keys, key_width),
        "V": normal(2, batch, groups, keys, value_width),
        "Bias": ABSENT,
        "key": KEY[:0],
    }


def judged(feeds, dy, bias, given):
    """Y, Statistics and the gradients."""
    leaves = [leaf(feeds[name]) for name in "QKV"] + ([] if bias is None else [leaf(bias)])
    k, v = (each.repeat_interleave(dy.shape[1] // each.shape[1], 1) for each in leaves[1:3])
    scores, added = SCALE * leaves[0] @ k.mT, sum(leaves[3:])
    mask = torch.tensor(feeds["Bias"] if feeds["Bias"].size else 0.0).double()
    if cap := given.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if given.get("overwrites"):
        scores = torch.where(mask == 0, scores + added, mask)
    else:
        scores = scores + (
            torch.where(mask == 0, added, mask) if given.get("overwrites_bias") else added + mask
        )
    right = 0 if given.get("causal") else given.get("right_window_size", 10**6)
    seen = torch.ones(scores.shape[2:]).tril(right).triu(-given.get("left_window_size", 10**6))
    scores = scores.masked_fill(seen == 0, -np.inf)
    largest = scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    powers = (scores - largest).exp()
    sums = powers.sum(-1, keepdim=True)
    y = powers / (sums + (sums == 0)) * torch.tensor(dropout_factors(scores.shape, given.get("ratio", 0))) @ v
    return y, torch.cat([largest, sums], -1).detach(), *torch.autograd.grad(y, leaves, leaf(dy))


def check(feeds, causal=0, ratio=0.0, time_first=0, bias=None, **attributes):
    """With a `bias` the operator is BiasedAttention, and the feeds' Bias is its Mask."""
    attributes |= {"scale": SCALE, "causal": causal, "ratio": ratio, "time_first": time_first}
    dy = normal(3, *feeds["Q"].shape[:3], feeds["V"].shape[3])
    expected_y, expected_statistics, *gradients = judged(feeds, dy, bias, attributes)

    def turned(array):
        return np.ascontiguousarray(array.swapaxes(1, 2)) if time_first else array

    op, mask = ("FusedAttention", "Bias") if bias is None else ("BiasedAttention", "Mask")
    feeds = {name: turned(feeds[name]) for name in "QKV"} | {
        mask: feeds["Bias"],
        "key": KEY if ratio else KEY[:0],
    }
    feeds |= {} if bias is None else {"Bias": bias}
    for y, statistics in on_each_isa(op, feeds, OUTPUTS, **attributes):
        assert_near(turned(y), expected_y)
        np.testing.assert_allclose(statistics, expected_statistics, rtol=5e-6, atol=5e-6)
    feeds = {"dY": turned(dy), **feeds, "Y": y, "Statistics": statistics}
    for results in on_each_isa(f"{op}Grad", feeds, [*GRADIENTS, "dBias"][: len(gradients)], **attributes):
        for result, gradient in zip(results[:3], gradients[:3], strict=True):
            assert_near(turned(result), gradient, 5e-6)
        if bias is not None and bias.shape[3] > 1:
            assert_near(results[3], gradients[3], 5e-6)
        elif bias is not None:  # A softmax ignores what is added to a whole row.
            np.testing.assert_allclose(results[3], gradients[3], atol=1e-4)


@pytest.mark.parametrize("time_first", [0, 1])
@pytest.mark.parametrize("ratio", [0.0, 0.25])
@pytest.mark.parametrize("causal", [0, 1])
def test_options(causal, ratio, time_first):
    check(operands(), causal, ratio, time_first)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 400, 400, 32, 32), (3, 3, 3, 200, 7, 64, 5), (2, 6, 1, 2, 300, 3, 128)], ids=str
)
@pytest.mark.parametrize("causal", [0, 1])
def test_sizes(sizes, causal):
    check(operands(*sizes), causal)


@pytest.mark.parametrize("shape", [(2, 4, 83, 107), (1, 4, 1, 107), (2, 1, 83, 1), (1, 1, 1, 1)], ids=str)
def test_a_bias_broadcasts(shape):
    check(operands() | {"Bias": normal(4, *shape)})


@pytest.mark.parametrize("nothing", [-np.inf, LOWEST])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["padding", "window"])
def test_masks(mask, causal, nothing):
    """Each has rows that see no key. With -inf they give nothing, and else they attend evenly."""
    query, key = np.ogrid[:220, :220]
    seen = (
        [[key < 70], [key >= 130], [key < 0]] if mask == "padding" else [[(key < query) & (key > query - 30)]]
    )
    check(operands(3, 2, 2, 220, 220) | {"Bias": np.float32(np.where(seen, 0, nothing))}, causal)


@pytest.mark.parametrize("fill", [-np.inf, -1e9, 0.5])
@pytest.mark.parametrize("shape", [(2, 1, 83, 107), (1, 4, 1, 107), (2, 1, 83, 1)], ids=str)
def test_a_bias_that_overwrites(shape, fill):
    bias = np.float32(np.where(normal(4, *shape) > 0, 0, fill))
    bias[0, 0, 0] = fill
    check(operands() | {"Bias": bias}, ratio=0.25, overwrites=1)


@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 4), (1, 83), (1, 107))), ids=str)
def test_a_trained_bias_broadcasts(shape):
    check(operands(), bias=normal(5, *shape))


@pytest.mark.parametrize("sizes", [(300, 3, 3, 49, 49, 8, 8), (2, 2, 1, 900, 900, 4, 4)], ids=str)
def test_a_bias_is_summed_over_several_waves(sizes):
    check(operands(*sizes), time_first=1, bias=normal(5, 1, sizes[1], *sizes[3:5]))


@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
@pytest.mark.parametrize("kind", [{}, {"overwrites": 1}, {"overwrites_bias": 1}], ids=str)
@pytest.mark.parametrize("softcap", [0.0, 1.5])
def test_a_bias_beside_a_mask(softcap, kind, fill):
    query, key = np.ogrid[:83, :107]
    mask = np.float32(np.where([[key > query + 40], [key < 2 * query]], 0, fill))
    check(operands() | {"Bias": mask}, ratio=0.25, bias=normal(5, 1, 4, 83, 107), softcap=softcap, **kind)


@pytest.mark.parametrize("window", [(1, 0), (30, 0), (5, 100), (130, 17)], ids=str)
@pytest.mark.parametrize("lengths", [(300, 300), (300, 90)], ids=str)
def test_a_window(window, lengths):
    feeds = operands(1, 2, 1, *lengths)
    check(feeds, ratio=0.25, left_window_size=window[0], right_window_size=window[1], softcap=2.0)


@pytest.mark.parametrize("width", [32, 70])
def test_mixed_precision_is_near_and_keeps_an_overflow(width):
    feeds, dy = operands(1, 2, 1, 210, 203, width, 40), normal(3, 1, 2, 210, 40)
    given = {"scale": SCALE, "causal": 1, "precision": "mixed"}
    expected_y, _, *gradients = judged(feeds, dy, None, given)
    for y, statistics in on_each_isa("FusedAttention", feeds, OUTPUTS, **given):
        assert_near(y, expected_y, 1e-3)
        inputs = {"dY": dy, **feeds, "Y": y, "Statistics": statistics}
        for result, gradient in zip(
            one_node.run("FusedAttentionGrad", inputs, GRADIENTS, **given), gradients, strict=True
        ):
            assert_near(result, gradient, 1e-3)
    dy[0, 0, 5, 5] = feeds["K"][0, 0, 7, 7] = np.inf
    for y, _ in on_each_isa("FusedAttention", feeds, OUTPUTS, **given):
        assert np.isfinite(y[:, :, :7]).all()
        assert np.isnan(y[:, :, 7:]).any()
    for results in on_each_isa(
        "FusedAttentionGrad", inputs | {"K": operands(1, 2, 1, 210, 203, width)["K"]}, GRADIENTS, **given
    ):
        assert not any(np.isfinite(result).all() for result in results)


def test_a_key_that_outweighs_its_mask_is_not_skipped():
    feeds = operands(1, 1, 1, 20, 300, 4, 4) | {"Bias": np.zeros((1, 1, 1, 300), np.float32)}
    feeds["Bias"][..., 100:], feeds["K"][0, 0, 250], feeds["Q"] = -1e9, 1e12, abs(feeds["Q"])
    for y, _ in on_each_isa("FusedAttention", feeds, OUTPUTS):
        assert_near(y[0, 0], np.tile(feeds["V"][0, 0, 250], (20, 1)))


def test_a_plain_softmax_of_no_keys_is_nan_in_both_passes():
    feeds = operands(1, 1, 1, 9, 9) | {"Bias": np.full((1, 1, 1, 1), -np.inf, np.float32)}
    y, statistics = one_node.run("FusedAttention", feeds, OUTPUTS, plain_softmax=1)
    feeds = {"dY": np.ones_like(y), **feeds, "Y": y, "Statistics": statistics}
    for results in on_each_isa("FusedAttentionGrad", feeds, GRADIENTS, plain_softmax=1):
        assert all(np.isnan(result).all() for result in [y, *results])


def test_a_row_that_sees_nothing_keeps_its_gradient_to_itself():
    feeds = operands(1, 1, 1, 9, 9) | {"Bias": np.zeros((1, 1, 9, 1), np.float32)}
    feeds["Bias"][0, 0, 4] = -np.inf
    y, statistics = one_node.run("FusedAttention", feeds, OUTPUTS)
    dy = np.where(y == 0, np.float32(np.nan), y)
    for results in on_each_isa(
        "FusedAttentionGrad", {"dY": dy, **feeds, "Y": y, "Statistics": statistics}, GRADIENTS
    ):
        assert all(np.isfinite(result).all() for result in results)


def test_a_nan_in_a_query_reaches_its_row_alone():
    feeds = operands(1, 1, 1)
    feeds["Q"][0, 0, 70, 3] = np.nan
    for y, _ in on_each_isa("FusedAttention", feeds, OUTPUTS):
        assert np.isnan(y[0, 0]).sum(1).tolist() == [33 * (row == 70) for row in range(83)]


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_sizes(empty):
    feeds = operands(**{empty: 0})
    y, statistics = one_node.run("FusedAttention", feeds, OUTPUTS)
    results = one_node.run(
        "FusedAttentionGrad", {"dY": y + 1, **feeds, "Y": y, "Statistics": statistics}, GRADIENTS
    )
    assert [result.shape for result in results] == [feeds[name].shape for name in "QKV"]
    assert not any(result.any() for result in [y, statistics, *results])


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"Q": normal(0, 4, 5, 3)}, {}, "Q has rank 3, expected 4: batch, heads, time and width"),
        ({"Q": normal(0, 1, 3, 5, 3)}, {}, "K has 2 heads, expected a divisor of Q's 3"),
        ({"K": normal(0, 1, 2, 6, 4)}, {}, r"K has shape \[1, 2, 6, 4\], expected \[1, 2, 6, 3\]"),
        ({"V": normal(0, 1, 2, 7, 2)}, {}, r"V has shape \[1, 2, 7, 2\], expected \[1, 2, 6, 2\]"),
        (
            {"Bias": normal(0, 5, 6)},
            {},
            r"Bias has shape \[5, 6\], expected 4 axes that broadcast to \[1, 4, 5, 6\]",
        ),
        (
            {"Statistics": normal(0, 1, 4, 5)},
            {},
            r"Statistics has shape \[1, 4, 5\], expected \[1, 4, 5, 2\]",
        ),
        ({}, {"softcap": -1.0}, "softcap is negative"),
        ({}, {"left_window_size": -2}, "left_window_size is -2"),
        ({}, {"ratio": 0.1}, r"key has shape \[0\], expected \[4\]"),
        ({"key": -KEY}, {"ratio": 0.1}, "key holds -1234567891"),
    ],
)
def test_bad_input(changes, attributes, message):
    y = normal(0, 1, 4, 5, 2)
    feeds = {"dY": y, **operands(1, 4, 2, 5, 6, 3, 2), "Y": y, "Statistics": y}
    assert_refuses("FusedAttentionGrad", feeds, GRADIENTS, changes, message, **attributes)
