"""Which heads are joined with their loss. PyTorch judges the loss and every gradient."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from tests.custom_ops.judging import assert_near
from tests.support.sessions import run_model

CLASSES = 2100
LABELS = np.int64([[5, 7, -100, 2099, 0], [-100, -100, 1, 1, 4]])


def unflattened(rows, like):
    return rows.reshape(*like.shape[:2], CLASSES)


HEADS = {
    "plain": lambda net, x: x @ net.w,
    "tied": lambda net, x: x @ net.table.T,
    "biased": lambda net, x: x @ net.w + net.bias,
    "scaled": lambda net, x: (x @ net.w + net.bias) / 3,
    "capped": lambda net, x: torch.tanh((x @ net.w + net.bias) / 2.5) * 2.5,
    "capped and scaled": lambda net, x: torch.tanh(x @ net.w) * 4,
    "flat": lambda net, x: functional.linear(x.reshape(-1, 6), net.table, net.bias).reshape(2, 5, CLASSES),
    "flat and capped": lambda net, x: torch.tanh(unflattened(x.flatten(0, 1) @ net.w, x) + net.bias) * 2,
}
OTHERS = {
    "one row for all": lambda net, x: x @ net.w + x[:1] @ torch.ones(6, CLASSES, dtype=x.dtype),
    "trained scale": lambda net, x: x @ net.w * net.scale,
    "two trained products": lambda net, x: x @ net.w + x @ net.table.T,
    "read twice": lambda net, x: (y := x @ net.w) + y * y,
    "bias for each place": lambda net, x: x @ net.w + net.table.T[:5],
}


class Net(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.scale = head, torch.nn.Parameter(torch.tensor([0.7]))
        self.table, self.w, self.bias = (
            torch.nn.Parameter(torch.randn(shape)) for shape in ((CLASSES, 6), (6, CLASSES), (CLASSES,))
        )

    def forward(self, tokens):
        return self.head(self, self.table[tokens].sin())


def is_joined(head, labels=LABELS, axes=None, **options):
    net, tokens, file = Net(head), torch.arange(10).reshape(2, 5) * 200, io.BytesIO()
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(
            net,
            (tokens,),
            file,
            input_names=["tokens"],
            dynamo=False,
            do_constant_folding=False,
            dynamic_axes=axes,
        )
    step = pg.export_training_graph(onnx.load_from_string(file.getvalue()), "next-token", **options)
    results = run_model(step, {"tokens": tokens.numpy(), "labels": labels})
    weights = options.get("class_weights") and torch.tensor(options["class_weights"]).double()
    logits = net.double()(tokens)[:, :-1].transpose(1, 2)
    loss = functional.cross_entropy(logits, torch.tensor(labels)[:, 1:], weights)
    loss.backward()
    np.testing.assert_allclose(results["loss"], loss.item(), 1e-5)
    if (counted := labels[:, 1:] >= 0).any():
        best = np.where(counted, logits.argmax(1), -100)
        mostly_best = np.pad(np.where(np.arange(4) < 3, best, labels[:, 1:]), [(0, 0), (1, 0)])
        scores = pg.Trainer(step, threads=1).evaluate({"tokens": tokens.numpy(), "labels": mostly_best})
        wanted = functional.cross_entropy(logits, torch.tensor(mostly_best[:, 1:]), weights).item()
        assert scores.loss == pytest.approx(wanted, 1e-5)
        assert scores.accuracy == np.mean((mostly_best[:, 1:] == best)[counted])
    trained = [(name, weight) for name, weight in net.named_parameters() if f"{name}_grad" in results]
    assert trained
    for name, weight in trained:
        assert_near(results[f"{name}_grad"], weight.grad, 1e-5)
    return "LinearCrossEntropy" in {node.op_type for node in step.graph.node}


@pytest.mark.parametrize("name", HEADS | OTHERS)
def test_trained_heads(name):
    assert is_joined((HEADS | OTHERS)[name], train=["*", *["scale"] * (name == "trained scale")]) == (
        name in HEADS
    )


def test_flat_rows_of_open_sizes():
    assert is_joined(HEADS["flat and capped"], axes={"tokens": {0: "batch", 1: "time"}})


def test_frozen_heads():
    assert is_joined(HEADS["capped"], train="table")
    assert is_joined(OTHERS["two trained products"], train="table")
    assert not is_joined(HEADS["biased"], freeze="w")


def test_class_weights():
    assert is_joined(HEADS["biased"], class_weights=np.linspace(0, 2, CLASSES).tolist())


def test_a_batch_without_labels_has_no_loss():
    assert is_joined(HEADS["biased"], np.full_like(LABELS, -100))
