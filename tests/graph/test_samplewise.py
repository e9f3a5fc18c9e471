"""A value is found only if a sample's part of it is the same in any batch."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_poolgrad.graph.samplewise import BATCH, samplewise_values
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.io.models import load_model
from tests.support.graphs import parse
from tests.support.sessions import run_model

CONSTANTS = """
    float[4] w = {1, 2, 3, 4}, float[4, 4] table = {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7},
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1},
    int64[1] far = {-99999999}, int64[2] rows = {-1, 4}, int64[2] columns = {4, -1},
    int64[6] margin = {0, 1, 0, 0, 0, 2}, int64[6] shift = {1, 0, 0, -1, 0, 0},
    float ratio = {0.5}, bool on = {1}
"""
SIZE = "s = Shape(x) n = Gather(s, zero) "
LIKE_X = "s = Shape(x) y = Reshape(h, s)"
APART = [
    "h = Mul(x, w) y = Softmax(h)",
    "r = Reshape(x, rows) h = MatMul(r, table) " + LIKE_X,
    "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t)",
    "i = ArgMax<axis = 2>(x) y = Gather(table, i)",
    "y = Slice(x, zero, one, one, one)",
    "p = Pad(x, margin) y = ReduceSum(p, one)",
    "s = Shape(x) d = Gather(s, two) f = Cast<to = 1>(d) y = Div(x, f)",
    SIZE + "t = Concat<axis = 0>(n, one, one) c = Expand(w, t) y = Concat<axis = 1>(c, x)",
    "y = LayerNormalization(x, w)",
    "y = BatchNormalization(x, w, w, w, w)",
]
MIXED = [
    "y = Softmax<axis = 0>(x)",
    "y = LayerNormalization<axis = -3>(x, w)",
    "m = ReduceSum(x, zero) y = Sub(x, m)",
    "y = Slice(x, back, far, zero, back)",
    "y = Pad(x, shift)",
    "y = Concat<axis = 0>(x, x)",
    "r = Reshape(x, columns) h = Softmax<axis = 0>(r) " + LIKE_X,
    "h = Transpose<perm = [1, 0, 2]>(x) " + LIKE_X,
    "f = Flatten(x) t = Transpose(f) g = MatMul(f, t) y = MatMul(g, f)",
    "f = ReduceSum<keepdims = 0>(x, one) i = ArgMax<axis = 1, keepdims = 0>(f) y = Gather(x, i)",
    SIZE + "f = Cast<to = 1>(n) y = Div(x, f)",
    SIZE + "m = Add(n, one) k = Gather(m, zero) f = Cast<to = 1>(k) y = Div(x, f)",
    "p, y = MaxPool<kernel_shape = [2]>(x)",
    "y, m, v = BatchNormalization<training_mode = 1>(x, w, w, w, w)",
    "y = Dropout(x, ratio, on)",
    "r = RandomUniformLike(w) y = Mul(x, r)",
]


def net(body):
    model = parse(f"g (float[n, 4, 4] x) => (y) <{CONSTANTS}> {{ {body} }}", domains=())
    traced = load_model(model)
    (x,) = traced.graph.inputs
    x.shape = ir.Shape([BATCH, 4, 4])
    infer_model(traced)
    found = samplewise_values(traced.graph, [x], traced.graph.initializers.values())
    return model, traced.graph.outputs[0] in found


@pytest.mark.parametrize("body", APART)
def test_samples_that_stay_apart(body):
    model, is_found = net(body)
    assert is_found
    x = np.random.default_rng(0).normal(size=(5, 4, 4)).astype(np.float32)
    alone = [run_model(model, {"x": x[place : place + 1]})["y"] for place in range(5)]
    np.testing.assert_allclose(run_model(model, {"x": x})["y"], np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("body", MIXED)
def test_samples_that_do_not(body):
    assert not net(body)[1]
