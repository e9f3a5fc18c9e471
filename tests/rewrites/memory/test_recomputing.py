"""What the backward pass computes again gives the same results, and comes no earlier than it is needed."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.autodiff.nets import NETS, build, head, residual, unit
from tests.support.gradients import export_from_torch
from tests.support.sessions import run_model
from tests.support.training import assert_same_bits


def results(forward, x, **options):
    step = pg.export_training_graph(forward, "mse", seed_input=True, **options)
    target = np.ones_like(run_model(forward, {"input": x.numpy()})["output"])
    return step, run_model(step, {"input": x.numpy(), "target": target, "random_seed": np.array(1)})


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("resnet", "custom"),
        ("resnet", "standard"),
        ("densenet", "custom"),
        ("unet", "custom"),
        ("attention", "custom"),
    ],
)
def test_the_results_are_the_same(name, target):
    x = torch.randn(NETS[name][1])
    forward = export_from_torch(nn.Sequential(build(name, True), nn.Dropout(0.2)), x, False, opset_version=17)
    _, plain = results(forward, x, target=target)
    step, again = results(forward, x, target=target, recompute=True)
    assert any("/again/" in node.name for node in step.graph.node)
    assert_same_bits(plain, again)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_graph_with_an_optimizer_computes_as_much_again(recompute):
    x = torch.randn(NETS["densenet"][1])
    forward = export_from_torch(build("densenet", True), x, False, opset_version=17)
    steps = [pg.export_training_graph(forward, "mse", name, recompute=recompute) for name in (None, "sgd")]
    plain, updating = (sum("/again/" in node.name for node in step.graph.node) for step in steps)
    assert plain == updating > 0
    batch = {"input": x.numpy(), "target": np.ones((len(x), 3), np.float32)}
    assert_same_bits(*(trained(pg.Trainer(step, "sgd"), batch) for step in steps))


def trained(trainer, batch):
    trainer.step(batch)
    return trainer.state()


def test_large_first_layers_run_a_third_time_to_the_same_results():
    torch.manual_seed(0)
    layers, x = [], torch.randn(2, 3, 16, 16)
    for before, width, blocks in ((3, 8, 6), (8, 16, 8), (16, 32, 8)):
        layers.append(unit(before, width, 1, 2))
        for _ in range(blocks):
            inner = unit(width, width // 4, 1), unit(width // 4, width, 1, activation=nn.Identity)
            layers += [residual(*inner), nn.ReLU()]
    forward = export_from_torch(nn.Sequential(*layers, head(32)), x, False, opset_version=17)
    _, plain = results(forward, x)
    step, again = results(forward, x, recompute=True)
    runs = collections.Counter(node.input[1] for node in step.graph.node if node.op_type == "Convolution")
    assert runs["0.0.weight"] == 3
    assert_same_bits(plain, again)


def most_alive(step, width):
    """The most tensors of this width that are alive at once, when each node runs as early as it can."""
    nodes, levels, last = list(step.graph.node), collections.defaultdict(int), {}
    for node in nodes:
        level = 1 + max((levels[name] for name in node.input), default=0)
        levels.update(dict.fromkeys(node.output, level))
        last |= {name: max(level, last.get(name, 0)) for name in node.input if node.op_type != "Shape"}
    shapes = {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in step.graph.value_info
    }
    spans = [(levels[name], last[name]) for name in last if shapes.get(name) == ["batch", width]]
    return max(sum(born <= level <= end for born, end in spans) for level in set(levels.values()))


def test_memory_grows_as_the_root_of_the_depth():
    def alive(depth, **options):
        net = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.GELU())))
        forward = export_from_torch(net, torch.ones(64, 8), False, dynamic=(), opset_version=20)
        return most_alive(pg.export_training_graph(forward, "mse", **options), 8)

    assert 64 <= alive(64) <= 64 + 5  # GELU's argument is kept, and its result is not.
    assert alive(64, recompute=True) <= 4 * 8
    assert alive(16, recompute=True) <= 4 * 4
