"""After the same steps, the inference model is the module in eval(), from each of PyTorch's exporters."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.torch import export_module
from tests.support.gradients import export_from_torch
from tests.support.sessions import run_model

X = torch.randn(3, 4, 3, 2, generator=torch.Generator().manual_seed(0)) * 2 + 1
OWN_EXPORTERS = ["torchscript", "dynamo", "optimized"]


class Net(nn.Module):
    """A layer, and then some functions of the net and the layer's result side by side."""

    def __init__(self, *functions, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.functions, self.first = functions, nn.Conv2d(4, 4, 1)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        x = self.first(x).sin() + x
        return torch.cat([function(self, x).flatten(1) for function in self.functions], 1)


def exported(net, exporter, x=X, **options):
    """Tracing moves the running statistics, so the net goes on from where the file is."""
    if exporter == "module":
        return export_module(net, x, input_names=["input"], **options)
    if exporter == "torchscript":
        return export_from_torch(net, x, dynamo=False, dynamic=(), **options)
    return export_from_torch(net, x, dynamo=True, optimize=exporter == "optimized", **options)


def assert_is_eval(trainer, net, x=X):
    wanted, batch = copy.deepcopy(net).eval()(x).detach().numpy(), {"input": x.numpy()}
    shipped = run_model(trainer.inference_model(), batch, library=False)
    for results in (shipped, trainer.predict(batch)):
        np.testing.assert_allclose(next(iter(results.values())), wanted, rtol=2e-4, atol=2e-5)
    assert trainer.evaluate(batch | {"target": 0 * wanted}).loss == pytest.approx((wanted**2).mean(), 1e-4)


def trained_alike(forward, net, **options):
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse", "sgd", **options), threads=1)
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for x in (X, X.flip(1) * 2, X - 1):
        optimizer.zero_grad()
        (y := net(x)).square().mean().backward()
        optimizer.step()
        trainer.step({"input": x.numpy(), "target": np.zeros(y.shape)}, learning_rate=0.05)
    return trainer


def untrained(forward, **options):
    return pg.Trainer(pg.export_training_graph(forward, "mse", "sgd", **options), threads=1)


@pytest.mark.parametrize("exporter", ["module", *OWN_EXPORTERS])
def test_batch_norms_move_as_in_pytorch(exporter):
    net = Net(
        lambda net, x: net.shared(x) * net.bare(x) + net.shared(x * 3 + 2) - net.shared(x.cos()),
        lambda net, x: net.bare(x.square()),
        lambda net, x: net.flat(x[:, :, 0, 0]),
        lambda net, x: net.untracked(x).exp(),
        shared=nn.BatchNorm2d(4, momentum=0.4),
        bare=nn.BatchNorm2d(4, affine=False),
        flat=nn.BatchNorm1d(4),
        untracked=nn.BatchNorm2d(4, track_running_stats=False),
    )
    for layer in (net.shared, net.flat, net.untracked):
        nn.init.uniform_(layer.weight, 0.5, 1), nn.init.normal_(layer.bias)
    assert_is_eval(trained_alike(exported(net, exporter), net), net)


@pytest.mark.parametrize(("exporter", "target"), [("module", "custom"), ("torchscript", "standard")])
def test_instance_norms_track_their_statistics(exporter, target):
    net = Net(
        lambda net, x: net.shared(x) * net.shared(x.cos()),
        lambda net, x: net.bare(x.flatten(2)).exp(),
        shared=nn.InstanceNorm2d(4, momentum=0.3, affine=True, track_running_stats=True),
        bare=nn.InstanceNorm1d(4, track_running_stats=True),
    )
    assert_is_eval(trained_alike(exported(net, exporter), net, target=target), net)


def test_a_batch_norm_moves_though_the_loss_does_not_read_it():
    class Two(Net):
        def forward(self, x):
            return functional.gelu(self.first(x)), self.norm(x)

    net = Two(norm=nn.BatchNorm2d(4))
    trainer = untrained(exported(net, "torchscript"), prediction="output")
    trainer.step({"input": X.numpy(), "target": X.numpy()})
    net(X)
    np.testing.assert_allclose(trainer.state()["norm.running_var"], net.norm.running_var, 1e-5)


def test_other_files_keep_the_biased_variance():
    net = nn.BatchNorm2d(4, momentum=0.5)
    forward = exported(net, "torchscript")
    forward.producer_name = "another"
    trainer = untrained(forward)
    trainer.step({"input": X.numpy(), "target": X.numpy()})
    wanted = (net.running_var + X.var((0, 2, 3), correction=0)) / 2
    np.testing.assert_allclose(trainer.state()["running_var"], wanted, 1e-5)


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        if not self.training:
            return x - self.centre
        self.centre.mul_(0.9).add_(x.mean().detach() / 10)
        return x - x.mean()


@pytest.mark.parametrize(
    ("layer", "exporter", "message"),
    [
        (nn.BatchNorm2d(4, momentum=None), "module", "momentum=None"),
        (nn.BatchNorm2d(4, momentum=None), "torchscript", "momentum=None"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "optimized", "lacks the running statistics"),
        (OwnNorm(), "module", "changes 'centre'"),
        (OwnNorm(), "optimized", "changes 'centre'"),
    ],
)
def test_statistics_that_cannot_be_kept_are_refused(layer, exporter, message):
    with pytest.raises(pg.PoolGradError, match=message):
        pg.export_training_graph(exported(layer, exporter), "mse", wrt="input")


def in_training(function):
    return lambda net, x: function(x) if net.training else x


def per_sample(x):
    return x.shape[0], 1, 1, 1


MASKS = [
    in_training(lambda x: x * x.new_empty(per_sample(x)).bernoulli_(0.7).div_(0.7)),
    in_training(lambda x: x * x.new_empty(per_sample(x)).bernoulli_(0.995) / 0.995),
    in_training(lambda x: x.div(0.4) * (0.4 + torch.rand(per_sample(x))).floor()),
    in_training(lambda x: torch.where(torch.rand_like(x) < 0.2, 0.0, x * 1.25)),
    in_training(lambda x: x * torch.bernoulli(torch.full_like(x, 0.5)) * 2),
    lambda net, x: functional.dropout(x, 0.3, net.training),
    lambda net, x: functional.scaled_dot_product_attention(x, x, x, None, 0.3 * net.training),
]
FEATURE_MASKS = [
    lambda net, x: functional.dropout1d(x.flatten(2), 0.5, net.training),
    lambda net, x: functional.dropout2d(x, 0.3, net.training),
    lambda net, x: functional.dropout3d(x[..., None], 0.1, net.training),
    lambda net, x: functional.alpha_dropout(x, 0.3, net.training),
    lambda net, x: functional.feature_alpha_dropout(x, 0.05, net.training),
]
RRELU = [lambda net, x: functional.rrelu(x, 0.1, 0.4, net.training)]
NOISES = [
    in_training(lambda x: x + 0.1 * torch.randn_like(x)),
    in_training(lambda x: x * (torch.rand_like(x) + 0.5)),
    in_training(lambda x: x * (torch.rand_like(x) < 0.3)),
]


def assert_training_draws(trainer, width):
    batch = {"input": X.numpy(), "target": np.zeros((len(X), width))}
    assert trainer.step(batch, learning_rate=0.0) != trainer.step(batch, learning_rate=0.0)


@pytest.mark.parametrize("exporter", OWN_EXPORTERS)
def test_a_file_shows_its_dropout_layers(exporter):
    net = Net(*MASKS, *(RRELU if exporter == "torchscript" else FEATURE_MASKS))
    assert_is_eval(untrained(exported(net, exporter)), net)


@pytest.mark.parametrize("function", [MASKS[-1], *RRELU], ids=["attention", "rrelu"])
def test_torchscript_files_draw_in_training(function):
    assert_training_draws(untrained(exported(Net(function), "torchscript")), X[0].numel())


@pytest.mark.parametrize("noise", NOISES)
def test_a_file_does_not_show_whether_other_noise_stays(noise):
    forward = exported(net := Net(noise), "torchscript")
    with pytest.raises(pg.PoolGradError, match="--inference-noise"):
        untrained(forward)
    assert_is_eval(untrained(forward, inference_noise="off"), net)
    kept = untrained(forward, inference_noise="keep")
    assert (kept.predict({"input": X.numpy()})["output"] != net.eval()(X).detach().numpy()).mean() > 0.3


def test_export_module_follows_eval():
    net = Net(
        *MASKS[:1],
        *FEATURE_MASKS[3:],
        *RRELU,
        *NOISES,
        lambda net, x: x * torch.bernoulli(torch.full_like(x, 0.6)) if net.training else x * 0.6,
        lambda net, x: net.norm(x) if net.training else net.norm(x).clamp(max=0.5) + net.shift,
        lambda net, x: net.last(x + torch.randn_like(x) * x.tanh().exp()) if net.training else net.last(x),
        norm=nn.BatchNorm2d(4),
        last=nn.Linear(2, 2),
        shift=nn.Buffer(torch.tensor([1.0, 2])),
    )
    forward = exported(net, "module")
    assert all(layer.training for layer in net.modules())
    assert_is_eval(untrained(forward, opset=21), net, torch.cat([X, X[:2] + 1]))

    # The adapters and the trained weights must reach the branches that only eval() takes.
    trainer = untrained(forward, lora="*.weight", lora_rank=1, train="*.bias")
    assert_training_draws(trainer, width := net(X).shape[1])
    trainer.step({"input": X.numpy(), "target": np.ones((len(X), width))}, learning_rate=0.01)
    merged = {
        t.name: torch.tensor(onnx.numpy_helper.to_array(t))
        for t in trainer.inference_model().graph.initializer
    }
    assert not torch.equal(merged["last.weight"], net.last.weight)
    net.load_state_dict(merged, strict=False)
    assert_is_eval(trainer, net)


@pytest.mark.parametrize("exporter", ["module", "torchscript"])
def test_noise_that_eval_has_too_stays(exporter):
    functions = [lambda net, x: 3 + torch.randn_like(x) * (0 * x).exp(), MASKS[0]]
    if exporter == "module":
        functions += [
            lambda net, x: functional.dropout(1 + 0 * x, 0.5),
            lambda net, x: functional.dropout2d(1 + 0 * x),
        ]
    net, x = Net(*functions), X.repeat(100, 1, 1, 1)
    model = untrained(exported(net, exporter, x)).inference_model()
    (y,) = run_model(model, {"input": x.numpy()}, library=False).values()
    sampled, path, *dropped = np.split(y, len(functions), 1)
    assert (sampled.mean(), sampled.std()) == pytest.approx((3, 1), abs=0.1)
    np.testing.assert_allclose(path, net.eval()(x).detach()[:, 24:48], atol=1e-5)
    assert all(set(np.unique(part)) == {0, 2} for part in dropped)


class Classifier(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.drop, self.head = finish, nn.Dropout2d(), nn.Linear(24, 5)

    def forward(self, x):
        scores = self.head(self.drop(x).flatten(1))
        return (scores, 2 * scores) if self.training else self.finish(scores)


def test_a_softmax_that_only_eval_has_is_not_applied_twice():
    forward = exported(Classifier(lambda y: y.softmax(1)), "module")
    trainer = pg.Trainer(pg.export_training_graph(forward, classes=3), threads=1)
    batch = {"input": X.numpy(), "labels": np.array([2, 0, 1])}
    chances, _ = trainer.predict(batch).values()
    np.testing.assert_allclose(chances.sum(1), 1, 1e-6)
    assert trainer.evaluate(batch).loss == pytest.approx(
        -np.log(chances[range(3), batch["labels"]]).mean(), 1e-5
    )


def test_an_output_that_eval_reshapes_is_refused():
    with pytest.raises(pg.PoolGradError, match="follow_eval=False"):
        exported(Classifier(lambda y: y.argmax(1)), "module")


def test_conv3d_without_a_bias_ships():
    net = Net(lambda net, x: net.conv(x[..., None]), conv=nn.Conv3d(4, 3, 1, bias=False))
    assert_is_eval(trained_alike(exported(net, "dynamo"), net), net)


def attending(mask, rate=0.0):
    return lambda net, x: functional.scaled_dot_product_attention(
        x, x, x, mask(x[:, :1]), rate * net.training
    )


@pytest.mark.parametrize("rate", [0, 1e-9])
def test_attention_masks_broadcast_at_opset_23(rate):
    net = Net(
        attending(lambda x: x.amax(3)[:, :, None] > x.amax(3).amin(2)[..., None, None], rate),
        attending(lambda x: x[:1, 0, :, 0], rate),
        attending(lambda x: x[..., :1], rate),
    )
    assert_is_eval(trained_alike(exported(net, "module", opset_version=23), net), net)


def test_plain_gradients_overlook_a_no_grad_block():
    def taught(net, x):
        with torch.no_grad():
            return x.sin()

    step = pg.export_training_graph(exported(Net(taught), "dynamo"), "none", plain_gradients=True)
    net = Net(lambda net, x: x.sin())
    net(X).sum().backward()
    got = run_model(step, {"input": X.numpy(), "output_grad": np.ones((3, 24), np.float32)})
    np.testing.assert_allclose(got["first.bias_grad"], net.first.bias.grad, 1e-4)
