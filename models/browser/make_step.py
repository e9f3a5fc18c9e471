"""Writes step.onnx, the page's training step: a small pooling CNN, its loss, its gradients and SGD."""

import argparse
from pathlib import Path

import numpy as np
import onnx

import onnx_poolgrad as pg

NET = """
<ir_version: 10, opset_import: ["": 17]>
shapes (float[batch, 1, 24, 24] input) => (float[batch, 4] logits) {
    c1 = Conv <pads = [1, 1, 1, 1]> (input, conv1_weight, conv1_bias)
    r1 = Relu (c1)
    p1 = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
    c2 = Conv <pads = [1, 1, 1, 1]> (p1, conv2_weight, conv2_bias)
    r2 = Relu (c2)
    p2 = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r2)
    c3 = Conv <pads = [1, 1, 1, 1]> (p2, conv3_weight, conv3_bias)
    r3 = Relu (c3)
    p3 = GlobalAveragePool (r3)
    features = Flatten (p3)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
}
"""
LAYERS = {"conv1": (8, 1, 3, 3), "conv2": (16, 8, 3, 3), "conv3": (16, 16, 3, 3), "head": (4, 16)}


def forward_model():
    model, rng = onnx.parser.parse_model(NET), np.random.default_rng(0)
    for name, shape in LAYERS.items():
        weights = {
            "weight": rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape),
            "bias": np.zeros(shape[0]),
        }
        for kind, array in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f"), f"{name}_{kind}"))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).with_name("step.onnx"))
    step = pg.export_training_graph(
        forward_model(), "cross-entropy", "sgd", learning_rate=0.05, momentum=0.9, target="standard"
    )
    onnx.save(step, parser.parse_args().output)
