import numpy as np
import pytest
import torch
from torch.nn import functional

from onnx_poolgrad.errors import GeometryError, UnsupportedError
from tests.support.pooling import assert_close
from tests.support.single_node import on_onnxruntime, on_reference

GRAD = "com.microsoft::ResizeGrad"
COORDINATES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def random_resizes(count):
    """X, scales and sizes; one of the last two is None."""
    rng = np.random.default_rng(0)
    for index in range(count):
        x = rng.standard_normal((2, 2, *rng.integers(4, 9, 2)), np.float32)
        scales = np.array([1, 1, *rng.choice([0.3, 0.5, 0.75, 1.5, 1.7, 2, 3], 2)], np.float32)
        yield (x, scales, None) if index % 2 else (x, None, np.array([2, 2, *rng.integers(1, 15, 2)]))


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "method",
    [{"nearest_mode": rounding} for rounding in ROUNDINGS]
    + [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}],
    ids=str,
)
def test_forward_matches_onnxruntime_and_the_gradient_is_its_transpose(method, coordinates):
    attributes = method | {"coordinate_transformation_mode": coordinates}
    for x, scales, sizes in random_resizes(8):
        (y,) = on_onnxruntime("Resize", [x, None, scales, sizes], **attributes)
        got = on_reference("Resize", [x, None, scales, sizes], **attributes)
        assert_close(got, [y], (x.shape, scales, sizes), tolerance=1e-5)
        dy = np.random.default_rng(1).standard_normal(y.shape)
        (dx,) = on_reference(GRAD, [dy, x, None, scales], **attributes)
        assert np.vdot(dx, x) == pytest.approx(np.vdot(dy, y), abs=1e-4)


@pytest.mark.parametrize(
    ("torch_mode", "rank", "align_corners"),
    [("linear", 1, False), ("bilinear", 2, True), ("bicubic", 2, False), ("trilinear", 3, False)],
)
def test_gradient_matches_pytorch(torch_mode, rank, align_corners):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((1, 2, *(4, 7, 3)[:rank])), rng.standard_normal((1, 2, *(9, 5, 4)[:rank]))
    tensor = torch.tensor(x, requires_grad=True)
    y = functional.interpolate(tensor, dy.shape[2:], mode=torch_mode, align_corners=align_corners)
    y.backward(torch.tensor(dy))
    attributes = {"coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    attributes["mode"] = "cubic" if torch_mode == "bicubic" else "linear"
    assert_close(on_reference(GRAD, [dy, x], **attributes), [tensor.grad.numpy()])


@pytest.mark.parametrize(
    ("roi", "attributes"),
    [
        (None, {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
        (None, {"mode": "cubic", "antialias": 1}),
        (None, {"keep_aspect_ratio_policy": "not_larger"}),
        (None, {"keep_aspect_ratio_policy": "not_smaller", "mode": "linear"}),
        (
            np.array([0.2, -0.3, 0.9, 1.2], np.float32),
            {
                "mode": "linear",
                "coordinate_transformation_mode": "tf_crop_and_resize",
                "extrapolation_value": 9.0,
            },
        ),
    ],
)
def test_rarer_attributes_match_onnxruntime(roi, attributes):
    inputs = [np.random.default_rng(0).standard_normal((1, 2, 9, 8), np.float32), roi, None, np.array([4, 5])]
    attributes = attributes | {"axes": [2, 3]}
    assert_close(on_reference("Resize", inputs, **attributes), on_onnxruntime("Resize", inputs, **attributes))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_forms_match_onnxruntime(op_type, opset, mode):
    inputs = [np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4), np.array([1, 1, 2, 1.5], np.float32)]
    assert_close(
        on_reference(op_type, inputs, 1, opset, mode=mode),
        on_onnxruntime(op_type, inputs, 1, opset, mode=mode),
    )


def test_a_tie_survives_an_inexact_scale():
    """Output cells 3 and 9 lie at 2.5 and 7.5, though float32's 1.2 is a little larger."""
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    inputs = [np.arange(12, dtype=np.float32), None, np.array([1.2], np.float32)]
    assert on_reference("Resize", inputs, **attributes)[0][[3, 9]].tolist() == [3, 8]


def test_a_gradient_that_cannot_be_right_is_refused():
    x, dy = np.ones((1, 1, 3)), np.ones((1, 1, 5))
    with pytest.raises(GeometryError, match=r"expected \[1, 1, 6\]"):
        on_reference(GRAD, [dy, x, None, np.array([1, 1, 2], np.float32)])
    with pytest.raises(UnsupportedError, match="keep_aspect_ratio_policy"):
        on_reference(GRAD, [dy, x], keep_aspect_ratio_policy="not_larger")
