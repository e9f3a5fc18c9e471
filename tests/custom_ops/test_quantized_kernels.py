"""QuantizedProduct and LinearCrossEntropy: their kernels, standard forms and references.

onnxruntime says what the quantised weights stand for, and PyTorch judges the head.
"""

import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.reference.families.quantized import FUNCTIONS
from tests.custom_ops import one_node
from tests.custom_ops.judging import ABSENT, assert_near, assert_refuses, leaf, normal, on_each_isa
from tests.custom_ops.one_node import DOMAIN
from tests.support.graphs import model_of
from tests.support.sessions import run_model

ROWS, COLUMNS = 85, 200
OUTPUTS = ["loss", "dX", "dU", "dV", "dB", "hits"]


def levels(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype)


def stock(op, feeds, domain="", **attributes):
    model = model_of(
        [helper.make_node(op, list(feeds), ["y"], domain=domain, **attributes)], feeds, ["y"], opset=21
    )
    return run_model(model, feeds)["y"]


def stored(w, scales, zeros=ABSENT, codes=ABSENT):
    return {"W": w, "scales": scales, "zeros": zeros, "codes": codes}


def packed(bits, block, zeros=None, rows=ROWS, columns=COLUMNS):
    blocks = -(-columns // block)
    feeds = {"w": levels(rows, blocks, block * bits // 8), "s": normal(1, rows * blocks)}
    if zeros:
        feeds["z"] = levels(rows * -(-blocks * bits // 8)) if zeros == "packed" else normal(2, rows * blocks)
    sizes = {"K": columns, "N": rows, "bits": bits, "block_size": block}
    w = stock("MatMulNBits", {"x": np.eye(columns, dtype="f"), **feeds}, "com.microsoft", **sizes).T
    return w, stored(*feeds.values()), {"bits": bits, "columns": columns, "block_columns": block}


def linear(dtype, shape, block_rows, block_columns, **attributes):
    feeds = {
        "w": levels(ROWS, COLUMNS, dtype=dtype),
        "s": normal(1, *shape),
        "z": levels(*shape, dtype=dtype),
    }
    zeros = feeds["z"] if dtype == np.uint8 else np.float32(feeds["z"])
    settings = {"columns": COLUMNS, "block_rows": block_rows, "block_columns": block_columns}
    return stock("DequantizeLinear", feeds, **attributes), stored(feeds["w"], feeds["s"], zeros), settings


def coded():
    def dequantized(w, scales):
        feeds = {"x": np.eye(192, dtype="f"), "w": w.ravel(), "s": scales}
        return stock("MatMulBnb4", feeds, "com.microsoft", K=192, N=ROWS, block_size=64, quant_type=1).T

    counting = np.resize(np.arange(16, dtype=np.uint8) * 17, (ROWS, 96))
    codes, w, scales = (
        dequantized(counting, np.ones(3 * ROWS, "f"))[0, :32:2],
        levels(ROWS, 96),
        normal(1, 3 * ROWS),
    )
    settings = {"bits": 4, "columns": 192, "block_columns": 64}
    return dequantized(w, scales), stored(w, scales, codes=codes.copy()), settings


FORMATS = {
    "4 bits": lambda: packed(4, 32),
    "4 bits, packed zeros": lambda: packed(4, 16, "packed"),
    "4 bits, float zeros": lambda: packed(4, 128, "float"),
    "2 bits": lambda: packed(2, 32, "packed"),
    "8 bits": lambda: packed(8, 64),
    "by columns": lambda: linear(np.int8, [COLUMNS], 2**31 - 1, 1, axis=1),
    "by rows": lambda: linear(np.int8, [ROWS], 1, COLUMNS, axis=0),
    "blocks of rows": lambda: linear(np.uint8, [6, COLUMNS], 16, 1, axis=0, block_size=16),
    "odd blocks": lambda: linear(np.uint8, [ROWS, 29], 1, 7, axis=1, block_size=7),
    "code book": coded,
}


def in_every_form(op, feeds, outputs, **attributes):
    yield from on_each_isa(op, feeds, outputs, **attributes)
    model = model_of(
        [helper.make_node(op, list(feeds), outputs, domain=DOMAIN, **attributes)], feeds, outputs
    )
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    for target in ("standard", "custom"):
        yield list(run_model(pg.rewrite(model, target), feeds, library=False).values())
    results = FUNCTIONS[op](*feeds.values(), **attributes)
    yield results if len(outputs) > 1 else [results]


def product_feeds(x, addend, weights):
    return {"X": x, "W": None, "Addend": addend} | weights


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("name", FORMATS)
def test_product(name, transposed, monkeypatch):
    w, weights, settings = FORMATS[name]()
    w, settings = w.T if transposed else w, settings | {"transposed": transposed}
    x, bias = normal(3, 2, 19, len(w)), normal(4, w.shape[1])
    feeds, expected = product_feeds(x, bias, weights), np.float64(x) @ w + bias
    for (y,) in in_every_form("QuantizedProduct", feeds, ["Y"], **settings):
        assert_near(y, expected)
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "always")
    for (y,) in on_each_isa("QuantizedProduct", feeds, ["Y"], **settings, precision="mixed"):
        assert_near(y, expected, 1e-3)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(
    "layout", [(4, 32), (4, 16, "packed"), (4, 256, "float"), (8, 64, "packed")], ids=str
)
def test_whole_vectors_of_levels_go_straight_to_int16(layout, transposed, monkeypatch):
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "always")
    w, weights, settings = packed(*layout, rows=416, columns=592)
    w, settings = w.T if transposed else w, settings | {"transposed": transposed, "precision": "mixed"}
    # Each of these rows lines up with a column of weights, which gives the largest sums.
    x = np.ascontiguousarray(w.T[:40])
    for size in (1, 1e-22, 1e22):
        feeds = product_feeds(x, ABSENT, weights | {"scales": weights["scales"] * np.float32(size)})
        for (y,) in on_each_isa("QuantizedProduct", feeds, ["Y"], **settings):
            assert_near(y, np.float64(x) @ w * size, 5e-4)
    feeds["scales"][0] = np.nan
    for (y,) in on_each_isa("QuantizedProduct", feeds, ["Y"], **settings):
        assert np.isnan(y[:, 0]).all()


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"scales": normal(0, 3)}, {}, r"scales has shape \[3\], expected 85 rows of 7"),
        ({"zeros": levels(85, 7)}, {}, r"zeros has shape \[85, 7\], expected 85 rows of 4"),
        ({"W": levels(85, 99)}, {}, "expected rows of 200 levels of 4 bits"),
        ({"codes": normal(0, 8)}, {}, "codes has shape"),
        ({}, {"bits": 3}, "bits is 3, expected 2, 4 or 8"),
    ],
)
def test_bad_product(changes, attributes, message):
    _, weights, settings = packed(4, 32)
    feeds = product_feeds(normal(0, 2, ROWS), ABSENT, weights)
    assert_refuses("QuantizedProduct", feeds, ["Y"], changes, message, **settings | attributes)


def head_feeds(x, weights, u, v, bias, classes):
    rng, rows = np.random.default_rng(0), max(len(x), len(u))
    shares = np.float32(rng.random(rows) * (rng.random(rows) < 0.8))
    labels = np.where(shares > 0, rng.integers(0, classes, rows), -100)
    return {"X": x, **weights, "U": u, "V": v, "bias": bias, "labels": labels, "shares": shares}


def assert_head_is_right(forms, feeds, w, softcap=0.0, v_transposed=0):
    x, u, v, bias = leaves = [leaf(feeds[name]) for name in ("X", "U", "V", "bias")]
    logits = (x @ leaf(w) if len(x) else 0) + (u @ (v.T if v_transposed else v) if len(u) else 0)
    logits = logits + bias if len(bias) else logits
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = functional.cross_entropy(logits, torch.tensor(feeds["labels"]), reduction="none")
    loss = losses @ leaf(feeds["shares"])
    expected = [loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)]
    expected[4] = expected[4] if len(u) else ABSENT
    for results in forms:
        for result, wanted in zip(results, [*expected, ABSENT], strict=True):
            assert_near(result, wanted, 1e-5)


@pytest.mark.parametrize("softcap", [0.0, 3.0])
@pytest.mark.parametrize("terms", ["quantised", "frozen", "trained", "quantised, trained"])
def test_head(terms, softcap):
    w, weights, settings = packed(4, 32, "packed")
    if "quantised" not in terms:
        weights, settings = stored(w if "frozen" in terms else ABSENT, ABSENT), {}
    x = ABSENT if terms == "trained" else normal(3, 21, COLUMNS) / 50
    u, v = (normal(4, 21, 5), normal(5, ROWS, 5)) if "trained" in terms else (ABSENT, ABSENT)
    feeds, given = (
        head_feeds(x, weights, u, v, normal(6, ROWS), ROWS),
        {"softcap": softcap, "v_transposed": 1},
    )
    forms = in_every_form("LinearCrossEntropy", feeds, OUTPUTS, transposed=1, **settings, **given)
    assert_head_is_right(forms, feeds, w.T, **given)


def test_a_head_of_many_classes_takes_several_chunks():
    classes, w = 70_000, normal(0, 2, 70_000)
    others = normal(2, 170, 1), normal(3, 1, classes), normal(4, classes)
    feeds = head_feeds(normal(1, 170, 2), stored(w, ABSENT), *others, classes)
    assert np.count_nonzero(feeds["shares"]) > 128
    assert_head_is_right([one_node.run("LinearCrossEntropy", feeds, OUTPUTS)], feeds, w)


@pytest.mark.parametrize("softcap", [0.0, 3.0])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
def test_a_frozen_head_takes_its_classes_in_blocks(zeros, softcap):
    w, weights, settings = packed(4, 16, zeros, rows=4500, columns=32)
    if zeros is None:
        weights, settings = stored(np.ascontiguousarray(w), ABSENT), {}
    feeds = head_feeds(normal(3, 23, 32) / 20, weights, ABSENT, ABSENT, ABSENT, 4500)
    forms = on_each_isa("LinearCrossEntropy", feeds, OUTPUTS, transposed=1, softcap=softcap, **settings)
    assert_head_is_right(forms, feeds, w.T, softcap)


def test_a_head_that_only_scores_gives_its_hits():
    x = np.float32([[3, 1, 2], [1, 3, 3], [1, 3, 3], [0, 0, 9], [5, np.nan, 0], [1, 2, 3]])
    feeds = head_feeds(x, stored(np.eye(3, dtype="f"), ABSENT), ABSENT, ABSENT, ABSENT, 3)
    feeds |= {"labels": np.int64([0, 1, 2, 2, 0, 0]), "shares": np.float32([1, 1, 1, 0, 1, 1])}
    for *_, hits in in_every_form("LinearCrossEntropy", feeds, OUTPUTS, only_scores=1):
        assert hits.tolist() == [1, 1, 0, 0, 0, 0]


def test_a_head_reads_no_row_without_a_share():
    nothing = np.full((4, 3), np.nan, "f")
    feeds = head_feeds(nothing, stored(normal(0, 3, 9), ABSENT), nothing, normal(1, 3, 9), normal(2, 9), 9)
    for results in in_every_form("LinearCrossEntropy", feeds | {"shares": np.zeros(4, "f")}, OUTPUTS):
        assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": np.int64([0, 9, 0, 0])}, "labels holds 9 in row 1, which is out of range"),
        ({"X": normal(0, 3, 3)}, "expected a row for each of 4 labels"),
        ({"U": normal(0, 4, 2), "V": normal(0, 2, 8)}, "V gives 8 classes, expected W's 9"),
        ({"X": ABSENT, "W": ABSENT}, "X and U are both absent"),
    ],
)
def test_bad_head(changes, message):
    feeds = head_feeds(normal(0, 4, 3), stored(normal(1, 3, 9), ABSENT), ABSENT, ABSENT, ABSENT, 9)
    feeds |= {"labels": np.arange(4), "shares": np.ones(4, "f")}
    assert_refuses("LinearCrossEntropy", feeds, OUTPUTS, changes, message)
