"""The step graph's interface."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import (
    assert_gradients_match,
    classifier,
    forward_of,
    labelled,
    names,
    stored,
    torch_loss,
)

X = np.array([[1, 2], [3, -4]], np.float32)

SETTINGS = ("accumulate", "max_grad_norm", "schedule", "warmup", "total_updates", "horizon", "batch_weight")
COUNTERS = [f"recipe/{name}" for name in ("steps", "updates", "accumulated_steps", "accumulated_share")]


@pytest.fixture(scope="module")
def forward():
    return forward_of(classifier(nn.BatchNorm2d(4)))


def scaling(body, inputs="float[n, 2] x", outputs="float[n, 2] y", weights="float[2] w = {2, 3}"):
    return parse(f"g ({inputs}) => ({outputs}) <{weights}> {{ {body} }}", domains=())


def test_inputs_and_outputs(forward):
    before = forward.SerializeToString()
    step = pg.export_training_graph(forward, optimizer="sgd", momentum=0.9, train="6.*", wrt="input")

    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in forward.graph.initializer}
    moments = ["optimizer/6.weight/momentum", "optimizer/6.bias/momentum"]
    settings = [name for name in names(step.graph.input) if name.startswith("recipe/")]
    accumulators = ["optimizer/6.weight/accumulated", "optimizer/6.bias/accumulated"]
    assert {*settings} == {*COUNTERS, *(f"recipe/{name}" for name in SETTINGS)}
    assert names(step.graph.input) == [
        "input",
        "labels",
        *weights,
        "learning_rate",
        *moments,
        *settings,
        *accumulators,
    ]
    assert all(np.array_equal(stored(step)[name], weight) for name, weight in weights.items())
    assert stored(step)["learning_rate"].shape == ()
    assert names(step.graph.output) == [
        "loss",
        *(f"{name}_grad" for name in ("6.weight", "6.bias", "input")),
        *(f"{name}_next" for name in ("1.running_mean", "1.running_var", "6.weight", "6.bias", *moments)),
        *(f"{name}_next" for name in (*COUNTERS, *accumulators)),
        "recipe/gradient_norm",
        "recipe/status",
    ]
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in step.graph.input[:2]] == ["batch"] * 2
    assert forward.SerializeToString() == before


def test_the_same_request_gives_the_same_bytes(forward):
    one, other = (pg.export_training_graph(forward, optimizer="adamw") for _ in range(2))
    assert one.SerializeToString() == other.SerializeToString()


def test_a_frozen_backbone_has_no_backward_pass():
    net, batch = classifier(), labelled(5)
    step = pg.export_training_graph(forward_of(net), freeze=["0.*"])
    net[0].requires_grad_(False)
    assert_gradients_match(run_model(step, batch), net, torch_loss(net, batch))
    operators = [node.op_type for node in step.graph.node]
    layers = [op for op in operators if "Conv" in op or "Pool" in op]
    assert len(layers) == 3
    assert not any("Grad" in op for op in layers)


def test_saliency_and_grad_cam():
    net, x = classifier(), labelled(3)["input"]
    forward, seed = forward_of(net), np.eye(4, dtype=np.float32)[:3]
    inner = forward.graph.node[1].output[0]
    step = pg.export_training_graph(forward, "none", freeze="*", wrt=["input", inner])
    outputs = run_model(step, {"input": x, "output_grad": seed})

    image = torch.tensor(x, requires_grad=True)
    features = net[:2](image)
    scores = net[2:](features)
    expected = [scores, *torch.autograd.grad(scores, [image, features], torch.tensor(seed)), features]
    assert list(outputs) == ["output", "input_grad", f"{inner}_grad", inner]
    for got, truth in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(got, truth.detach(), atol=1e-6)


def test_without_a_loss_each_float_output_takes_a_gradient():
    body = "y = Mul(x, w) z = Mul(y, other) best = ArgMax<axis = 1>(y)"
    forward = scaling(
        body, "float[n, 2] x, float[n, 2] other", "float[n, 2] y, int64[n, 1] best, float[n, 2] z"
    )
    feeds = {"x": X, "other": X + 1, "y_grad": X * 2, "z_grad": X * 3}
    outputs = run_model(pg.export_training_graph(forward, "none"), feeds)
    assert list(outputs) == ["y", "best", "z", "w_grad"]
    np.testing.assert_allclose(outputs["w_grad"], (X * (X * 2 + X * 3 * (X + 1))).sum(0))


def test_the_loss_judges_one_of_several_outputs_and_inference_keeps_all():
    forward = scaling(
        "y = Mul(x, w) z = Mul(other, v)",
        "float[n, 2] x, float[n, 2] other",
        "float[n, 2] y, float[n, 2] z",
        "float[2] w = {2, 3}, float[2] v = {4, 5}",
    )
    with pytest.warns(pg.PoolGradWarning, match="only the first, 'y'"):
        assert names(pg.export_training_graph(forward, "mse").graph.output) == ["loss", "w_grad"]
    trainer = pg.Trainer(pg.export_training_graph(forward, "l1", "sgd", prediction="z"))
    trainer.step({"x": X, "other": abs(X), "target": 0 * X}, learning_rate=1)
    outputs = run_model(trainer.inference_model(), {"x": X, "other": X})
    np.testing.assert_allclose(outputs["y"], X * [2, 3])
    np.testing.assert_allclose(outputs["z"], X * [4 - 1, 5 - 1.5])


@pytest.mark.parametrize("name", ["target", "loss", "learning_rate", "w_grad", "w_next"])
@pytest.mark.parametrize("is_output", [False, True], ids=["inner", "output"])
def test_the_model_may_use_our_names_for_its_results(name, is_output):
    output = name if is_output else "y"
    body = f"{name} = Mul(x, w)" + ("" if is_output else f" y = Identity({name})")
    step = pg.export_training_graph(scaling(body, outputs=f"float[n, 2] {output}"), "mse", "sgd")

    onnx.checker.check_model(step, full_check=True)
    outputs = run_model(step, {"x": X, "target": X})
    assert list(outputs)[:4] == ["loss", "w_grad", "w_next", "recipe/steps_next"]
    np.testing.assert_allclose(outputs["w_grad"], [5, 20])
    np.testing.assert_allclose(run_model(pg.Trainer(step).inference_model(), {"x": X})[output], X * [2, 3])


@pytest.mark.parametrize("name", ["target", "loss", "learning_rate", "w_grad", "w_next"])
def test_an_input_with_one_of_our_names_is_refused(name):
    with pytest.raises(pg.PoolGradError, match=f"name.*'{name}'"):
        pg.export_training_graph(scaling(f"y = Mul({name}, w)", f"float[n, 2] {name}"), "mse", "sgd")


def test_a_tensor_that_no_gradient_reaches_gets_zeros():
    forward = scaling("y = Mul(x, w)", "float[n, 2] x, float[m] idle")
    with pytest.warns(pg.PoolGradWarning, match="no gradient reaches 'idle'"):
        step = pg.export_training_graph(forward, "mse", wrt="idle")
    assert run_model(step, {"x": X, "idle": X[0], "target": X})["idle_grad"].tolist() == [0, 0]


def test_a_model_that_computes_its_own_loss_trains():
    forward = scaling("p = Mul(x, w) s = Mul(p, p) y = ReduceMean<keepdims = 0>(s)", outputs="float y")
    trainer = pg.Trainer(pg.export_training_graph(forward, "none", "sgd"))
    assert trainer.step({"x": X}, learning_rate=0.1) == pytest.approx(55)
    np.testing.assert_allclose(trainer.state()["w"], [2 - 1, 3 - 3], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": "6.weihgt"}, r"--train '6.weihgt' matches no weight; the nearest are 6.weight"),
        ({"freeze": ["0.*", "head.*"]}, r"--freeze 'head.\*' matches no weight"),
        ({"train": "1.running_mean"}, "no gradient reaches"),
        ({"freeze": "*"}, "all weights are frozen"),
        ({"wrt": "inptu"}, "the nearest are input"),
        ({"prediction": "outptu"}, "the nearest are output"),
        ({"loss": "hinge"}, "unknown loss 'hinge'"),
        ({"optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"target": "gpu"}, "unknown target 'gpu'"),
        ({"momentum": 0.9}, "momentum needs an optimizer"),
        ({"learning_rate": 0.1}, "needs an optimizer"),
        ({"optimizer": "adamw", "momentum": 0.9}, "adamw has no setting momentum"),
        ({"optimizer": "adamw", "betas": (0.9, 1)}, "beta is 1"),
        ({"optimizer": "sgd", "learning_rate": float("nan")}, "is nan"),
        ({"class_weights": [1, 2]}, "2 class weights were given for 4 classes"),
        ({"class_weights": [1, -2, 1, 1]}, "not negative"),
        ({"loss": "mse", "ignore_index": 0}, "need cross-entropy"),
    ],
)
def test_a_bad_request_is_named(forward, arguments, message):
    with pytest.raises(pg.PoolGradError, match=message):
        pg.export_training_graph(forward, **arguments)


def test_a_step_graph_is_no_forward_model_nor_the_reverse(forward):
    with pytest.raises(pg.PoolGradError, match="training graph already"):
        pg.export_training_graph(pg.export_training_graph(forward))
    with pytest.raises(pg.PoolGradError, match="onnx-poolgrad export"):
        pg.Trainer(forward)
    with pytest.raises(pg.PoolGradError, match="no single loss"):
        pg.Trainer(pg.export_training_graph(forward, "none"))


def test_a_glob_for_wrt_passes_over_settings_and_outputs():
    forward = parse(
        """g (float[1, 1, 2] x) => (float[1, 1, 4] y) <float[3] scales = {1, 1, 2}> {
            square = Mul(x, x) y = Resize(square, , scales)
        }""",
        domains=(),
    )
    feeds = {"x": np.float32([[[1, 3]]]), "y_grad": np.float32([[[1, 2, 3, 4]]])}
    outputs = run_model(pg.export_training_graph(forward, "none", wrt="*"), feeds)
    found = {name: value.ravel().tolist() for name, value in outputs.items() if name.endswith("_grad")}
    assert found == {"x_grad": [6, 42], "square_grad": [3, 7]}
    with pytest.raises(pg.PoolGradError, match="'y' names an output"):
        pg.export_training_graph(forward, "none", wrt="y")
