"""One dense layer with any ending, written as text, and PyTorch's judgement of its step graph."""

import numpy as np
import onnx
import torch

from tests.support.graphs import parse
from tests.support.sessions import run_model

W = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)

_CONSTANTS = {
    **{"one": 1.0, "minus": -1.0, "half": 0.5, "eps": 1e-7, "nearly": 1 - 1e-7, "thirty": 30.0},
    **{"first": [0], "second": [1], "third": [2], "last": [-1], "rows": [-1, 4], "index": 1},
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def net(ending, rank=2, x="n, 3", opset=18, inputs="", outputs=None, **stored):
    """`ending` makes y from z = x @ w."""
    outputs = outputs or f"float[{', '.join('?' * rank)}] y"
    text = f"g (float[{x}] x{inputs}) => ({outputs}) {{ z = MatMul(x, w) {ending} }}"
    model = parse(text, opset, ["ai.onnx.ml"] if "ai.onnx.ml" in ending else ())
    read = {name for node in model.graph.node for name in node.input}
    for name, given in (_CONSTANTS | {"w": W} | stored).items():
        if name in read:
            array = np.asarray(given)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def assert_loss(step, batch, judge, weight=W):
    """`judge` makes the loss from z, in float64."""
    w = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    (loss := judge(torch.tensor(batch["x"], dtype=torch.float64) @ w)).backward()
    results = run_model(step, batch)
    np.testing.assert_allclose(results["loss"], loss.item(), rtol=2e-5)
    np.testing.assert_allclose(results["w_grad"], w.grad, rtol=1e-4, atol=2e-5 * w.grad.abs().max().item())
    return loss.item()
