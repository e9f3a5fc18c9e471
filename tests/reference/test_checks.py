import numpy as np
import pytest

from onnx_poolgrad import reference
from onnx_poolgrad.errors import GeometryError

X, DY, SHAPE = np.ones((1, 2, 4), np.float32), np.ones((1, 2, 2), np.float32), np.array([1, 2, 4])
HALVING = {"kernel_shape": [2], "strides": [2]}
PADDED = {"kernel_shape": [3], "strides": [2], "pads": [1, 0]}


def full(value, dtype):
    return np.full(DY.shape, value, dtype)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("AveragePoolGrad", [X, SHAPE], HALVING, r"dY has shape \[1, 2, 4\], expected \[1, 2, 2\]"),
        ("AveragePoolGrad", [DY, SHAPE], HALVING | {"channels_last": 1}, r"expected \[1, 1, 4\]"),
        ("AveragePoolGrad", [DY, -SHAPE], HALVING, "x_shape is"),
        ("AveragePoolGrad", [DY, SHAPE[None]], HALVING, "x_shape is"),
        ("AveragePoolGrad", [DY, SHAPE[:2]], HALVING, "1 to 3 more axes"),
        ("AveragePoolGrad", [DY, SHAPE.astype(np.int32)], HALVING, "x_shape has type int32, expected int64"),
        ("AveragePoolGrad", [DY.astype(np.int64), SHAPE], HALVING, "dY has type int64"),
        ("AveragePoolGrad", [DY], HALVING, "expected the arrays dY, x_shape"),
        ("AveragePoolGrad", [DY, SHAPE], {}, "kernel_shape is required"),
        ("AveragePoolGrad", [DY, SHAPE], HALVING | {"divisor_override": -1}, "divisor_override is -1"),
        ("AveragePoolGrad", [DY, SHAPE], HALVING | {"stride": [2]}, "unknown attribute 'stride'"),
        ("MaxPoolGrad", [DY, X.astype(np.float64)], HALVING, "X has type float64, expected float32"),
        ("MaxPoolGrad", [DY, X], {"kernel_shape": [5]}, "spans 5 cells"),
        ("MaxPoolGrad", [DY, X], {"kernel_shape": [2, 2]}, "X has 1 spatial axes"),
        ("MaxPoolGradFromIndices", [DY, full(-1, np.int64), SHAPE], {}, "index -1"),
        ("MaxPoolGradFromIndices", [DY, full(8, np.int64), SHAPE], {}, "index 8, expected 0 <= index < 8"),
        ("MaxPoolGradFromIndices", [DY, full(0, np.int64)[:, :1], SHAPE], {}, "Indices has shape"),
        (
            "MaxPoolGradFromPositions",
            [DY, full(2, np.uint8), SHAPE],
            HALVING,
            "position 2, expected less than 2",
        ),
        (
            "MaxPoolGradFromPositions",
            [DY, full(0, np.uint8), SHAPE],
            PADDED,
            "position 0, which lands in padding",
        ),
        ("MaxPoolWithPositions", [X], {"kernel_shape": [256]}, "256 taps"),
        ("AdaptiveAveragePool", [X], {"output_size": [2, 2]}, "expected 2 as output_size"),
        ("AdaptiveAveragePoolGrad", [DY, np.array([1, 3, 4])], {}, "expected the rank, batch and channels"),
        ("AdaptiveAveragePoolGrad", [DY[..., :0], SHAPE], {}, "spatial sizes of at least 1"),
        ("AdaptiveAveragePoolGrad", [DY, np.array([1, 2, 2**62])], {}, "memory can address"),
        ("AdaptiveMaxPool", [X[..., :0]], {"output_size": [1]}, "spatial sizes of at least 1"),
    ],
)
def test_the_check_and_the_function_refuse_alike(op_type, inputs, attributes, message):
    with pytest.raises(GeometryError, match=f"^{op_type}: .*{message}"):
        reference.check_inputs(op_type, inputs, attributes)
    if len(inputs) > 1 or "Grad" not in op_type:
        with pytest.raises(GeometryError, match=message):
            reference.FUNCTIONS[op_type](*inputs, **attributes)


def test_position_255_passes_no_gradient_from_any_window():
    assert not reference.max_pool_grad_from_positions(DY, full(255, np.uint8), SHAPE, **PADDED).any()
