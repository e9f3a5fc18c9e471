"""Corners in which a static size or an assumption about the inputs could mislead a lowering."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.single_node import node_model


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def without_ranks(model):
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("scales", [(0.7, 0.7), (1.3, 0.9), (2.3, 1.55)])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resize_whose_size_onnx_infers_one_too_small(scales, mode):
    x = torch.tensor(noise(2, 1, 10, 10), requires_grad=True)
    y = functional.interpolate(x, scale_factor=scales, mode=mode).square().mean((2, 3))
    y.sum().backward()
    settings = {
        "nearest": 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
        "bilinear": 'mode = "linear"',
    }
    forward = parse(f"""g (float[n, 1, 10, 10] x) => (float[n, 1] y)
        <float[4] s = {{1, 1, {str(scales)[1:-1]}}}> {{
        z = Resize<{settings[mode]}>(x, "", s)
        square = Mul(z, z)
        y = ReduceMean<axes = [2, 3], keepdims = 0>(square)
    }}""")
    step = pg.export_training_graph(forward, loss="none", wrt="x")
    got = run_model(step, {"x": x.detach().numpy(), "y_grad": np.ones((2, 1), np.float32)})
    np.testing.assert_allclose(got["y"], y.detach(), atol=1e-5)
    np.testing.assert_allclose(got["x_grad"], x.grad, atol=1e-5)


def test_a_bottleneck_padded_past_its_kernel_on_one_side():
    x, w = (torch.tensor(noise(*shape), requires_grad=True) for shape in ((2, 16, 12, 12), (4, 16, 1, 1)))
    dy = noise(2, 4, 14, 12)
    functional.conv2d(functional.pad(x, (0, 0, 2, 0)), w).backward(torch.tensor(dy))
    inputs = [dy, x.detach().numpy(), w.detach().numpy()]
    model, feeds = node_model("com.microsoft::ConvGrad", inputs, outputs=2, pads=[2, 0, 0, 0])
    for got, truth in zip(run_model(pg.rewrite(model), feeds).values(), (x.grad, w.grad), strict=True):
        np.testing.assert_allclose(got, truth, atol=1e-4)


@pytest.mark.parametrize(("op", "dy"), [("ConvGrad", (2, 3, 4, 6)), ("ConvTransposeGrad", (2, 3, 8, 10))])
def test_a_dy_that_does_not_fit_a_convolution(op, dy):
    inputs = [noise(*dy), noise(2, 3, 8, 6), noise(3, 3, 3, 3)]
    model, feeds = node_model(f"com.microsoft::{op}", inputs, outputs=2, kernel_shape=[3, 3])
    with pytest.raises(pg.PoolGradError, match="dY has shape"):
        pg.rewrite(model)
    rewritten = pg.rewrite(without_ranks(model))
    with pytest.raises(Exception, match="dY_does_not_fit_X"):
        run_model(rewritten, feeds)


@pytest.mark.parametrize(
    ("op", "inputs", "truth"),
    [
        ("SliceGrad", [np.float32([[1, 2]]), [1, 4], [-1], [0], [1], [-2]], [[0, 2, 0, 1]]),
        ("GatherGrad", [[3, 1], [2, 0, -1], np.float32([[1], [2], [4]])], [[2], [0], [5]]),
    ],
)
def test_axes_and_ranks_known_only_at_run_time(op, inputs, truth):
    model, feeds = node_model(f"com.microsoft::{op}", inputs)
    assert run_model(pg.rewrite(without_ranks(model)), feeds)["out0"].tolist() == truth


@pytest.mark.parametrize(("padding", "first"), [("SAME_UPPER", 1), ("SAME_LOWER", 2)])
def test_same_transposed_convolution_with_output_padding(padding, first):
    x, w = torch.tensor(noise(1, 1, 5), requires_grad=True), torch.tensor([[[1.0, 2, 4, 8]]])
    y = functional.conv_transpose1d(x, w, stride=2, output_padding=1)[..., first : first + 10].sum()
    y.backward()
    forward = parse(f"""g (float[1, 1, 5] x) => (float y) <float[1, 1, 4] w = {{1, 2, 4, 8}}> {{
        z = ConvTranspose<strides = [2], output_padding = [1], auto_pad = "{padding}">(x, w)
        y = ReduceSum<keepdims = 0>(z)
    }}""")
    step = pg.export_training_graph(forward, loss="none", wrt="x")
    got = run_model(step, {"x": x.detach().numpy(), "y_grad": np.ones((), np.float32)})
    np.testing.assert_allclose(got["y"], y.detach(), atol=1e-5)
    np.testing.assert_allclose(got["x_grad"], x.grad, atol=1e-5)


def test_a_stale_annotation_does_not_set_batch_norms_count():
    """Shifting X changes nothing, so a dY of ones has no effect on it."""
    model = parse("""g (float[2, 1, H] x, float[2, 1, ?] dy) => (float[2, 1, ?] dx)
        <float[2, 1, 2] t, float[1, 1, 1] w = {2}, float[1] one = {1}, float[1] zero = {0}> {
            t = Conv<strides = [2]>(x, w)
            y, a, b, mean, inverse = com.microsoft.BatchNormInternal(t, one, zero, zero, one)
            dx, d_scale, d_bias = com.microsoft.BatchNormalizationGrad(dy, t, one, mean, inverse)
        }""")
    feeds = {"x": np.arange(16, dtype=np.float32).reshape(2, 1, 8), "dy": np.ones((2, 1, 4), np.float32)}
    np.testing.assert_allclose(run_model(pg.rewrite(model), feeds)["dx"], 0, atol=1e-6)
