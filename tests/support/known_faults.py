"""The smallest inputs on which other implementations give a wrong pooling gradient, with the right value.

Each value is worked out from the definition. `fault.case.model(symbolic)` takes `fault.feeds(symbolic)`.
"""

from typing import NamedTuple

import numpy as np

from onnx_poolgrad.operators.registry import SCHEMAS
from tests.support.pooling import Case


class Fault(NamedTuple):
    name: str
    case: Case
    inputs: dict
    dx: np.ndarray

    def feeds(self, symbolic=False):
        shape = np.array(self.case.x_shape, np.int64)
        takes_shape = symbolic and "x_shape" in SCHEMAS[self.case.op_type].inputs
        return {**self.inputs, "x_shape": shape} if takes_shape else dict(self.inputs)


def _fault(name, op_type, dx, dy=1, x=None, indices=None, batch=1, dtype=np.float32, **attributes):
    """`dx`, `dy`, `x` and `indices` are one plane each; dY is all ones unless given."""

    def planes(plane, shape, dtype=dtype):
        return np.broadcast_to(plane, shape).astype(dtype)

    pooled = () if indices is None else np.shape(indices)
    case = Case(op_type, (batch, 1, *np.shape(dx)), attributes, dtype, pooled)
    inputs = {"dY": planes(dy, case.y_shape)}
    if x is not None:
        inputs["X"] = planes(x, case.x_shape)
    if indices is not None:
        inputs["Indices"] = planes(indices, case.y_shape, np.int64)
    return Fault(name, case, inputs, planes(dx, case.x_shape))


def _average(name, dx, **details):
    return _fault(name, "AveragePoolGrad", dx, **details)


def _max(name, dx, x, **details):
    return _fault(name, "MaxPoolGrad", dx, x=x, **details)


_HALVING = {"kernel_shape": [2], "strides": [2]}
_HALVING_2D = {"kernel_shape": [2, 2], "strides": [2, 2]}
_COVER = np.array([1, 2, 1])
_NINE = np.arange(1, 10).reshape(3, 3)

AVERAGE_FAULTS = [
    # onnxruntime-training 1.19.2; TVM shares the third.
    _average("same_padding", [2 / 3, 1, 2 / 3], kernel_shape=[3], auto_pad="SAME_UPPER", count_include_pad=1),
    _average("dilation", [0.5, 0, 0.5], kernel_shape=[2], dilations=[2]),
    _average("ceil_overhang_is_not_counted", [0.5, 0.5, 1], ceil_mode=1, count_include_pad=1, **_HALVING),
    _average("3d_not_cubic", [[[0.5, 1], [0.5, 1]]], dy=[1, 2], kernel_shape=[1, 2, 1]),
    _average("3d_overlapping", np.einsum("i,j,k", _COVER, _COVER, _COVER) / 8, kernel_shape=[2, 2, 2]),
    _average("batch_of_three", [0.5] * 4, batch=3, **_HALVING),
    _average("remainder_gets_nothing", [0.5, 0.5, 0.5, 0.5, 0], **_HALVING),
    _average("float16", [0.5] * 4, dtype=np.float16, **_HALVING),
    _average("float64", [0.5] * 4, dtype=np.float64, **_HALVING),
    # experimental-experiment
    _average("shape_without_padding", np.full((4, 4), 0.25), **_HALVING_2D),
    _average(
        "shape_with_padding",
        np.outer([5 / 6, 4 / 3, 5 / 6], [5 / 6, 4 / 3, 5 / 6]),
        kernel_shape=[3, 3],
        pads=[1, 1, 1, 1],
    ),
    _average("order_of_pads", np.ones((2, 2)), kernel_shape=[2, 1], pads=[1, 0, 1, 0], count_include_pad=1),
    # TVM
    _average("ceil_drops_a_window", [1, 0.5, 0.5, 0.5, 0.5], pads=[1, 1], ceil_mode=1, **_HALVING),
    # TensorFlow.js
    _average(
        "same_leaves_padding_out", [[0.25, 0.75], [0.75, 2.25]], kernel_shape=[2, 2], auto_pad="SAME_UPPER"
    ),
]

MAX_FAULTS = [
    # onnxruntime-training 1.19.2
    _fault(
        "column_major_indices",
        "MaxPoolGradFromIndices",
        [[0, 0, 0, 0], [0, 1, 0, 2], [0, 0, 0, 0], [0, 3, 0, 4]],
        dy=[[1, 2], [3, 4]],
        indices=[[5, 13], [7, 15]],
        storage_order=1,
    ),
    _fault("float16_indices", "MaxPoolGradFromIndices", [0, 1, 0, 1], indices=[1, 3], dtype=np.float16),
    _max("dropped_ceil_window", [1, 0, 1, 0, 1], [1, 2, 3, 4, 5], pads=[1, 1], ceil_mode=1, **_HALVING),
    # TVM
    _max("output_of_length_one", [[0, 1]], [[1, 2]], kernel_shape=[1, 2]),
    # TensorFlow.js
    _max("ceil_mode", [[0, 0, 0], [0, 1, 1], [0, 1, 1]], _NINE, ceil_mode=1, **_HALVING_2D),
    _max("ceil_with_a_stride_beyond_the_kernel", [1, 0], [1, 2], kernel_shape=[1], strides=[2], ceil_mode=1),
    _max("window_not_square", [[0, 1, 0]], [[1, 2, 3]], kernel_shape=[1, 2], strides=[1, 2]),
]

NON_FINITE_MAX_FAULTS = [
    # TensorFlow.js gives these windows no gradient or the wrong cell; onnxruntime-training gives index -1.
    _max("nan_wins", [0, 1, 0], [1, np.nan, 2], kernel_shape=[3]),
    _max("all_nan", [1, 0, 0], [np.nan] * 3, kernel_shape=[3]),
    _max("all_minus_inf", [1, 0], [-np.inf] * 2, kernel_shape=[3], pads=[1, 0]),
]
