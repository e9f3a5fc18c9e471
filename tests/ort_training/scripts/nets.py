"""Small nets and data for the scripts, with any onnx from 1.16 on."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser


def _net(text, **shapes):
    model, rng = (
        onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text),
        np.random.RandomState(0),
    )
    for name, shape in shapes.items():
        values = rng.uniform(0.5, 1.5, shape) if name in ("scale", "variance") else rng.normal(0, 0.4, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return model


def perceptron():
    text = """net (float[N,5] x) => (float[N,3] y) {
        sums = Gemm(x, w1, b1)
        hidden = Tanh(sums)
        y = Gemm(hidden, w2, b2)
    }"""
    return _net(text, w1=(5, 8), b1=(8,), w2=(8, 3), b2=(3,))


def plain_convolutional():
    text = """net (float[N,2,6,6] x) => (float[N,3] y) {
        maps = Conv<kernel_shape=[3,3]>(x, filters)
        active = Relu(maps)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        flat = Flatten(pooled)
        y = Gemm(flat, w, b)
    }"""
    return _net(text, filters=(4, 2, 3, 3), w=(16, 3), b=(3,))


def convolutional():
    """With BatchNorm, for which onnxruntime-training cannot load its own eval model."""
    text = """net (float[N,2,6,6] x) => (float[N,3] y) {
        maps = Conv<kernel_shape=[3,3], pads=[1,1,1,1]>(x, filters)
        normal, mean2, variance2 = BatchNormalization<training_mode=1>(maps, scale, shift, mean, variance)
        active = Relu(normal)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        flat = Flatten(pooled)
        y = Gemm(flat, w, b)
    }"""
    return _net(
        text, filters=(4, 2, 3, 3), scale=(4,), shift=(4,), mean=(4,), variance=(4,), w=(36, 3), b=(3,)
    )


def batches(count, *shape):
    """Samples, their classes, and numbers from 0 to 1 to regress on."""
    rng = np.random.RandomState(1)
    for _ in range(count):
        x = rng.normal(size=(6, *shape)).astype(np.float32)
        yield x, rng.randint(3, size=6).astype(np.int64), rng.uniform(size=(6, 3)).astype(np.float32)


def report(**results):
    listed = {name: np.asarray(values, np.float64).tolist() for name, values in results.items()}
    Path("results.json").write_text(json.dumps(listed))


def counts(api, warmup, total):
    """LinearLRScheduler's arguments. onnxruntime-training takes each of the two for the other."""
    return (warmup, total) if api.__name__.startswith("onnx_poolgrad") else (total, warmup)
