"""onnxruntime-training's optimizer and eval models."""

import numpy as np
import onnx
import pytest
import torch

import onnx_poolgrad as pg
from tests.support.corpus import Case
from tests.support.sessions import run_model

SHAPES = [(3, 4), (5,), (2, 1, 3)]


def tensors(seed):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(np.float32) for shape in SHAPES]


def optimizer_model(name, clip=None, **changed):
    model = onnx.load(Case(name).folder / "optimizer_model.onnx")
    node = model.graph.node[0]
    for attribute in node.attribute:
        if attribute.name in changed:
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, changed[attribute.name]))
    if clip:
        node.input[list(node.input).index("gradients")] = "clipped"
        clipper = onnx.helper.make_node(
            "InplaceClipGradNorm", ["gradients"], ["clipped"], domain=node.domain, max_norm=clip
        )
        model.graph.node.insert(0, clipper)
    rewritten = pg.rewrite(model)
    onnx.checker.check_model(rewritten, full_check=True)
    assert pg.rewrite(rewritten) == rewritten
    return model, rewritten


def run_steps(model):
    zeros = [np.zeros(shape, np.float32) for shape in SHAPES]
    state = {"params": tensors(0), "first_order_moments": zeros, "second_order_moments": zeros}
    for step in range(1, 6):
        feeds = state | {
            "gradients": tensors(step),
            "learning_rate": np.float32([0.05]),
            "step": np.array([step]),
        }
        outputs = run_model(
            model, {value.name: feeds[value.name] for value in model.graph.input}, library=False
        )
        state |= {name.removesuffix("_next"): value for name, value in outputs.items()}
    return state["params"]


def assert_follows_pytorch(got, optimizer, clip=None, **settings):
    params = [torch.tensor(array, requires_grad=True) for array in tensors(0)]
    stepper = optimizer(params, lr=0.05, **settings)
    for step in range(1, 6):
        for param, gradient in zip(params, tensors(step), strict=True):
            param.grad = torch.tensor(gradient)
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        stepper.step()
    for array, param in zip(got, params, strict=True):
        np.testing.assert_allclose(array, param.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_sgd(clip):
    assert_follows_pytorch(run_steps(optimizer_model("resnet_bn", clip)[1]), torch.optim.SGD, clip)


def test_adamw_in_pytorch_mode():
    _, model = optimizer_model("lenet_avg", adam_mode=0, weight_decay=0.1, epsilon=0.01)
    assert_follows_pytorch(run_steps(model), torch.optim.AdamW, weight_decay=0.1, eps=0.01)


@pytest.mark.parametrize("correct_bias", [0, 1])
def test_adamw_as_generated(correct_bias):
    original, model = optimizer_model("lenet_avg", weight_decay=0.1, epsilon=0.01, correct_bias=correct_bias)
    feeds = {
        "learning_rate": np.float32([0.05]),
        "step": np.array([3]),
        "params": tensors(0),
        "gradients": tensors(1),
    }
    feeds |= {"first_order_moments": tensors(2), "second_order_moments": [abs(v) for v in tensors(3)]}
    got = run_model(model, feeds, library=False)
    assert list(got) == ["params_next", "first_order_moments_next", "second_order_moments_next"]
    original.graph.node[0].output.extend(got)
    for name, expected in zip(got, pg.reference.evaluator(original).run(list(got), feeds), strict=True):
        for array, truth in zip(got[name], expected, strict=True):
            np.testing.assert_allclose(array, truth, atol=1e-5)


@pytest.mark.parametrize(("name", "truth"), [("lenet_avg", "lenet_avg"), ("resnet_bn", "resnet_frozen_bn")])
def test_eval_model_gives_the_loss_with_frozen_statistics(name, truth):
    case = Case(name)
    model = pg.rewrite(case.folder / "eval_model.onnx", checkpoint=case.folder / "checkpoint")
    onnx.checker.check_model(model, full_check=True)
    (loss,) = run_model(model, {name: case.inputs[name] for name in ("input", "labels")}).values()
    assert loss == pytest.approx(Case(truth).loss, rel=1e-5)
