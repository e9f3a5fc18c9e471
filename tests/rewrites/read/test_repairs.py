"""Graphs that onnxruntime-training's generator writes wrongly."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning
from tests.support.graphs import parse
from tests.support.sessions import run_model


def test_unused_outputs_of_a_split_get_zeros():
    # Unrepaired, the one column would be broadcast over all four.
    model = parse("""g (float[n, 4] x) => (float[n, 4] x_grad) <int64[3] sizes = {2, 1, 1}> {
        y = Relu(x)
        a, b, c = Split<axis = 1>(y, sizes)
        b_grad = Add(b, b)
        y_grad = Concat<axis = 1>(b_grad)
        x_grad = com.microsoft.ReluGrad(y_grad, y)
    }""")
    with pytest.warns(PoolGradWarning, match="unused outputs of Split"):
        rewritten = pg.rewrite(model)
    assert run_model(rewritten, {"x": np.float32([[1, 2, 3, 4]])})["x_grad"].tolist() == [[0, 0, 6, 0]]
    assert pg.rewrite(rewritten) == rewritten
