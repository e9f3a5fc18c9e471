"""A max pool and its gradient in one graph: fused for the kernels, sharing indices in standard operators."""

import collections

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.graph.domains import DOMAIN
from tests.support.graphs import parse
from tests.support.pooling import assert_close
from tests.support.sessions import run_model

WINDOW = "kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]"
RECOMPUTING = f"y = MaxPool <{WINDOW}> (x) dx = onnx_poolgrad.MaxPoolGrad <{WINDOW}> (y, x)"
BY_INDICES = f"""
    y, indices = MaxPool <{WINDOW}, storage_order = 1> (x)
    shape = Shape (x)
    dx = onnx_poolgrad.MaxPoolGradFromIndices <storage_order = 1> (y, indices, shape)
"""
BY_POSITIONS = f"""
    y, positions = onnx_poolgrad.MaxPoolWithPositions <{WINDOW}, channels_last = 1> (x)
    shape = Shape (x)
    dx = onnx_poolgrad.MaxPoolGradFromPositions <{WINDOW}, channels_last = 1> (y, positions, shape)
"""
IN_A_BRANCH = f"""
    y = MaxPool <{WINDOW}> (x)
    yes = Constant <value = bool {{1}}> ()
    dx = If (yes) <
        then_branch = first () => (float[?, ?, ?, ?] a) {{ a = onnx_poolgrad.MaxPoolGrad <{WINDOW}> (y, x) }},
        else_branch = second () => (float[?, ?, ?, ?] b) {{ b = Neg (x) }}>
"""
FEEDS = {"x": np.random.default_rng(0).integers(-2, 3, (2, 3, 17, 18)).astype(np.float32)}


def graph(body, more_outputs=""):
    signature = f"g (float[N, 3, H, W] x) => (float[?, ?, ?, ?] y, float[N, 3, H, W] dx{more_outputs})"
    return parse(f"{signature} {{ {body} }}", domains=[DOMAIN])


def converted(model, target, judged=None, **options):
    """The rewritten model's counts of operators, once its results are known to be right."""
    result = pg.rewrite(model, target, **options)
    onnx.checker.check_model(result, full_check=True)
    expected = pg.reference.evaluator(judged or model).run(None, FEEDS)
    for library in (False, True):
        assert_close(list(run_model(result, FEEDS, library).values()), expected)
    return collections.Counter(node.op_type for node in result.graph.node)


@pytest.mark.parametrize("body", [RECOMPUTING, BY_INDICES, IN_A_BRANCH])
def test_custom_fuses(body):
    counts = converted(graph(body), "custom")
    assert (counts["MaxPoolWithPositions"], counts["MaxPool"]) == (1, 0)


@pytest.mark.parametrize(
    ("body", "more_outputs"),
    [
        (BY_INDICES, ", int64[?, ?, ?, ?] indices"),
        (RECOMPUTING.replace("[3, 2]", "[16, 16]"), ""),
        (RECOMPUTING.replace("1, 0, 1, 1", "1, 1, 1, 0", 1), ""),
        (BY_INDICES.replace("<storage_order = 1>", ""), ""),
    ],
    ids=["indices are read", "256 taps", "another window", "another order"],
)
def test_what_must_not_be_fused(body, more_outputs):
    model = graph(body, more_outputs)
    assert converted(model, "custom")["MaxPoolWithPositions"] == 0
    converted(model, "standard")


@pytest.mark.parametrize("body", [RECOMPUTING, BY_INDICES, BY_POSITIONS])
def test_standard_pools_once(body):
    for model in (graph(body), pg.rewrite(graph(body)), pg.rewrite(graph(body), "extensions")):
        counts = converted(model, "standard", judged=graph(body))
        assert (counts["MaxPool"], counts["ScatterElements"]) == (1, 1)


def test_standard_shares_indices_with_a_branch():
    model = pg.rewrite(graph(IN_A_BRANCH), "standard")
    assert model.SerializeToString().count(b"kernel_shape") == 1
    converted(graph(IN_A_BRANCH), "standard")


ADAPTIVE = """
    y, indices = onnx_poolgrad.AdaptiveMaxPool <output_size = [5, 20]> (x)
    shape = Shape (x)
    dx = onnx_poolgrad.MaxPoolGradFromIndices (y, indices, shape)
"""


@pytest.mark.parametrize("body", [RECOMPUTING, BY_INDICES, BY_POSITIONS, ADAPTIVE])
def test_a_pair_needs_no_scatter(body):
    assert converted(graph(body), "standard", opset=13)["ScatterElements"] == 0


def test_a_window_in_padding_passes_no_gradient_through_stock_indices():
    body = BY_INDICES.replace("1, 0, 1, 1", "1, 0, 1, 3").replace("(y, indices", "(dy, indices")
    model = graph(body.replace("shape = Shape", "dy = Exp (y) shape = Shape"))
    _, expected = pg.reference.evaluator(pg.rewrite(model)).run(None, FEEDS)
    assert_close(run_model(pg.rewrite(model, "standard"), FEEDS)["dx"], expected)
