"""Our eight operators against PyTorch, and against the adjoint identity where PyTorch has no such case."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from onnx_poolgrad import reference
from onnx_poolgrad.reference.nodes import forward_pools
from tests.support.pooling import DTYPES, OPS, assert_close, random_cases

RANKS = pytest.mark.parametrize("rank", [1, 2, 3])


def torch_windows(rank, most_dilation):
    """X with ties, and a window both as PyTorch's arguments and as ONNX's attributes."""
    rng = np.random.default_rng(rank)
    for _ in range(80):
        kernel, stride = rng.integers(1, 5, (2, rank))
        dilation, padding = rng.integers(1, most_dilation + 1, rank), rng.integers(0, kernel // 2 + 1)
        sizes, ceil_mode = (kernel - 1) * dilation + rng.integers(1, 6, rank), int(rng.integers(2))
        x = rng.integers(-3, 3, (2, 2, *sizes)).astype(np.float64)
        arguments = {"kernel_size": kernel.tolist(), "stride": stride.tolist(), "padding": padding.tolist()}
        attributes = {"kernel_shape": kernel.tolist(), "strides": stride.tolist(), "ceil_mode": ceil_mode}
        attributes |= {"pads": padding.tolist() * 2, "dilations": dilation.tolist()}
        yield rng, x, {**arguments, "ceil_mode": bool(ceil_mode)}, attributes


def torch_pool(name, x, **arguments):
    """The pool's outputs, a random dY, and dX."""
    tensor = torch.tensor(x, requires_grad=True)
    result = getattr(functional, f"{name}{x.ndim - 2}d")(tensor, **arguments)
    outputs = result if isinstance(result, tuple) else (result,)
    dy = np.random.default_rng(0).standard_normal(outputs[0].shape)
    outputs[0].backward(torch.tensor(dy))
    return [output.detach().numpy() for output in outputs], dy, tensor.grad.numpy()


def flat_indices(per_plane, x):
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * (x.ndim - 2))
    return planes * math.prod(x.shape[2:]) + per_plane


@RANKS
def test_average_matches_pytorch(rank):
    for rng, x, arguments, attributes in torch_windows(rank, most_dilation=1):
        counting = {"count_include_pad": bool(rng.integers(2))}
        if rank > 1 and rng.random() < 0.3:
            counting["divisor_override"] = 5
        (y,), dy, dx = torch_pool("avg_pool", x, **arguments, **counting)
        got = reference.average_pool_grad(dy, np.array(x.shape), **attributes, **counting)
        assert_close(got, dx, attributes)
        if "divisor_override" not in counting:
            assert_close(forward_pools.average_pool(x, **attributes, **counting), y, attributes)


@RANKS
def test_max_matches_pytorch(rank):
    for _, x, arguments, attributes in torch_windows(rank, most_dilation=3):
        arguments |= {"dilation": attributes["dilations"], "return_indices": True}
        (y, per_plane), dy, dx = torch_pool("max_pool", x, **arguments)
        shape, indices = np.array(x.shape), flat_indices(per_plane, x)
        pooled, positions = reference.max_pool_with_positions(x, **attributes)
        assert_close([pooled, *forward_pools.max_pool(x, **attributes)], [y, y, indices], attributes)
        assert_close(reference.max_pool_grad(dy, x, **attributes), dx, attributes)
        assert_close(
            reference.max_pool_grad_from_positions(dy, positions, shape, **attributes), dx, attributes
        )
        assert_close(reference.max_pool_grad_from_indices(dy, indices, shape), dx, attributes)


def test_adaptive_pools_match_pytorch():
    for case in random_cases("AdaptiveMaxPool", 90, dtypes=[np.float64], layouts=[0]):
        x, shape = case.feeds()["X"], np.array(case.x_shape)
        (y,), dy, dx = torch_pool("adaptive_avg_pool", x, **case.attributes)
        assert_close(reference.adaptive_average_pool(x, **case.attributes), y, case)
        assert_close(reference.adaptive_average_pool_grad(dy, shape), dx, case)
        (y, per_plane), dy, dx = torch_pool("adaptive_max_pool", x, return_indices=True, **case.attributes)
        pooled, indices = reference.adaptive_max_pool(x, **case.attributes)
        assert_close([pooled, indices], [y, flat_indices(per_plane, x)], case)
        assert_close(reference.max_pool_grad_from_indices(dy, indices, shape), dx, case)


def test_average_gradient_is_the_transpose_of_the_pool():
    for case in random_cases("AveragePoolGrad", 300, dtypes=[np.float64], layouts=[0]):
        case.attributes.pop("divisor_override", None)
        feeds, x = case.feeds(), np.random.default_rng(0).standard_normal(case.x_shape)
        y = forward_pools.average_pool(x, **case.attributes)
        assert np.vdot(case.expected(feeds)[0], x) == pytest.approx(np.vdot(feeds["dY"], y), abs=1e-11), case


def test_max_gradients_are_the_transpose_of_picking_the_winners():
    for case in random_cases("MaxPoolGrad", 300, dtypes=[np.float64], layouts=[0]):
        (dy, x), shape = case.feeds().values(), np.array(case.x_shape)
        direction = np.random.default_rng(0).standard_normal(x.shape)
        indices = forward_pools.max_pool(x, **case.attributes)[1]
        picked = np.where(indices >= 0, direction.ravel()[indices], 0)
        dx = reference.max_pool_grad(dy, x, **case.attributes)
        assert np.vdot(dx, direction) == pytest.approx(np.vdot(dy, picked), abs=1e-11), case
        positions = reference.max_pool_with_positions(x, **case.attributes)[1]
        assert_close(
            reference.max_pool_grad_from_positions(dy, positions, shape, **case.attributes), dx, case
        )
        if not case.has_empty_window:
            by_columns = forward_pools.max_pool(x, storage_order=1, **case.attributes)[1]
            assert_close(
                reference.max_pool_grad_from_indices(dy, by_columns, shape, storage_order=1), dx, case
            )


def indices_with_channels_last(indices, x_shape):
    """Whatever the order of the cells, only the channel moves from before them to after."""
    channels, cells = x_shape[1], math.prod(x_shape[2:])
    batch, channel, cell = np.unravel_index(indices, (x_shape[0], channels, cells))
    return (batch * cells + cell) * channels + channel


@pytest.mark.parametrize("op_type", OPS)
def test_channels_last_is_the_same_rule_transposed(op_type):
    for case in random_cases(op_type, 30, dtypes=[np.float64], layouts=[0]):

        def moved(array, case=case):
            array = indices_with_channels_last(array, case.x_shape) if array.dtype == np.int64 else array
            return np.moveaxis(array, 1, -1)

        feeds, (batch, channels, *sizes) = case.feeds(), case.x_shape
        last = case.replace(
            x_shape=(batch, *sizes, channels), attributes=case.attributes | {"channels_last": 1}
        )
        got = last.expected({name: moved(value) for name, value in feeds.items()})
        assert_close(got, [moved(output) for output in case.expected(feeds)], case)


@pytest.mark.parametrize("op_type", OPS)
def test_each_type_gets_the_float64_result_rounded_once(op_type):
    for case in random_cases(op_type, 24):
        feeds = case.feeds(symbolic=True)
        widened = {name: x.astype(np.float64) if x.dtype == case.dtype else x for name, x in feeds.items()}
        got = reference.evaluator(case.model(symbolic=True)).run(None, feeds)
        assert_close(got[0], case.expected(widened)[0].astype(case.dtype), case, tolerance=0)


@pytest.mark.parametrize("op_type", OPS)
def test_an_empty_batch_gives_an_empty_result(op_type):
    for case in random_cases(op_type, 6):
        empty = case.replace(x_shape=(0, *case.x_shape[1:]))
        shape = empty.x_shape if "Grad" in op_type else empty.y_shape
        assert empty.expected(empty.feeds())[0].shape == shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("window", "winner"),
    [
        ([2, 2, 1], 0),
        ([np.nan, 1, 2], 0),
        ([np.inf, np.nan, 2], 1),
        ([1, np.nan, np.nan], 1),
        ([-np.inf] * 3, 0),
        ([-0.0, 0.0, -1], 0),
    ],
)
def test_the_first_nan_or_else_the_first_maximum_wins(window, winner, dtype):
    x = np.array([[window]], dtype)
    y, positions = reference.max_pool_with_positions(x, kernel_shape=[4], pads=[1, 0])
    adaptive_y, indices = reference.adaptive_max_pool(x, output_size=[1])
    assert (positions.item(), indices.item()) == (winner + 1, winner)
    assert y.tobytes() == adaptive_y.tobytes() == x[0, 0, winner].tobytes()


def test_a_window_wholly_in_padding_has_no_winner_and_passes_nothing():
    x, dy, shape = np.array([[[7.0]]]), np.array([[[np.inf, 2.0]]]), np.array([1, 1, 1])
    window = {"kernel_shape": [1], "pads": [1, 0]}
    y, positions = reference.max_pool_with_positions(x, **window)
    assert (y.tolist(), positions.tolist()) == ([[[-np.inf, 7]]], [[[255, 0]]])
    assert reference.max_pool_grad(dy, x, **window).item() == 2
    assert reference.max_pool_grad_from_positions(dy, positions, shape, **window).item() == 2
    assert reference.average_pool_grad(dy, shape, **window).item() == 2


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_a_non_finite_dy_reaches_only_the_cells_of_its_window(special):
    dy, x, window = (
        np.array([[[special, 2]]]),
        np.array([[[1.0, 2, 3, 4]]]),
        {"kernel_shape": [2], "strides": [2]},
    )
    shared, won = np.array([[[special, special, 1, 1]]]), np.array([[[0, special, 0, 2]]])
    assert_close(reference.average_pool_grad(dy, np.array(x.shape), **window), shared)
    assert_close(reference.adaptive_average_pool_grad(dy, np.array(x.shape)), shared)
    assert_close(reference.max_pool_grad(dy, x, **window), won)


def test_only_positions_limit_the_window_to_255_taps():
    x = np.arange(400.0).reshape(1, 1, 20, 20)
    assert reference.max_pool_grad(np.ones((1, 1, 1, 1)), x, kernel_shape=[20, 20]).argmax() == 399
    assert reference.max_pool_with_positions(x[..., :15, :17], kernel_shape=[15, 17])[1].item() == 254
