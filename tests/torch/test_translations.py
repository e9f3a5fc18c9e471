"""Exports through the translation table, against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.torch import translation_table
from tests.support.gradients import (
    assert_gradients_match,
    backward_model,
    export_from_torch,
    run_backward,
    torch_gradients,
)
from tests.support.sessions import run_model

aten = torch.ops.aten


class Calls(nn.Module):
    """Many calls in one module, as each export takes a while."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return tuple(self.function(x))


def export(net, x, dynamic):
    return export_from_torch(net.eval(), x, True, dynamic, custom_translation_table=translation_table())


def assert_same_results(function, shapes, dynamic):
    torch.manual_seed(0)
    forward = export(Calls(function), torch.randn(shapes[0]), dynamic)
    model = pg.rewrite(forward)
    for shape in shapes:
        x = torch.randn(shape)
        results = run_model(model, {"input": x.numpy()}).values()
        for index, (got, expected) in enumerate(zip(results, function(x), strict=True)):
            np.testing.assert_allclose(
                got, expected.numpy(), atol=1e-5, strict=True, err_msg=f"result {index}"
            )
    return forward


def assert_same_gradients(net, shapes, dynamic, targets=("custom",)):
    forward = export(net, torch.randn(shapes[0]), dynamic)
    backward = backward_model(forward, ["input", *dict(net.named_parameters())])
    for model in (pg.rewrite(backward, target) for target in targets):
        for x in map(torch.randn, shapes):
            dy, expected = torch_gradients(net, x)
            assert_gradients_match(run_backward(model, {"input": x.numpy()}, {"output": dy}), expected, 1e-5)
    return forward


def test_one_export_of_adaptive_3d_pooling_serves_sizes_that_do_not_divide():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv3d(2, 3, 1), nn.AdaptiveAvgPool3d((2, 3, 4)), nn.Flatten(), nn.Linear(72, 5))
    shapes = [(2, 2, 4, 6, 8), (3, 2, 5, 7, 9), (1, 2, 7, 4, 3)]
    forward = assert_same_gradients(net, shapes, (0, 2, 3, 4), targets=("custom", "standard"))
    assert "AdaptiveAveragePool" in [node.op_type for node in forward.graph.node]


def test_gradients_of_the_other_translations():
    class Pools(nn.Module):
        def forward(self, x):
            pooled = (
                functional.adaptive_max_pool2d(x, (3, 2)),
                functional.adaptive_avg_pool2d(x, (None, 2)),
                functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
            )
            return torch.cat([y.flatten(1) for y in pooled], 1)

    torch.manual_seed(0)
    assert_same_gradients(Pools(), [(2, 3, 6, 7), (2, 3, 9, 4)], (2, 3))


def test_adaptive_pools_of_each_rank_with_and_without_a_batch():
    def pools(x):
        for rank, batched in ((1, x[:, :, 0, 0]), (2, x[:, :, 0]), (3, x)):
            for source in (batched, batched[0]):
                size = (3, 2, 7)[-rank:]
                yield getattr(functional, f"adaptive_avg_pool{rank}d")(source, size)
                yield from getattr(functional, f"adaptive_max_pool{rank}d")(source, size, return_indices=True)
        yield functional.adaptive_avg_pool3d(x, 1)
        yield functional.adaptive_avg_pool3d(x, (2, None, 3))
        yield aten._adaptive_avg_pool3d(x, [2, 2, 2])

    assert_same_results(pools, [(2, 2, 4, 5, 6), (2, 2, 7, 3, 11)], (2, 3, 4))


def test_divisor_override():
    def pools(x):
        for ceil_mode in (False, True):
            yield functional.avg_pool3d(x, (2, 3, 2), (2, 2, 3), 1, ceil_mode, divisor_override=7)
            yield functional.avg_pool2d(x[0, 0], 3, None, 0, ceil_mode, divisor_override=-2)
        yield functional.avg_pool2d(x[0], 3, 2, 1, True, False)

    shapes = [(1, 2, 4, 5, 6), (1, 2, 5, 6, 7), (1, 2, 3, 4, 5), (1, 2, 2, 3, 3)]
    assert_same_results(pools, shapes, (2, 3, 4))


@pytest.mark.parametrize("rank", [2, 3])
def test_backward_functions(rank):
    def call(name, *arguments):
        return getattr(aten, name.format(rank))(*arguments)

    def pools(batched):
        window = [3] * rank, [2] * rank, [1] * rank
        for x in (batched, batched[0]):
            for settings in ((True, False, None), (False, True, -3)):
                y = call("avg_pool{}d", x, *window, *settings)
                yield call("avg_pool{}d_backward", y, x, *window, *settings)
            yield call("_adaptive_avg_pool{}d_backward", call("_adaptive_avg_pool{}d", x, [3] * rank), x)
            y, indices = call("adaptive_max_pool{}d", x, [3] * rank)
            yield call("adaptive_max_pool{}d_backward", y, x, indices)
        x, dilated = batched, (*window, [1] * rank, True)
        y, indices = call("max_pool{}d_with_indices", x, *dilated)
        yield call("max_pool{}d_with_indices_backward", y, x, *dilated, indices)

    shapes = [(2, 3, *(5, 6, 7)[:rank]), (2, 3, *(8, 5, 4)[:rank])]
    forward = assert_same_results(pools, shapes, range(2, rank + 2))
    gradient_ops = {"AveragePoolGrad", "AdaptiveAveragePoolGrad", "MaxPoolGradFromIndices"}
    assert gradient_ops <= {node.op_type for node in forward.graph.node}


def test_a_missing_dependency_is_named():
    script = (
        "import sys; sys.modules['torch'] = None; import onnx_poolgrad as pg; pg.torch.translation_table()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "UsageError: exporting from PyTorch needs torch; install onnx-poolgrad[torch]" in result.stderr
