import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support import heads
from tests.support.graphs import model_of
from tests.support.sessions import run_model
from tests.support.training import (
    assert_gradients_match,
    assert_same_bits,
    classifier,
    forward_of,
    labelled,
    names,
    stored,
    torch_loss,
)

NEW = 7
node = onnx.helper.make_node


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Summed(nn.Module):
    """Wide and deep, with a term for all classes alike."""

    def __init__(self, classes):
        super().__init__()
        self.wide, self.deep = (
            nn.Linear(144, classes),
            nn.Sequential(nn.Linear(144, 5), nn.Linear(5, classes)),
        )
        self.shared = nn.Linear(144, 1)

    def forward(self, x):
        return (self.wide(x) + 0.5 * self.deep(x)) * 2 + self.shared(x)


def softmax(x):
    powers = (x - x.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True).expand_as(powers)


def resized(x):
    return nn.functional.interpolate(x, size=(8, 8), mode="bilinear")


HEADS = {
    "gemm": lambda n: [nn.Flatten(), nn.Linear(144, n)],
    "no bias": lambda n: [nn.Flatten(), nn.Linear(144, n, bias=False)],
    "matmul and add": lambda n: [nn.Flatten(2), nn.Linear(36, n), Calling(lambda x: x.mean(1))],
    "log-softmax": lambda n: [nn.Flatten(), nn.Linear(144, n), nn.LogSoftmax(1)],
    "conv, then pool": lambda n: [nn.Conv2d(4, n, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    "fixed reshape": lambda n: [nn.Conv2d(4, n, 6), Calling(lambda x: x.view(-1, n))],
    "computed reshape": lambda n: [nn.Conv2d(4, n, 6), Calling(lambda x: x.view(x.shape[0], n) / 2)],
    "sum of layers": lambda n: [nn.Flatten(), Summed(n)],
    "spelt-out softmax": lambda n: [nn.Flatten(), nn.Linear(144, n), Calling(lambda x: softmax(x).log())],
    "spelt-out log-softmax": lambda n: [
        nn.Flatten(),
        nn.Linear(144, n),
        Calling(lambda x: x - x.logsumexp(1, True)),
    ],
    "pixels": lambda n: [nn.Conv2d(4, n, 1), Calling(resized)],
}


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("head", HEADS)
def test_a_new_head_trains_as_in_pytorch(head, batch_size):
    torch.manual_seed(0)
    body = [nn.Conv2d(2, 4, 3), nn.Tanh()]
    old, net = (nn.Sequential(*body, *HEADS[head](count)) for count in (4, NEW))
    step = pg.export_training_graph(forward_of(old, batch_size), classes=NEW)
    weights = stored(step)
    np.testing.assert_array_equal(weights["0.weight"], old[0].weight.detach())
    net.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    batch = labelled(4, per_pixel=head == "pixels")
    batch["labels"] += NEW - 4
    assert_gradients_match(run_model(step, batch), net, torch_loss(net, batch))

    shipped = pg.Trainer(step).inference_model()
    onnx.checker.check_model(shipped, full_check=True)
    scores = run_model(shipped, {"input": batch["input"]}, library=False)["output"]
    np.testing.assert_allclose(scores, net(torch.tensor(batch["input"])).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "ending",
    [
        "e = Exp(z) s = ReduceSum(e, last) r = Expand(s, repeats) y = Div(e, r)",
        """m = ReduceMax(z, last) n = Tile(m, repeats) d = Sub(z, n)
        e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)""",
    ],
)
def test_a_softmax_that_names_the_old_number_of_classes(ending):
    step, x = pg.export_training_graph(heads.net(ending, repeats=[1, 4]), classes=NEW), heads.normal(5, 3)
    expected = torch.tensor(x @ stored(step)["w"]).softmax(1)
    np.testing.assert_allclose(pg.Trainer(step).predict({"x": x})["y"], expected, rtol=1e-5)


def test_the_head_is_drawn_as_in_pytorch_and_alike_every_time():
    first, second = (stored(pg.export_training_graph(forward_of(classifier()), classes=400)) for _ in "ab")
    assert_same_bits(first, second)
    assert np.abs(first["5.weight"]).max() <= 1 / 4
    np.testing.assert_allclose(first["5.weight"].std(), nn.Linear(16, 400).weight.std().item(), rtol=0.05)


@pytest.mark.parametrize(
    ("choice", "trained"),
    [
        ({"freeze": "*"}, ["5.weight", "5.bias"]),
        ({"train": "0.bias"}, ["0.bias", "5.weight", "5.bias"]),
        ({"train": "5.*", "freeze": "5.bias"}, ["5.weight"]),
    ],
)
def test_the_head_trains_unless_it_is_singled_out(choice, trained):
    step = pg.export_training_graph(forward_of(classifier()), classes=3, **choice)
    assert names(step.graph.output)[1:] == [f"{name}_grad" for name in trained]


def test_a_tied_head_leaves_the_embedding_alone():
    table, ids = np.random.default_rng(0).random((5, 3), np.float32), np.arange(4)
    nodes = [node("Gather", ["table", "ids"], ["h"]), node("Gemm", ["h", "table"], ["y"], transB=1)]
    weights = stored(
        pg.export_training_graph(model_of(nodes, {"ids": ids}, ["y"], {"table": table}), classes=2)
    )
    np.testing.assert_array_equal(weights.pop("table"), table)
    assert [array.shape for array in weights.values()] == [(2, 3)]


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        (node("Concat", ["h", "h"], ["y"], axis=1), "no last layer: 'y' comes from Concat"),
        (node("Mul", ["h", "scales"], ["y"]), "Mul node 'y' counts on its 4 outputs"),
        (node("Reshape", ["h", "grid"], ["y"]), "Reshape node 'y' counts on its 4 outputs"),
    ],
)
def test_a_net_that_counts_on_its_outputs_is_refused(last, complaint):
    constants = {"w": np.ones((3, 4), np.float32), "scales": np.ones(4, np.float32), "grid": [-1, 2, 2]}
    nodes = [node("MatMul", ["x", "w"], ["h"]), last]
    with pytest.raises(pg.PoolGradError, match=complaint):
        pg.export_training_graph(
            model_of(nodes, {"x": np.ones((2, 3), np.float32)}, ["y"], constants), classes=6
        )


@pytest.mark.parametrize("classes", [0, -1, 2.5, True, 10**12])
def test_a_wrong_count_is_refused(classes):
    with pytest.raises(pg.PoolGradError, match="classes"):
        pg.export_training_graph(forward_of(classifier()), classes=classes)


def test_from_the_command_line(tmp_path):
    onnx.save(forward_of(classifier()), tmp_path / "net.onnx")
    assert (
        main(["export", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "step.onnx"), "--classes", "9"]) == 0
    )
    assert stored(onnx.load(tmp_path / "step.onnx"))["5.weight"].shape == (9, 16)
