"""What PyTorch's dynamo exporter notes but does not write, against PyTorch's own gradients."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module
from tests.support.gradients import assert_gradients_match, export_from_torch, torch_gradients
from tests.support.sessions import run_model
from tests.support.training import names, stored

pytestmark = pytest.mark.filterwarnings("error::onnx_poolgrad.errors.PoolGradWarning")

X = torch.tensor([[-1.0, 0, 1, 6], [2, 2, -3, 0.5], [0, 0, 0, 0]])
LABELS = torch.tensor([1, -100, 3])
WEIGHTS = torch.tensor([0.5, 2, 0, 1])


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def assert_matches(forward, net, x=X):
    dy, expected = torch_gradients(net, x)
    step = pg.export_training_graph(forward, "none", wrt="input")
    got = run_model(step, {"input": x.numpy(), "output_grad": dy})
    assert sorted(got.keys() - {"output"} - {n for n in got if n.endswith("_next")}) == sorted(
        f"{n}_grad" for n in expected
    )
    assert_gradients_match({name: got[f"{name}_grad"] for name in expected}, expected)
    return got


def side_by_side(*functions):
    """One export for many functions. Each has its own copy of X, as the exporter merges equal nodes."""

    def forward(net, x):
        return torch.cat([function(x * 2**i / 2**i).flatten() for i, function in enumerate(functions, 1)])

    return Net(forward)


DETACHING = side_by_side(
    lambda x: x + (x.round() - x).detach(),
    lambda x: x * x.detach(),
    lambda x: x.detach() - 2 * x,
    lambda x: x.detach().sin() * x,
    lambda x: torch.cat([x.detach(), x.exp()]),
    lambda x: x.cos() @ x.exp().T.detach(),
    lambda x: functional.mse_loss(x.tanh(), x.square().detach()),
)
KINKS = side_by_side(
    functional.hardtanh,
    lambda x: x.clamp(0, 6),
    lambda x: x.clamp(min=1.0),
    lambda x: x.clamp(max=2.0),
    functional.relu6,
    lambda x: x.max(1).values,
    lambda x: x.min(-2, keepdim=True).values,
    lambda x: x.amax(1),
    lambda x: torch.linalg.vector_norm(x, 3, dim=1),
    lambda x: x.norm(dim=1),
)
SMOOTHING = side_by_side(
    lambda x: functional.cross_entropy(x, LABELS, label_smoothing=0.2),
    lambda x: functional.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=0.3),
    lambda x: functional.cross_entropy(
        x.T[None], LABELS[None], WEIGHTS, reduction="none", label_smoothing=0.1
    ),
    lambda x: functional.cross_entropy(
        x, torch.tensor([2, 0, 0]), WEIGHTS, reduction="sum", label_smoothing=0.4
    ),
)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("net", [DETACHING, KINKS, SMOOTHING], ids=["detach", "kinks", "smoothing"])
def test_notes_are_honoured(net, optimize):
    forward = export_from_torch(net, X, dynamo=True, dynamic=(), optimize=optimize)
    np.testing.assert_allclose(assert_matches(forward, net)["output"], net(X), rtol=1e-5, atol=1e-6)


def test_an_optimised_output_stays_detached():
    net = Net(lambda net, x: (x.sin(), x.cos().detach()))
    forward = torch.onnx.export(net.eval(), (X,), input_names=["x"], output_names=["a", "b"], verbose=False)
    step = pg.export_training_graph(forward.model_proto, "none", wrt="x")
    ones = np.ones_like(X)
    np.testing.assert_allclose(
        run_model(step, {"x": X.numpy(), "a_grad": ones, "b_grad": ones})["x_grad"], X.cos(), 1e-6
    )


@pytest.mark.parametrize("by_frequency", [False, True])
def test_an_embeddings_padding_row_never_learns(by_frequency):
    net, ids = (
        nn.Embedding(5, 3, padding_idx=-2, scale_grad_by_freq=by_frequency),
        torch.tensor([[3, 1, 1], [0, 3, 1]]),
    )
    step = pg.export_training_graph(export_from_torch(net, ids, dynamo=True), "none")
    dy = torch.randn(2, 3, 3)
    net(ids).backward(dy)
    np.testing.assert_allclose(
        run_model(step, {"input": ids.numpy(), "output_grad": dy.numpy()})["weight_grad"],
        net.weight.grad,
        1e-5,
    )


def test_folded_constants_are_no_weights():
    net = Net(lambda net, x: torch.cdist(x, torch.arange(120.0).view(30, 4)) + torch.ones_like(x[:, :1]))
    assert_matches(export_from_torch(net, X, dynamo=True, dynamic=()), net)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return -dy


def with_a_teacher(net, x):
    with torch.no_grad():
        taught = x.sin()
    return taught * x.cos() + (2 * x).data


def test_what_the_file_leaves_open_is_refused():
    class Open(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                taught = x.sin()
            return taught * Reversal.apply(x)

    forward = export_from_torch(Open(), X, dynamo=True)
    with pytest.raises(pg.PoolGradError, match=r"(?s)autograd.Function.*no_grad.*--plain-gradients"):
        pg.export_training_graph(forward, "none", wrt="input")


def test_export_module_keeps_names_statistics_modes_and_pools(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=0.3), nn.Tanh(), nn.BatchNorm2d(4).eval(),
        nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 5),
    )  # fmt: skip
    nn.init.zeros_(net[6].bias)
    nn.init.uniform_(net[1].running_mean)
    net[9].weight = net[8].weight
    before = copy.deepcopy(net.state_dict())
    export_module(
        net, torch.randn(1, 2, 9, 9), tmp_path / "net.onnx", input_names=["input"], output_names=["output"]
    )

    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    step = pg.export_training_graph(tmp_path / "net.onnx")
    np.testing.assert_array_equal(stored(step)["1.running_mean"], before["1.running_mean"])
    got = assert_matches(tmp_path / "net.onnx", net, torch.randn(5, 2, 9, 9))
    np.testing.assert_allclose(got["1.running_mean_next"], net[1].running_mean, atol=1e-6)
    assert "3.running_mean_next" not in got


def test_export_module_stops_gradients_where_pytorch_does():
    net = Net(lambda net, x: with_a_teacher(net, net.layer(x)), layer=nn.Linear(4, 4))
    assert_matches(export_module(net, X, input_names=["input"], output_names=["output"]), net)


def test_export_module_leaves_frozen_parameters_untrained():
    net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    assert names(pg.export_training_graph(export_module(net, X)).graph.output) == [
        "loss",
        "1.weight_grad",
        "1.bias_grad",
    ]


@pytest.mark.parametrize("mask", [None, torch.ones(8, 8, dtype=torch.bool)], ids=["plain", "masked"])
def test_export_module_keeps_attention_dropout(mask):
    net = Net(lambda net, x: functional.scaled_dot_product_attention(x, x, torch.ones_like(x), mask, 0.5))
    x = torch.zeros(200, 1, 8, 2)
    forward = export_module(net, x, input_names=["x"], output_names=["y"])
    step = pg.export_training_graph(forward, "none", wrt="x", seed_input=True)
    feeds = {"x": x.numpy()}
    seeds = {"y_grad": x.numpy(), "random_seed": np.array(0)}
    for y in (run_model(pg.rewrite(forward), feeds)["y"], run_model(step, feeds | seeds)["y"]):
        # Each result is twice the share of eight equal weights that were kept.
        assert (y.mean(), y.std()) == pytest.approx((1, 8**-0.5), abs=0.04)


def test_export_module_tells_what_it_cannot_keep():
    def function(net, x):
        net.count += x.mean().detach()
        return net.used(x + torch.ones(3, 4))

    net = Net(function, used=nn.Linear(4, 4), spare=nn.Linear(1, 1), count=nn.Buffer(torch.zeros(())))
    with warnings.catch_warnings(record=True, action="always") as caught:
        forward = export_module(net, X)
    text = " ".join(str(warning.message) for warning in caught)
    assert [word for word in ("'spare.weight'", "batch size at 3") if word not in text] == []
    assert net.count == 0
    assert "used.weight_grad" in names(pg.export_training_graph(forward, "none").graph.output)


class Doubling(Reversal):
    @staticmethod
    def backward(ctx, dy):
        return dy * 2


class Clipping(Reversal):
    @staticmethod
    def backward(ctx, dy):
        return (dy * 2).clamp(-50, 50)


def hooked(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x * 2


@pytest.mark.parametrize("function", [Reversal.apply, Clipping.apply, hooked])
def test_export_module_refuses_a_backward_that_changes_the_gradient(function):
    net = Net(lambda net, x: function(net.layer(x)), layer=nn.Linear(4, 4))
    with pytest.raises(pg.PoolGradError, match=r"own backward.*plain_gradients=True"):
        export_module(net, X)


def test_export_module_takes_a_backward_that_is_true_to_its_forward():
    net = Net(lambda net, x: Doubling.apply(net.layer(x)), layer=nn.Linear(4, 4))
    assert_matches(export_module(net, X, input_names=["input"], output_names=["output"]), net)


def test_export_module_takes_attention_with_a_trained_bias():
    def attend(net, x):
        heads = net.layer(x).view(x.shape[0], -1, 2, 4).transpose(1, 2)
        y = functional.scaled_dot_product_attention(heads, heads, heads, net.bias * 2)
        return y.transpose(1, 2).contiguous().reshape(x.shape[0], -1, 8)

    torch.manual_seed(0)
    net, x = (
        Net(attend, layer=nn.Linear(4, 8), bias=nn.Parameter(torch.randn(1, 2, 3, 3))),
        torch.randn(2, 3, 4),
    )
    assert_matches(export_module(net, x, input_names=["input"], output_names=["output"]), net, x)


def test_export_module_names_the_call_that_it_cannot_export():
    with pytest.raises(pg.PoolGradError, match=r"module:\s+No ONNX function found for .*zeta"):
        export_module(Net(lambda net, x: torch.special.zeta(x, x)), X)
