import itertools

import numpy as np
import pytest

from onnx_poolgrad.errors import GeometryError
from tests.support.pooling import assert_close, random_cases, random_window
from tests.support.single_node import on_onnxruntime, on_reference

NAN, INF = np.nan, np.inf


def window(kernel, stride=1, **others):
    return {"kernel_shape": [kernel], "strides": [stride], **others}


@pytest.mark.parametrize(
    ("op_type", "size", "attributes", "expected"),
    [
        # Where onnxruntime, shape inference or PyTorch departs from the ONNX text.
        ("MaxPool", 5, window(2, 2, pads=[1, 1], ceil_mode=1), [1, 3, 5]),
        ("MaxPool", 4, window(2, dilations=[2], auto_pad="SAME_UPPER"), [2, 3, 4, 3]),
        ("AveragePool", 3, window(2, 2, auto_pad="VALID", ceil_mode=1), [1.5]),
        ("MaxPool", 3, window(1, 3, auto_pad="SAME_UPPER"), [1]),
        ("AveragePool", 3, window(1, 3, auto_pad="SAME_UPPER"), [1]),
        ("MaxPool", 2, window(1, pads=[1, 0]), [-INF, 1, 2]),
        ("MaxPool", 1, window(2, dilations=[2], pads=[1, 1]), [-INF]),
        ("AveragePool", 1, window(2, dilations=[2], pads=[1, 1]), [0]),
        ("LpPool", 1, window(2, dilations=[2], pads=[1, 1]), [0]),
        ("LpPool", 3, window(2, 2, ceil_mode=1), [5**0.5, 3]),
        # Where onnx.reference does.
        ("MaxPool", 3, window(3, pads=[0, 1]), [3, 3]),
        ("MaxPool", 3, window(3, pads=[1, 1]), [2, 3, 3]),
        ("MaxPool", 3, window(2, 2, auto_pad="SAME_LOWER"), [1, 3]),
        ("AveragePool", 4, window(3, 3, ceil_mode=1), [2, 4]),
        ("AveragePool", 3, window(2, 2, ceil_mode=1, count_include_pad=1), [1.5, 3]),
        ("LpPool", 4, window(3, 3, ceil_mode=1), [14**0.5, 4]),
        ("AveragePool", 2, window(1, 2, auto_pad="SAME_UPPER", ceil_mode=1), [1]),
        ("LpPool", 2, window(1, 2, auto_pad="SAME_UPPER"), [1]),
    ],
)
def test_corner_cases_on_counting_numbers(op_type, size, attributes, expected):
    x = np.arange(1.0, size + 1).reshape(1, 1, size)
    for opset in (19, 22):
        assert_close(on_reference(op_type, [x], opset=opset, **attributes), [np.array([[expected]], float)])


def test_shape_sees_the_true_length_under_ceil_mode():
    (y,) = on_reference(
        "AveragePool", [np.ones((1, 1, 5))], opset=17, **window(2, 2, pads=[1, 1], ceil_mode=1)
    )
    assert on_reference("Shape", [y])[0].tolist() == [1, 1, 3]


def test_a_kernel_longer_than_the_input_is_refused():
    with pytest.raises(GeometryError, match="spans 3 cells"):
        on_reference("MaxPool", [np.ones((1, 1, 2))], **window(3, 2))


def test_indices_run_over_the_whole_tensor():
    assert on_reference("MaxPool", [np.ones((2, 1, 2))], 2, **window(1))[1].ravel().tolist() == [0, 1, 2, 3]


def test_a_window_wholly_in_padding_points_into_no_plane():
    indices = on_reference("MaxPool", [np.ones((3, 1, 1))], 2, **window(2, dilations=[2], pads=[1, 1]))[1]
    assert indices.ravel().tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("values", "index"),
    [([NAN, 1, 2], 0), ([1, NAN, 2], 1), ([NAN] * 3, 0), ([[1, NAN], [2, 0]], 1), ([-INF] * 3, 0)],
)
def test_non_finite_maximum_is_the_same_with_or_without_indices(values, index):
    x = np.array([[values]])
    y, indices = on_reference("MaxPool", [x], 2, kernel_shape=x.shape[2:])
    others = on_reference("MaxPool", [x], kernel_shape=x.shape[2:]) + on_reference("GlobalMaxPool", [x])
    assert indices.item() == index
    np.testing.assert_array_equal(np.ravel([y, *others]), x.flat[index])


def test_every_window_against_its_cells_listed_one_by_one():
    for case in random_cases("MaxPoolGrad", 120, dtypes=[np.float64], layouts=[0]):
        x, axes = case.feeds()["X"][:1, :1], case.axes
        y, indices = on_reference("MaxPool", [x], 2, **case.attributes)
        (mean,) = on_reference("AveragePool", [x], **case.attributes)
        for at in np.ndindex(y.shape[2:]):
            starts = [i * axis.stride - axis.pad_begin for i, axis in zip(at, axes, strict=True)]
            spans = [range(s, s + a.extent, a.dilation) for s, a in zip(starts, axes, strict=True)]
            inside = [[c for c in span if 0 <= c < a.size] for span, a in zip(spans, axes, strict=True)]
            cells = [np.ravel_multi_index(cell, case.sizes) for cell in itertools.product(*inside)]
            winner = max(cells, key=x.flat.__getitem__, default=-1)
            assert (indices[0, 0][at], y[0, 0][at]) == (winner, x.flat[winner] if cells else -INF), case
            assert mean[0, 0][at] == pytest.approx(x.flat[cells].mean() if cells else 0), case


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_onnxruntime_agrees_away_from_the_corners(rank):
    rng = np.random.default_rng(rank)
    for index in range(30):
        sizes, attributes = random_window(rng, rank, corners=False)
        x = rng.integers(-3, 3, (2, 3, *sizes)).astype(np.float32)
        for op_type, outputs, more in [
            ("MaxPool", 2, attributes | {"storage_order": index % 2}),
            ("AveragePool", 1, attributes | {"count_include_pad": index % 2}),
            ("LpPool", 1, attributes | {"p": 1 + index % 3}),
            (["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"][index % 3], 1, {}),
        ]:
            opset = 21 if "Global" in op_type else 22
            arguments = (op_type, [x], outputs, opset)
            assert_close(
                on_reference(*arguments, **more), on_onnxruntime(*arguments, **more), (op_type, more)
            )


@pytest.mark.parametrize("shape", [None, np.array([2, 3, 5, 7])])
def test_max_unpool_undoes_max_pool(shape):
    halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 6) if shape is None else shape).astype(np.float32)
    inputs = on_reference("MaxPool", [x], 2, **halving) + ([] if shape is None else [shape])
    assert_close(on_reference("MaxUnpool", inputs, **halving), on_onnxruntime("MaxUnpool", inputs, **halving))
