"""What the backward pass reads from 16 bits gives near gradients, the same decisions, and a lower peak."""

import itertools
import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from onnx_poolgrad.errors import DivergenceError
from tests.autodiff.nets import NETS, Apply, build, head, residual, unit
from tests.support.gradients import assert_gradients_match, export_from_torch
from tests.support.sessions import run_model
from tests.support.training import assert_same_bits


def only_narrowed(forward, **options):
    """A mixed step whose products stay in float32, so that all of its error comes from what it keeps."""
    step = pg.export_training_graph(forward, "mse", precision="mixed", check=False, **options)
    for item in (item for node in step.graph.node for item in node.attribute if item.name == "precision"):
        item.s = b"float32"
    return step


def both(net, x, library=True, **options):
    """The outputs in float32, and with narrowed tensors."""
    forward = export_from_torch(net, x, False, opset_version=17)
    batch = {"input": x.numpy(), "target": np.ones(net(x).shape, np.float32)}
    plain = pg.export_training_graph(forward, "mse", check=False, **options)
    step = only_narrowed(forward, **options)
    assert any(node.op_type in ("Narrow", "KeepingNormalization") for node in step.graph.node)
    return run_model(plain, batch, library), run_model(step, batch, library)


def assert_near(plain, narrowed):
    gradients = [name for name in plain if name.endswith("_grad")]
    assert_same_bits(*({k: v for k, v in each.items() if k not in gradients} for each in (plain, narrowed)))
    size = max(np.linalg.norm(plain[name]) for name in gradients)
    for name in gradients:
        error = np.linalg.norm(narrowed[name] - plain[name])
        assert error <= 2**-6 * np.linalg.norm(plain[name]) + 2**-10 * size, name


@pytest.mark.parametrize("name", NETS)
def test_the_forward_pass_is_the_same_and_the_gradients_are_near(name):
    assert_near(*both(build(name, True), torch.randn(NETS[name][1])))


@pytest.mark.parametrize("name", ["resnet", "mobilenet"])
def test_without_the_library(name):
    assert_near(*both(build(name, True), torch.randn(NETS[name][1]), library=False))


def deep(blocks, activation=nn.ReLU):
    torch.manual_seed(0)
    inner = [residual(unit(8, 8), unit(8, 8, activation=nn.Identity)) for _ in range(blocks)]
    layers = [layer for block in inner for layer in (block, activation())]
    return nn.Sequential(unit(3, 8), nn.MaxPool2d(2), *layers, head(8))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU])
def test_no_decision_changes(activation, recompute):
    """With frozen statistics, the gradients of the input and the biases depend on the decisions alone."""
    net = deep(5, activation).eval()
    plain, narrowed = both(net, 20 * torch.randn(4, 3, 24, 24), wrt="input", recompute=recompute)
    assert_near(plain, narrowed)
    np.testing.assert_array_equal(narrowed["input_grad"], plain["input_grad"])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["residual", "efficientnet", "convnext"])
def test_a_stored_graph_goes_either_way(name, recompute):
    net, x = deep(4) if name == "residual" else build(name, True), torch.randn(4, 3, 16, 16)
    forward, batch = export_from_torch(net, x, False), {"input": x.numpy(), "labels": np.arange(4) % 3}
    steps = {
        precision: pg.export_training_graph(
            forward, optimizer="sgd", precision=precision, recompute=recompute
        )
        for precision in ("float32", "mixed")
    }
    expected = {precision: run_model(step, batch) for precision, step in steps.items()}
    for stored, wanted in itertools.permutations(steps):
        changed = pg.Trainer(steps[stored], precision=wanted).step_graph()
        assert_same_bits(run_model(changed, batch), expected[wanted])
    standard = run_model(pg.rewrite(steps["mixed"], "standard"), batch, library=False)
    assert_gradients_match(
        standard, {k: v for k, v in expected["float32"].items() if k.endswith("_grad")}, 1e-3
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.amax(1),
        lambda x: torch.maximum(x[:, :4], x[:, 4:]),
        lambda x: (x + 5).clamp(0, 6),
        lambda x: nn.functional.relu6(x + 5),
        lambda x: nn.functional.hardtanh(x),
    ],
)
def test_what_is_compared_stays_exact(function):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), Apply(function))
    plain, narrowed = both(net, 4 * torch.randn(4000, 8), wrt="input")
    np.testing.assert_array_equal(narrowed["input_grad"], plain["input_grad"])


@pytest.mark.parametrize(
    "function", [nn.Mish(), nn.Softplus(), nn.Softsign(), nn.Softmax(1), nn.ELU()], ids=str
)
def test_chains_of_element_wise_nodes(function):
    torch.manual_seed(0)
    assert_near(
        *both(
            nn.Sequential(unit(3, 8), unit(8, 8, activation=lambda: function), head(8)),
            torch.randn(8, 3, 16, 16),
        )
    )


def test_attention_with_large_scores():
    """The gradient of the values' bias depends on the scores alone."""

    def attend(x, *layers):
        query, key, value = (layer(x).unflatten(2, (2, 4)).transpose(1, 2) for layer in layers)
        return nn.functional.scaled_dot_product_attention(query + 3, key + 100, value)

    torch.manual_seed(0)
    plain, narrowed = both(Apply(attend, *(nn.Linear(8, 8) for _ in "qkv")), torch.randn(2, 16, 8))
    np.testing.assert_array_equal(narrowed["parts.2.bias_grad"], plain["parts.2.bias_grad"])


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_nothing_overflows_or_vanishes(size):
    torch.manual_seed(0)
    layers = nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False), Apply(lambda x: x / size)
    assert_near(*both(nn.Sequential(*layers), size * torch.randn(64, 8)))


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7F800000], ids=hex)
def test_what_is_not_finite_reaches_the_guard(bits):
    x = torch.randn(2, 3, 8, 8)
    forward = export_from_torch(deep(1), x, False, opset_version=17)
    trainer = pg.Trainer(pg.export_training_graph(forward, "mse"), precision="mixed")
    x.view(torch.int32)[0, 0, 3, 3] = bits
    with pytest.raises(DivergenceError):
        trainer.step({"input": x.numpy(), "target": np.ones((2, 3), np.float32)})


def peak(step, order):
    """The most bytes of feature maps that are alive at once."""
    sizes = {}
    for info in step.graph.value_info:
        tensor = info.type.tensor_type
        if len(dims := [dim.dim_value or 64 for dim in tensor.shape.dim]) == 4:
            sizes[info.name] = (
                math.prod(dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            )
    nodes = [node for node in order(list(step.graph.node)) if node.op_type != "Shape"]
    last = {name: place for place, node in enumerate(nodes) for name in (*node.output, *node.input)}
    alive = np.zeros(len(nodes))
    for place, node in enumerate(nodes):
        for name in node.output:
            alive[place : last[name] + 1] += sizes.get(name, 0)
    return alive.max()


def on_demand(nodes):
    """Each node as late as it can run, and its last input first."""
    makers, order = {name: node for node in nodes for name in node.output}, {}

    def visit(node):
        if node is not None and node.name not in order:
            for name in reversed(node.input):
                visit(makers.get(name))
            order[node.name] = node

    for node in nodes:
        if node.op_type.endswith("Grad"):
            visit(node)
    return list(order.values())


@pytest.mark.parametrize("order", [list, on_demand])
@pytest.mark.parametrize(
    "net",
    [deep(12), nn.Sequential(*(m for _ in range(24) for m in (nn.Conv2d(3, 3, 1), nn.GELU())), head(3))],
    ids=["norms", "activations"],
)
def test_the_peak_falls(net, order):
    forward = export_from_torch(net, torch.randn(64, 3, 16, 16), False, dynamic=(), opset_version=20)
    plain, mixed = (
        peak(pg.export_training_graph(forward, "mse", "sgd", precision=name, check=False), order)
        for name in ("float32", "mixed")
    )
    assert mixed < 0.65 * plain
