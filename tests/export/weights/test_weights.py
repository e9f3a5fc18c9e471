"""Which tensors are trained, however a model stores them."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning
from tests.support.gradients import export_from_torch
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import (
    IMAGE,
    assert_gradients_match,
    classifier,
    forward_of,
    labelled,
    names,
    stored,
    torch_loss,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


def trained(step):
    return [name.removesuffix("_grad") for name in names(step.graph.output) if name.endswith("_grad")]


@pytest.mark.parametrize("count", [1, 6], ids=["one", "all"])
def test_weights_in_constant_nodes(count):
    net, batch = classifier(nn.BatchNorm2d(4)), labelled(5)
    forward = forward_of(net)
    for tensor in list(forward.graph.initializer)[: 7 if count > 1 else 1]:
        forward.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        forward.graph.initializer.remove(tensor)
    outputs = run_model(pg.export_training_graph(forward), batch)
    assert_gradients_match(outputs, net, torch_loss(net, batch))
    np.testing.assert_allclose(outputs["1.running_mean_next"], net[1].running_mean, atol=1e-6)


def test_initializers_that_are_also_inputs():
    net, batch = classifier(), labelled(5)
    forward = forward_of(net)
    for tensor in forward.graph.initializer:
        forward.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, None))
    assert_gradients_match(run_model(pg.export_training_graph(forward), batch), net, torch_loss(net, batch))


def test_constants_are_trained_only_by_their_full_name():
    forward = parse(
        """g (float[n, 1, 2] x) => (float[n, 1, 4] y)
        <float[1] w = {2}, float half = {0.5}, float[1] top = {6}, float[3] scales = {1, 1, 2}> {
            shift = Constant<value = float[2] {1, 2}>()
            a = Add(x, shift) b = Mul(a, w) c = Mul(b, half) d = Clip(c, , top) y = Resize(d, , scales)
        }""",
        domains=(),
    )
    assert trained(pg.export_training_graph(forward, "mse")) == ["w"]
    assert trained(pg.export_training_graph(forward, "mse", train="*")) == ["w"]
    assert trained(pg.export_training_graph(forward, "mse", train=["half", "shift"])) == ["half", "shift"]


def test_an_identity_ties_weights():
    forward = parse(
        "g (float[n] x) => (float[n] y) <float[1] w = {3}> { v = Identity(w) a = Mul(x, w) y = Mul(a, v) }",
        domains=(),
    )
    feeds = {"x": np.ones(1, np.float32), "y_grad": np.ones(1, np.float32)}
    outputs = run_model(pg.export_training_graph(forward, "none"), feeds)
    assert {name: value.tolist() for name, value in outputs.items()} == {"y": [9], "w_grad": [6]}


def test_equal_weights_that_pytorch_stored_once_are_parted():
    net, batch, file = classifier(nn.GroupNorm(2, 4), nn.BatchNorm2d(4)).eval(), labelled(5), io.BytesIO()
    example = (torch.tensor(batch["input"]),)
    torch.onnx.export(net, example, file, input_names=["input"], dynamo=False, do_constant_folding=False)
    forward = onnx.load_from_string(file.getvalue())
    assert len(forward.graph.initializer) < len(list(net.parameters()))
    assert_gradients_match(run_model(pg.export_training_graph(forward), batch), net, torch_loss(net, batch))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("mean", torch.rand(2, 1, 1))
        self.body = classifier(nn.GroupNorm(2, 4), nn.BatchNorm2d(4))

    def forward(self, x):
        return self.body((x - self.mean) * 0.3) * self.temperature


@pytest.mark.parametrize("optimize", [False, True])
def test_the_dynamo_exporters_constants_and_buffers_are_not_trained(optimize):
    net, batch = Tempered().eval(), labelled(5)
    for parameter in net.parameters():
        if parameter.ndim == 1:
            nn.init.uniform_(parameter, 0.2, 1)
    example = (torch.zeros(5, *IMAGE),)
    program = torch.onnx.export(net, example, input_names=["input"], optimize=optimize, verbose=False)
    step = pg.export_training_graph(program.model_proto)
    if optimize:
        # It folds weights into tensors of other names.
        sizes = [stored(step)[name].size for name in trained(step)]
        assert sorted(sizes) == sorted(parameter.numel() for parameter in net.parameters())
    else:
        assert_gradients_match(run_model(step, batch), net, torch_loss(net, batch))


def test_a_batch_norm_that_is_used_twice_moves_twice():
    norm = nn.BatchNorm2d(4)
    net, batch = classifier(norm, nn.Softsign(), norm), labelled(5)
    outputs = run_model(pg.export_training_graph(forward_of(net)), batch)
    torch_loss(net, batch)
    (mean,) = (value for name, value in outputs.items() if name.endswith("running_mean_next"))
    np.testing.assert_allclose(mean, norm.running_mean, atol=1e-6)


def test_statistics_that_share_a_tensor_with_weights_get_their_own():
    forward = parse(
        """g (float[n, 1] x) => (float[n, 1] y) <float[1] one = {1}, float[1] zero = {0}> {
            variance = Identity(one)
            y, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(x, one, zero, zero, variance)
        }""",
        domains=(),
    )
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd"))
    trainer.step({"x": [[0], [6]], "target": [[0], [0]]}, learning_rate=0)
    state = {name: value.item() for name, value in trainer.state().items()}
    assert state == {"one": 1, "zero": 0, "zero_1": 1.5, "variance": 5}


class GeneralisedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor([3.0]))

    def forward(self, x):
        return nn.functional.avg_pool2d(x.clamp(min=0.1).pow(self.p), 3, 1, 1).pow(1 / self.p)


@pytest.mark.parametrize("layer", [GeneralisedMean(), nn.BatchNorm2d(4, affine=False)], ids=["p", "fixed"])
def test_exactly_the_parameters_are_trained(layer):
    net, batch = classifier(layer), labelled(5)
    outputs = run_model(pg.export_training_graph(forward_of(net)), batch)
    assert_gradients_match(outputs, net, torch_loss(net, batch))


def test_constants_that_a_simplifier_made_initializers():
    net, batch = classifier(nn.GELU()), labelled(5)
    forward = forward_of(net)
    for node in [node for node in forward.graph.node if node.op_type == "Constant"]:
        node.attribute[0].t.name = node.output[0]
        forward.graph.initializer.append(node.attribute[0].t)
        forward.graph.node.remove(node)
    assert_gradients_match(run_model(pg.export_training_graph(forward), batch), net, torch_loss(net, batch))


@pytest.mark.parametrize("source", [11, 13, 17])
def test_batch_statistics_at_opset_13(source):
    net, batch = classifier(nn.BatchNorm2d(4)), labelled(5)
    step = pg.export_training_graph(forward_of(net, opset=source), opset=13)
    outputs = run_model(step, batch)
    assert_gradients_match(outputs, net, torch_loss(net, batch))
    np.testing.assert_allclose(outputs["1.running_mean_next"], net[1].running_mean, atol=1e-6)
    trainer = pg.Trainer(step, learning_rate=0)
    trainer.step(batch)
    assert trainer.evaluate(batch).loss == pytest.approx(torch_loss(net.eval(), batch).item(), rel=1e-3)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(4, 1) + 0.5)

    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / (self.alpha + 1)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.BatchNorm1d(4), "a BatchNorm into '0.weight'"), (Snake(), "some uses of '1.alpha'")],
    ids=["batch norm", "snake"],
)
def test_a_warning_tells_when_the_dynamo_exporter_changed_what_a_name_means(layer, message):
    forward = export_from_torch(nn.Sequential(nn.Conv1d(2, 4, 3), layer).eval(), torch.randn(2, 2, 5), True)
    with pytest.warns(PoolGradWarning, match=message):
        pg.export_training_graph(forward, "mse")
    with warnings.catch_warnings(action="error", category=PoolGradWarning):
        pg.export_training_graph(forward, "mse", freeze="*", wrt="input")


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.rand(4))
        self.register_buffer("running_var", torch.rand(4) + 0.5)

    def forward(self, x):
        return (x - self.running_mean.view(-1, 1, 1)) * self.running_var.view(-1, 1, 1).rsqrt()


def test_statistics_in_plain_arithmetic_are_not_trained():
    net, batch = classifier(FrozenNorm()), labelled(5)
    outputs = run_model(pg.export_training_graph(forward_of(net)), batch)
    assert_gradients_match(outputs, net, torch_loss(net, batch))
