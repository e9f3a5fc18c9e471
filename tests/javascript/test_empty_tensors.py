"""Batches in which a selection or an input is empty."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.javascript.support import OPEN, assert_close
from tests.support.small_nets import net, normal

pytestmark = pytest.mark.slow

SIGNATURE = "(float[n, 4] x, float[n, m] e) => (float[n, 1] y)"
REDUCTIONS = [
    "s = ReduceSum(k, last)",
    "c = Constant<value = int64[1] {-1}>() s = ReduceSum(k, c)",
    "s = ReduceL1<axes = [-1]>(k)",
    """s = If(yes) <then_branch = t () => (float[n, 1] r) { r = ReduceSum(k, last) },
        else_branch = f () => (float[n, 1] q) { q = ReduceL1<axes = [-1]>(k) }>""",
    """t = Transpose(k) i = ArgMax<axis = -1>(t) f = Cast<to = 1>(i) g = Add(f, v) total = ReduceSum(g)
        s = Add(total, v)""",
]


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_reduction_along_a_negative_axis(built, exported, reduction, target):
    body = f"k = Mul(e, v) {reduction} h = MatMul(x, w) y = Add(h, s)"
    forward = net(SIGNATURE, body, w=(4, 1), v=(1,), last=[-1], yes=True)
    path = exported(forward, loss="mse", target=target)
    batches = [{"x": normal(2, 4), "e": normal(2, m), "target": normal(2, 1)} for m in (3, 0, 1)]
    code = """const losses = [];
        for (const batch of batches) losses.push(await trainer.step(batch));
        return [losses, await trainer.state(), await trainer.predict(batches[1])]"""
    (losses, state, outputs), python = built.run(OPEN + code, path=path, batches=batches), pg.Trainer(path)
    assert losses == pytest.approx([python.step(batch) for batch in batches], 1e-5)
    assert_close(state, python.state())
    assert outputs["y"].shape == (2, 1) and np.allclose(outputs["y"], python.predict(batches[1])["y"])
    onnx.checker.check_model(path)
