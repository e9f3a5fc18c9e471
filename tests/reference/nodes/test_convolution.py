import numpy as np
import pytest
import torch
from torch.nn import functional

from onnx_poolgrad.errors import GeometryError
from tests.support.pooling import assert_close
from tests.support.single_node import on_onnxruntime, on_reference

RANKS = pytest.mark.parametrize("rank", [1, 2, 3])


def random_convolutions(op_type, rank, count):
    """X, W, B and attributes, with asymmetric pads and strides that leave a remainder."""
    rng = np.random.default_rng(rank)
    for _ in range(count):
        group, inputs, outputs = rng.integers(1, 4, 3).tolist()
        kernel, strides, dilations = rng.integers(1, 4, (3, rank))
        attributes = {"group": group, "strides": strides.tolist(), "dilations": dilations.tolist()}
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
        if op_type == "Conv":
            sizes, filters = (kernel - 1) * dilations + rng.integers(1, 6, rank), (group * outputs, inputs)
        else:
            sizes, filters = rng.integers(5, 7, rank), (group * inputs, outputs)
            attributes["output_padding"] = rng.integers(0, strides).tolist()
        shapes = (2, group * inputs, *sizes), (*filters, *kernel), (group * outputs,)
        yield [rng.standard_normal(shape) for shape in shapes], attributes


def on_pytorch(op_type, x, w, b, group, strides, dilations, pads, output_padding=None):
    rank = len(strides)
    widths = [pads[side * rank + axis] for axis in reversed(range(rank)) for side in (0, 1)]
    if op_type == "Conv":
        return getattr(functional, f"conv{rank}d")(
            functional.pad(x, widths), w, b, strides, 0, dilations, group
        )
    y = getattr(functional, f"conv_transpose{rank}d")(x, w, b, strides, 0, output_padding, group, dilations)
    return functional.pad(y, [-width for width in widths])


@RANKS
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_forward_and_gradients_match_pytorch(op_type, rank):
    for inputs, attributes in random_convolutions(op_type, rank, 20):
        tensors = [torch.tensor(value, requires_grad=True) for value in inputs]
        y = on_pytorch(op_type, *tensors, **attributes)
        dy = np.random.default_rng(0).standard_normal(y.shape)
        expected = [gradient.numpy() for gradient in torch.autograd.grad(y, tensors, torch.tensor(dy))]
        assert_close(on_reference(op_type, inputs, **attributes), [y.detach().numpy()], attributes)
        gradients = on_reference(f"com.microsoft::{op_type}Grad", [dy, *inputs[:2]], 3, **attributes)
        assert_close(gradients, expected, attributes)


@RANKS
@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_automatic_padding_matches_onnxruntime_and_the_adjoint_identity(op_type, auto_pad, rank):
    for inputs, given in random_convolutions(op_type, rank, 6):
        x, w = (value.astype(np.float32) for value in inputs[:2])
        # onnxruntime refuses SAME with dilation, and departs from the text where a stride exceeds the kernel.
        strides = np.minimum(given["strides"], w.shape[2:]).tolist()
        attributes = {"group": given["group"], "strides": strides, "auto_pad": auto_pad}
        (y,) = on_onnxruntime(op_type, [x, w], **attributes)
        assert_close(on_reference(op_type, [x, w], **attributes), [y], attributes)
        dx, dw = on_reference(f"com.microsoft::{op_type}Grad", [y, x, w], 2, **attributes)
        assert [np.vdot(dx, x), np.vdot(dw, w)] == pytest.approx([np.vdot(y, y)] * 2, rel=1e-4)


@pytest.mark.parametrize("size", [6, 7, 8, 9])
def test_output_shape_matches_onnxruntime(size):
    x, w = np.arange(1, 5, dtype=np.float32)[None, None], np.array([[[1, 10, 100]]], np.float32)
    attributes = {"strides": [2], "output_shape": [size]}
    assert_close(
        on_reference("ConvTranspose", [x, w], **attributes),
        on_onnxruntime("ConvTranspose", [x, w], **attributes),
    )


def test_four_spatial_axes_and_an_empty_batch():
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 2, 3, 3, 3, 3), (2, 2, 2, 1, 2, 2)])
    for op_type in ("Conv", "ConvTranspose"):
        (y,) = on_onnxruntime(op_type, [x, w])
        assert_close(on_reference(op_type, [x, w]) + on_reference(op_type, [x[:0], w]), [y, y[:0]])


def test_shapes_that_do_not_fit_are_refused():
    x, w = np.ones((1, 2, 5)), np.ones((3, 2, 2))
    with pytest.raises(GeometryError, match=r"dY has shape \[1, 3, 5\], expected \[1, 3, 4\]"):
        on_reference("com.microsoft::ConvGrad", [np.ones((1, 3, 5)), x, w])
    with pytest.raises(GeometryError, match="in 2 groups does not fit"):
        on_reference("Conv", [x, w], group=2)
