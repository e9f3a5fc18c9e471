"""Every real forward model exports, and every real checkpoint trains."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import CORPUS, FORWARD_CASES, Case
from tests.support.sessions import run_model
from tests.support.training import names


@pytest.mark.parametrize("target", ["custom", "standard"])
@pytest.mark.parametrize("name", FORWARD_CASES)
def test_loss_and_gradients_match_pytorch(name, target):
    case = Case(name)
    loss = "mse" if "target" in case.inputs else "cross-entropy"
    step = pg.export_training_graph(case.forward, loss, target=target)

    onnx.checker.check_model(step, full_check=True)
    data = {key: case.inputs[key] for key in ("input", "labels", "target") if key in case.inputs}
    outputs = run_model(step, data, library=target == "custom")
    case.assert_matches(outputs)
    assert {key for key in outputs if key.endswith("_grad")} == {f"{key}_grad" for key in case.gradients}
    if target == "standard":
        assert [imported.domain for imported in step.opset_import] == [""]


def test_running_means_match_pytorch_and_are_not_updated_in_place():
    case = Case("resnet_bn")
    session = pg.create_session(pg.export_training_graph(case.forward, train="m4.*"))
    means = [name for name in case.updated if name.endswith("running_mean")]
    data = {name: case.inputs[name] for name in ("input", "labels")}
    assert len(means) == 6
    for _ in range(2):
        for name, mean in zip(means, session.run([f"{name}_next" for name in means], data), strict=True):
            np.testing.assert_allclose(mean, case.updated[name], atol=1e-6)


def test_frozen_batch_norm_has_no_state():
    step = pg.export_training_graph(Case("resnet_frozen_bn").forward)
    assert not [name for name in names(step.graph.output) if name.endswith("_next")]


@pytest.mark.parametrize("name", ["lenet_avg", "resnet_bn"])
def test_a_rewritten_checkpoint_trains_as_the_exported_model_does(name):
    case = Case(name)
    data = {key: case.inputs[key] for key in ("input", "labels")}
    rewritten = pg.Trainer(pg.rewrite(case.training, checkpoint=CORPUS / name / "checkpoint"), "sgd")
    forward = onnx.load(case.forward)
    forward.producer_name = ""  # PyTorch's running variance is unbiased, and onnxruntime-training's is not.
    exported = pg.Trainer(pg.export_training_graph(forward, optimizer="sgd"))

    losses = [[trainer.step(data, 0.05) for _ in range(5)] for trainer in (rewritten, exported)]
    assert losses[0][0] == pytest.approx(case.loss, rel=1e-4)
    assert losses[0][-1] < losses[0][0]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert rewritten.evaluate(data).loss == pytest.approx(exported.evaluate(data).loss, rel=1e-4)
    got, expected = (
        run_model(trainer.inference_model(), {"input": data["input"]}, library=False)
        for trainer in (rewritten, exported)
    )
    assert list(got) == ["output"]
    np.testing.assert_allclose(got["output"], expected["output"], atol=1e-4)


@pytest.mark.parametrize(
    "folder",
    [
        CORPUS / "autoencoder_mse",
        CORPUS.with_name("ort-training-extra") / "transposed_1d_bce",
        CORPUS.with_name("ort-training-extra") / "seg_weights_ignore",
        CORPUS.with_name("ort-training-extra") / "convnext_opset14",
    ],
    ids=lambda folder: folder.name,
)
def test_the_net_is_found_inside_a_generated_graph(folder):
    case, forward = Case(folder.name, folder.parent), onnx.load(folder / "forward.onnx")
    generated = onnx.load(case.training)
    generated.graph.initializer.extend(
        tensor for tensor in forward.graph.initializer if tensor.name in names(generated.graph.input)
    )
    trainer = pg.Trainer(generated)

    feeds = {"input": case.inputs["input"]}
    got = run_model(trainer.inference_model(), feeds, library=False)
    np.testing.assert_allclose(got["output"], run_model(forward, feeds)["output"], atol=1e-5)
    data = {key: case.inputs[key] for key in ("input", "labels", "target") if key in case.inputs}
    assert trainer.evaluate(data, batch_size=1).loss == pytest.approx(case.loss, rel=1e-4)


def test_a_graph_without_weights_asks_for_the_checkpoint():
    with pytest.raises(pg.PoolGradError, match="--checkpoint"):
        pg.Trainer(Case("lenet_avg").training)
