"""create_session."""

import numpy as np
import onnxruntime
import pytest

import onnx_poolgrad as pg
from tests.support.single_node import node_model


@pytest.mark.parametrize("target", ["custom", "extensions"])
def test_options_serve_several_sessions(target):
    if target == "extensions":
        pytest.importorskip("onnxruntime_extensions")
    inputs = [np.float32([[[2, 4]]]), [1, 1, 4]]
    model, feeds = node_model("onnx_poolgrad::AveragePoolGrad", inputs, kernel_shape=[2], strides=[2])
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        session = pg.create_session(pg.rewrite(model, target), options)
        assert session.run(None, feeds)[0].tolist() == [[[1, 1, 2, 2]]]
