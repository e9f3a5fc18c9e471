"""Writes the bundle that the programs here train: python make_bundle.py FOLDER

Its net takes four numbers, and should tell which of the first three is the largest.
"""

import sys

import numpy as np
import onnx

import onnx_poolgrad as pg

NET = """<ir_version: 8, opset_import: ["" : 17]> largest (float[n, 4] x) => (float[n, 3] scores) {
    sums = MatMul(x, first)
    hidden = Relu(sums)
    scores = MatMul(hidden, second)
}"""


def make_trainer():
    forward, random = onnx.parser.parse_model(NET), np.random.default_rng(0)
    for name, shape in {"first": (4, 32), "second": (32, 3)}.items():
        weight = random.standard_normal(shape, np.float32) / 4
        forward.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return pg.Trainer(pg.export_training_graph(forward, "cross-entropy", "adamw", learning_rate=0.01))


def batch(step):
    """The one that each program makes up."""
    x = np.float32(np.arange(64 * step, 64 * step + 64).reshape(16, 4) ** 2 % 101 - 50) / 64
    return {"x": x, "labels": x[:, :3].argmax(1)}


if __name__ == "__main__":
    make_trainer().save_bundle(sys.argv[1])
