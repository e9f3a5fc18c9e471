"""Whole nets, through both of PyTorch's exporters, against PyTorch's gradients."""

import pytest
import torch

import onnx_poolgrad as pg
from tests.autodiff.nets import NETS, build
from tests.support.gradients import (
    assert_gradients_match,
    backward_model,
    export_from_torch,
    run_backward,
    torch_gradients,
)

FIXED_SIZE = ("vgg", "signal", "attention")
"""Only their batch size is left symbolic, as the exporters cannot do more."""


def check(name, dynamo, training=False, dynamic=True, target="custom", **options):
    net, shape = build(name, training), NETS[name][1]
    axes = () if not dynamic else (0,) if name in FIXED_SIZE else (0, *range(2, len(shape)))
    forward = export_from_torch(net, torch.randn(shape), dynamo, axes, **options)
    # Optimizing folds BatchNorm into the weights, whose gradients are then not PyTorch's.
    wrt = ["input"] if options.get("optimize") else ["input", *dict(net.named_parameters())]
    model = pg.rewrite(backward_model(forward, wrt), target)

    other = [size + (1 if axis == 0 else 6) if axis in axes else size for axis, size in enumerate(shape)]
    for x in (torch.randn(shape), torch.randn(other)):
        dy, expected = torch_gradients(net, x)
        got = run_backward(model, {"input": x.numpy()}, {"output": dy})
        assert_gradients_match(got, {key: expected[key] for key in wrt})


@pytest.mark.parametrize("name", NETS)
def test_torchscript_export_with_symbolic_sizes(name):
    check(name, dynamo=False, opset_version=17)


@pytest.mark.parametrize("name", ["resnet", "densenet", "signal", "volume"])
def test_batch_statistics(name):
    check(name, dynamo=False, training=True)


@pytest.mark.parametrize(
    ("name", "opset"),
    [("resnet", 7), ("squeezenet", 10), ("yolo", 11), ("unet", 11), ("convnext", 12), ("poolformer", 13)],
)
def test_old_opsets_with_weights_listed_as_inputs(name, opset):
    check(name, dynamo=False, dynamic=False, opset_version=opset, keep_initializers_as_inputs=True)


@pytest.mark.parametrize("name", ["resnet", "poolformer"])
def test_standard_target(name):
    check(name, dynamo=False, target="standard")


def _slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in NETS]


@pytest.mark.parametrize("name", _slow_but("shufflenet", "poolformer", "yolo"))
def test_dynamo_export(name):
    check(name, dynamo=True, dynamic=False, optimize=False)


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_dynamo_export_with_symbolic_sizes(name, optimize):
    check(name, dynamo=True, optimize=optimize)
