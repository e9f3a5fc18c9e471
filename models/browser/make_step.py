"""Writes the step graphs that train the page's small CNN, and saliency.onnx, which explains it."""

import argparse
from pathlib import Path

import numpy as np
import onnx

import onnx_poolgrad as pg

# The net sees 1 - input, so that white paper is 0, as its padding is.
NET = """
<ir_version: 10, opset_import: ["": 17]>
sketches (float[batch, 3, 32, 32] input) => (float[batch, 10] logits) {
    white = Constant <value_float = 1.0> ()
    ink = Sub (white, input)
    c1 = Conv <pads = [1, 1, 1, 1]> (ink, conv1_weight, conv1_bias)
    r1 = Relu (c1)
    p1 = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (r1)
    c2 = Conv <pads = [1, 1, 1, 1]> (p1, conv2_weight, conv2_bias)
    r2 = Relu (c2)
    p2 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r2)
    c3 = Conv <pads = [1, 1, 1, 1]> (p2, conv3_weight, conv3_bias)
    r3 = Relu (c3)
    p3 = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r3)
    c4 = Conv <pads = [1, 1, 1, 1]> (p3, conv4_weight, conv4_bias)
    r4 = Relu (c4)
    p4 = GlobalAveragePool (r4)
    features = Flatten (p4)
    logits = Gemm <transB = 1> (features, head_weight, head_bias)
}
"""
LAYERS = {
    "conv1": (8, 3, 3, 3),
    "conv2": (16, 8, 3, 3),
    "conv3": (24, 16, 3, 3),
    "conv4": (32, 24, 3, 3),
    "head": (10, 32),
}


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
    output = parser.parse_args().output
    # A graph for WebGPU runs on WebAssembly too.
    step = pg.export_training_graph(forward_model(), optimizer="adamw", learning_rate=0.005, engine="webgpu")
    onnx.save(step, output)
    # The default target is faster there, since it runs on our kernels.
    step = pg.export_training_graph(forward_model(), optimizer="adamw", learning_rate=0.005)
    onnx.save(step, output.with_name("step-wasm.onnx"))
    saliency = pg.export_training_graph(forward_model(), "none", freeze="*", wrt="input", engine="webgpu")
    onnx.save(saliency, output.with_name("saliency.onnx"))
