import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn import functional

import onnx_poolgrad as pg
from onnx_poolgrad.errors import ModelError
from tests.support.dialects import DIALECTS, assert_gives, backward
from tests.support.graphs import model_of
from tests.support.small_nets import normal


def same_padding(x, kernel, strides):
    totals = [
        max(0, (-(-n // s) - 1) * s + k - n) for n, k, s in zip(x.shape[2:], kernel, strides, strict=True)
    ]
    return [pad for total in reversed(totals) for pad in (total // 2, total - total // 2)]


def max_same(x, kernel, strides):
    padded = functional.pad(x, same_padding(x, kernel, strides), value=-torch.inf)
    return getattr(functional, f"max_pool{len(kernel)}d")(padded, kernel, strides)


def average_same(x, kernel, strides):
    pool, pads = getattr(functional, f"avg_pool{len(kernel)}d"), same_padding(x, kernel, strides)
    total, count = (pool(functional.pad(part, pads), kernel, strides) for part in (x, torch.ones_like(x)))
    return total / count


def net_2d(x):
    x = average_same(max_same(x, (3, 3), (2, 2)) ** 2, (3, 2), (2, 1))
    x = functional.max_pool2d(functional.pad(x, (0, 1, 1, 0), value=-torch.inf), 2, 1)
    return functional.avg_pool2d(functional.max_pool2d(x, (1, 2), 1), 2)


def net_3d(x):
    return average_same(max_same(x, (2, 2, 2), (2, 2, 2)), (2, 3, 2), (1, 2, 1))


@pytest.mark.parametrize(
    ("name", "net", "other_shape"),
    [("tensorflow_2d", net_2d, (1, 16, 19, 3)), ("tensorflow_3d", net_3d, (3, 5, 8, 7, 2))],
)
def test_a_graph_that_tf2onnx_wrote(name, net, other_shape):
    with np.load(DIALECTS / f"{name}.npz") as stored:
        by_tensorflow = {key: stored[key] for key in ("loss", "x_grad")}
        assert_gives(DIALECTS / f"{name}.onnx", {"x": stored["x"]}, by_tensorflow)
    x = normal(*other_shape)
    _, dy, dx = backward(lambda x: net(x.movedim(-1, 1)).square().sum().reshape(1), x)
    assert_gives(DIALECTS / f"{name}.onnx", {"x": x}, {"x_grad": dx / dy})


@pytest.mark.parametrize("layout", [None, "NCHW", "NDHWC", "NCDHW"])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_each_layout(kind, layout):
    rank, is_last = len(layout or "NHWC") - 2, (layout or "NHWC").endswith("C")
    kernel, strides = (4, 3, 2)[:rank], (2, 3, 1)[:rank]
    pool, axis = max_same if kind == "Max" else average_same, -1 if is_last else 1
    x = normal(*(2, 7, 8, 5, 6)[: rank + 2])
    y, dy, dx = backward(lambda x: pool(x.movedim(axis, 1), kernel, strides).movedim(1, axis), x)
    feeds = {"x": x, "y": y, "dy": dy} if kind == "Max" else {"shape": np.int32(x.shape), "dy": dy}
    ksize, steps = ([1, *listed, 1] if is_last else [1, 1, *listed] for listed in (kernel, strides))
    op = f"{kind}Pool{'3D' if rank == 3 else ''}Grad"
    node = helper.make_node(op, feeds, ["dx"], ksize=ksize, strides=steps, padding="SAME", data_format=layout)
    assert_gives(model_of([node], feeds, ["dx"], symbolic=("x", "y", "dy")), feeds, {"dx": dx})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ksize": [1, 1, 1, 3]}, "across the batch or the channels"),
        ({"ksize": [2, 2]}, "expected 4 values"),
        ({"strides": None}, "strides is None"),
        ({"padding": "FULL"}, "expected one of SAME, VALID, EXPLICIT"),
        ({"padding": "EXPLICIT"}, "explicit_paddings"),
        ({"data_format": "NCHW_VECT_C"}, "expected one of NHWC, NCHW"),
    ],
)
def test_what_is_refused(changes, cause):
    feeds = {"x": normal(1, 4, 4, 3), "dy": normal(1, 2, 2, 3)}
    attributes = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"} | changes
    with pytest.raises(ModelError, match=cause):
        pg.rewrite(
            model_of(
                [helper.make_node("MaxPoolGrad", ["x", "dy", "dy"], ["dx"], **attributes)], feeds, ["dx"]
            )
        )


def test_a_window_given_at_run_time_is_refused():
    feeds = {"x": normal(1, 4, 4, 3), "dy": normal(1, 2, 2, 3), "k": np.int32([1, 2, 2, 1])}
    node = helper.make_node("MaxPoolGradV2", ["x", "dy", "dy", "k", "k"], ["dx"], padding="VALID")
    with pytest.raises(ModelError, match="ksize is not a constant"):
        pg.rewrite(model_of([node], feeds, ["dx"]))
