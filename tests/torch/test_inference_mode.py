"""After the same steps, the inference model is the module in eval(), from each of PyTorch's exporters."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.eval_mode import MASKS, Net, X, assert_is_eval, exported, in_training, slow, trained_alike
from tests.support.sessions import run_model

OWN_EXPORTERS = ["torchscript", slow("dynamo"), slow("optimized")]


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
        slow(nn.InstanceNorm2d(4, track_running_stats=True), "optimized", "lacks the running statistics"),
        (OwnNorm(), "module", "changes 'centre'"),
        slow(OwnNorm(), "optimized", "changes 'centre'"),
    ],
)
def test_statistics_that_cannot_be_kept_are_refused(layer, exporter, message):
    with pytest.raises(pg.PoolGradError, match=message):
        pg.export_training_graph(exported(layer, exporter), "mse", wrt="input")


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


@pytest.mark.parametrize("exporter", [slow("module"), "torchscript"])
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


@pytest.mark.slow
def test_an_output_that_eval_reshapes_is_refused():
    with pytest.raises(pg.PoolGradError, match="follow_eval=False"):
        exported(Classifier(lambda y: y.argmax(1)), "module")


@pytest.mark.slow
def test_plain_gradients_overlook_a_no_grad_block():
    def taught(net, x):
        with torch.no_grad():
            return x.sin()

    step = pg.export_training_graph(exported(Net(taught), "dynamo"), "none", plain_gradients=True)
    net = Net(lambda net, x: x.sin())
    net(X).sum().backward()
    got = run_model(step, {"input": X.numpy(), "output_grad": np.ones((3, 24), np.float32)})
    np.testing.assert_allclose(got["first.bias_grad"], net.first.bias.grad, 1e-4)


def test_a_mask_with_many_stored_chances_is_a_dropout():
    net, x = Net(MASKS[4]), X.repeat(1, 1, 10, 5)
    assert_is_eval(untrained(exported(net, "torchscript", x)), net, x)


def test_a_file_may_chain_the_statistics_itself():
    forward = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]> net (float[N, 2] input) => (float[N, 2] y)
        <float[2] scale = {2, 3}, float[2] bias = {1, 4}, float[2] mean = {0, 1}, float[2] var = {1, 2}> {
            a, m1, v1 = BatchNormalization<training_mode=1, momentum=0.5>(input, scale, bias, mean, var)
            y, m2, v2 = BatchNormalization<training_mode=1, momentum=0.5>(a, scale, bias, m1, v1)
        }"""
    )
    trainer = untrained(forward)
    trainer.step({"input": [[2.0, 0], [8, 1]], "target": np.zeros((2, 2))})
    # In the first channel, the calls see the means 5 and 1, and the variances 9 and 4.
    assert [trainer.state()[name][0] for name in ("mean", "var")] == pytest.approx([1.75, 4.5], 1e-4)


@pytest.mark.slow
def test_a_layer_that_eval_calls_once_more_gets_no_adapter():
    net = Net(lambda net, x: net.last(x) + (0 if net.training else net.last(-x)), last=nn.Linear(2, 2))
    forward = exported(net, "module")
    assert_is_eval(trained_alike(forward, net), net)
    with pytest.raises(pg.PoolGradError, match=r"uses 'last.weight' in eval"):
        untrained(forward, lora="last.weight", lora_rank=1)
