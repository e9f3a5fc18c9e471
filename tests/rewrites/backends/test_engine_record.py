"""What a file tells a runtime that cannot compile it."""

import base64
import json

import numpy as np
import onnx
import onnxruntime

import onnx_poolgrad as pg
from onnx_poolgrad.inference.forward_record import FORWARD_KEY
from onnx_poolgrad.rewrites.backends.engine_record import ENGINE_KEY

NET = """<ir_version: 10, opset_import: ["": 17, "onnx_poolgrad": 1]>
net (float[n, 1, 4] x) => (float[n, 2] y) <float[1] w = {{2}}> {{
    z = Mul (x, w)  pooled = {pool} (z)  y = Flatten (pooled)
}}"""


def step_with(pool):
    return pg.export_training_graph(onnx.parser.parse_model(NET.format(pool=pool)))


def entries(model):
    return {entry.key: entry.value for entry in model.metadata_props}


def portable(model):
    encoded = json.loads(entries(model)[FORWARD_KEY]).get("portable")
    return encoded and base64.b64decode(encoded)


def test_a_net_with_one_of_our_operators_is_recorded_in_standard_ones_too():
    session = onnxruntime.InferenceSession(
        portable(step_with("onnx_poolgrad.AdaptiveAveragePool <output_size = [2]>"))
    )
    feeds = {"x": np.float32([[[1, 2, 3, 5]]]), "w": np.float32([2]), "labels": np.int64([0])}
    y, loss = session.run(None, feeds)
    np.testing.assert_allclose([*y[0], loss], [3, 8, np.log1p(np.exp(5))], 1e-6)


def test_the_record_follows_the_latest_engine():
    step = step_with("MaxPool <kernel_shape = [2], strides = [2]>")
    assert ENGINE_KEY not in entries(step) and not portable(step)
    for_gpu = pg.rewrite(step, engine="webgpu")
    assert entries(for_gpu)[ENGINE_KEY] == "webgpu"
    assert "SoftmaxCrossEntropyLoss" in [
        node.op_type for node in onnx.load_from_string(portable(for_gpu)).graph.node
    ]
    assert entries(pg.rewrite(for_gpu, "standard")) == entries(step)
