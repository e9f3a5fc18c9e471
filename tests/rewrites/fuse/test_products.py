"""Which products reach our operators. PyTorch judges their results and gradients."""

import numpy as np
import pytest
import torch
from onnx import helper

import onnx_poolgrad as pg
from tests.custom_ops.judging import assert_near, leaf, normal
from tests.support.gradients import backward_model, run_backward, with_open_batch
from tests.support.graphs import model_of
from tests.support.sessions import run_model


def products_left(node, shapes, expected):
    feeds = {name: normal(seed, *shapes[seed]) for seed, name in enumerate(node.input)}
    leaves = [leaf(array) for array in feeds.values()]
    y = torch.nn.functional.gelu(expected(*leaves))
    nodes = [node, helper.make_node("Gelu", ["z"], ["y"])]  # only a graph with a gradient node is fused
    dy, forward = normal(9, *y.shape), with_open_batch(model_of(nodes, feeds, ["y"], opset=20))
    step = pg.rewrite(backward_model(forward, list(feeds)))
    assert_near(run_model(step, {**feeds, "d/y": dy})["y"], y)
    gradients = run_backward(step, feeds, {"y": dy})
    for name, wanted in zip(feeds, torch.autograd.grad(y, leaves, leaf(dy)), strict=True):
        assert_near(gradients[name], wanted)
    return [node.op_type for node in step.graph.node if node.op_type in ("Einsum", "Gemm", "MatMul")]


@pytest.mark.parametrize(
    ("equation", "x", "w", "is_dense"),
    [
        ("abc,cd->abd", (2, 3, 4), (4, 5), True),
        ("...c,dc->...d", (2, 3, 4), (5, 4), True),
        ("abc,cde->abde", (2, 3, 4), (4, 5, 6), True),
        ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 6), True),
        ("btd,ndh->bnth", (2, 3, 4), (5, 4, 6), True),
        ("bnh,hnd->db", (2, 3, 4), (4, 3, 5), True),
        ("abc,bcd->abd", (2, 3, 4), (3, 4, 5), False),
        ("ab,bc->ac", (2, 1), (3, 4), False),
        ("abc,cde->abd", (2, 3, 4), (4, 5, 6), False),
        ("abb,bc->ac", (2, 3, 3), (3, 4), False),
    ],
)
def test_einsum(equation, x, w, is_dense):
    node = helper.make_node("Einsum", ["x", "w"], ["z"], equation=equation)
    left = products_left(node, [x, w], lambda x, w: torch.einsum(equation, x, w))
    assert (not left) == is_dense


@pytest.mark.parametrize("flips", list(np.ndindex(2, 2)), ids=str)
def test_gemm(flips):
    node = helper.make_node(
        "Gemm", ["x", "w", "c"], ["z"], transA=flips[0], transB=flips[1], alpha=0.5, beta=2.0
    )
    shapes = [(4, 3) if flips[0] else (3, 4), (5, 4) if flips[1] else (4, 5), (5,)]
    assert not products_left(
        node, shapes, lambda x, w, c: (x.T if flips[0] else x) @ (w.T if flips[1] else w) / 2 + 2 * c
    )
