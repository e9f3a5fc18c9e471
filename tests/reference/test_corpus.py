"""The evaluator runs onnxruntime-training's own graphs, untouched, and gives PyTorch's answers."""

import numpy as np
import onnx
import pytest

from onnx_poolgrad import reference
from tests.support.corpus import CORPUS, Case, gradient_errors

# What a faithful float32 run stays under.
TOLERANCE = 2e-5

GRAPHS = [
    path.parent
    for corpus in (CORPUS, CORPUS.with_name("ort-training-extra"))
    for path in sorted(corpus.glob("*/training_model.onnx"))
]


def loss_and_gradients(case):
    model = onnx.load(case.training)
    gradients = {
        node.input[0].removesuffix("_grad.accumulation.buffer"): node.input[1]
        for node in model.graph.node
        if node.op_type == "InPlaceAccumulatorV2"
    }
    names = [model.graph.output[0].name, *gradients.values()]
    loss, *values = reference.evaluator(model).run(names, case.inputs)
    return loss, dict(zip(gradients, values, strict=True))


@pytest.mark.parametrize("folder", [f for f in GRAPHS if f.name != "resnet_frozen_bn"], ids=lambda f: f.name)
def test_training_graph_gives_the_truth(folder):
    case = Case(folder.name, folder.parent)
    loss, gradients = loss_and_gradients(case)
    assert loss == pytest.approx(case.loss, rel=TOLERANCE)
    assert gradients.keys() == case.gradients.keys()
    assert max(gradient_errors(gradients, case.gradients).values()) < TOLERANCE


def test_an_unsound_graph_is_run_as_written():
    """It uses batch statistics where the net froze them, so the answer is onnxruntime-training's."""
    case = Case("resnet_frozen_bn")
    _, gradients = loss_and_gradients(case)
    with np.load(case.folder / "case.npz") as stored:
        theirs = {name: stored[f"ort/grad/{name}"] for name in gradients}
    assert max(gradient_errors(gradients, theirs).values()) < 1e-4
    assert max(gradient_errors(gradients, case.gradients).values()) > 0.1


def test_running_means_are_updated_as_in_pytorch():
    case = Case("resnet_bn")
    model = onnx.load(case.training)
    norms = [node for node in model.graph.node if node.op_type == "BatchNormInternal"]
    means = reference.evaluator(model).run([node.output[1] for node in norms], case.inputs)
    assert len(norms) == 6
    for node, mean in zip(norms, means, strict=True):
        np.testing.assert_allclose(mean, case.updated[node.input[3]], atol=1e-6)


@pytest.mark.parametrize(("name", "truth"), [("lenet_avg", "lenet_avg"), ("resnet_bn", "resnet_frozen_bn")])
def test_eval_model_gives_the_loss_with_frozen_statistics(name, truth):
    case = Case(truth)
    loss = reference.evaluator(CORPUS / name / "eval_model.onnx").run(None, case.inputs)[0]
    assert loss == pytest.approx(case.loss, rel=TOLERANCE)
