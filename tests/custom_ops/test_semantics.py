"""The operators' rules on inputs small enough to work out on paper, so that no reference is trusted."""

import numpy as np
import pytest

from tests.support import native
from tests.support.pooling import BFLOAT16, DTYPES, Case, assert_close

INF, NAN = np.inf, np.nan
CIP = {"count_include_pad": 1}

pytestmark = pytest.mark.parametrize("isa", native.ISAS)


def run(isa, op, sizes, attributes, dtype=np.float32, **inputs):
    """Runs one plane, given and returned without its batch and channel axes."""
    types = {"Positions": np.uint8, "Indices": np.int64}
    feeds = {name: np.array(plane, types.get(name, dtype))[None, None] for name, plane in inputs.items()}
    if "X" not in feeds:
        feeds["x_shape"] = np.array([1, 1, *sizes], np.int64)
    pooled = feeds["dY"].shape[2:] if "dY" in feeds else ()
    outputs = native.run_case(Case(op, (1, 1, *sizes), attributes, dtype, pooled), feeds, isa=isa)
    return [output[0, 0] for output in outputs]


AVERAGE_GRADIENTS = {
    "SAME padding": ({"kernel_shape": [3], "auto_pad": "SAME_UPPER", **CIP}, [1, 1, 1], [2 / 3, 1, 2 / 3]),
    "SAME_LOWER": ({"kernel_shape": [2], "auto_pad": "SAME_LOWER"}, [1, 2, 4], [2, 3, 2]),
    "SAME with dilation": (
        {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER", **CIP},
        [2, 4, 8, 16],
        [2, 5, 10, 4],
    ),
    "SAME clamps a negative pad": (
        {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"},
        [1],
        [1, 0, 0],
    ),
    "VALID ignores ceil_mode": (
        {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1},
        [1],
        [0.5, 0.5, 0],
    ),
    "dilation": ({"kernel_shape": [2], "dilations": [2]}, [1], [0.5, 0, 0.5]),
    "overhang never counts": (
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, **CIP},
        [1, 1],
        [0.5, 0.5, 1],
    ),
    "ceil_mode drops a window in the padding": (
        {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1},
        [1, 2, 4],
        [1, 1, 1, 2, 2],
    ),
    "divisor_override": ({"kernel_shape": [2], "pads": [1, 0], "divisor_override": 4, **CIP}, [4, 8], [3, 2]),
    "a window wholly in padding": ({"kernel_shape": [1], "pads": [1, 0]}, [NAN, 2, 3], [2, 3]),
    "inf stays in its window": ({"kernel_shape": [2], "strides": [2]}, [INF, 1], [INF, INF, 0.5, 0.5]),
    "a large value does not swamp its neighbours": (
        {"kernel_shape": [2]},
        [2.0**40, 2, 2, 2],
        [2.0**39, 2.0**39, 2, 2, 1],
    ),
    "the size is x_shape's": ({"kernel_shape": [2, 2], "strides": [2, 2]}, np.ones((2, 2)), [[0.25] * 4] * 4),
    "padding shrinks the divisor": (
        {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"},
        np.ones((2, 2)),
        [[0.25, 0.75], [0.75, 2.25]],
    ),
    "pads are all begins, then all ends": (
        {"kernel_shape": [2, 1], "pads": [1, 0, 1, 0], **CIP},
        np.ones((3, 2)),
        np.ones((2, 2)),
    ),
    "3-D, not cubic": ({"kernel_shape": [1, 2, 1]}, [[[1, 2]]], [[[0.5, 1], [0.5, 1]]]),
    "3-D, overlapping": (
        {"kernel_shape": [2, 2, 2]},
        np.full((2, 2, 2), 8),
        np.einsum("i,j,k", *[[1, 2, 1]] * 3),
    ),
}


@pytest.mark.parametrize("name", AVERAGE_GRADIENTS)
def test_average_gradient(isa, name):
    attributes, dy, expected = AVERAGE_GRADIENTS[name]
    (dx,) = run(isa, "AveragePoolGrad", np.shape(expected), attributes, dY=dy)
    np.testing.assert_allclose(dx, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("window", "winner"),
    [
        ([1, 2, 2, 0], 1),
        ([-0.0, 0.0, 0.0, -1], 0),
        ([1, NAN, INF, NAN], 1),
        ([INF, 1, 2, NAN], 3),
        ([NAN, NAN, NAN, NAN], 0),
        ([-INF, -INF, -INF, -INF], 0),
        ([-3, -2, -1, -1], 2),
    ],
    ids=str,
)
def test_the_winner_of_a_window(isa, dtype, window, winner):
    count = 37  # windows side by side, to fill vectors and leave a tail
    x = np.tile(np.reshape(window, (2, 2)), count)
    attributes = {"kernel_shape": [2, 2], "strides": [2, 2]}
    best = np.full((1, count), window[winner], dtype)
    gradient = np.tile(np.where(np.arange(4) == winner, 5, 0).reshape(2, 2), count).astype(dtype)

    y, positions = run(isa, "MaxPoolWithPositions", x.shape, attributes, dtype, X=x)
    assert_close([y, positions], [best, np.full((1, count), winner, np.uint8)])
    y, indices = run(isa, "AdaptiveMaxPool", x.shape, {"output_size": [1, count]}, dtype, X=x)
    assert_close([y, indices], [best, np.flatnonzero(gradient)[None]])
    assert_close(run(isa, "MaxPoolGrad", x.shape, attributes, dtype, dY=[[5] * count], X=x), [gradient])


def test_padding_never_wins(isa):
    attributes = {"kernel_shape": [2], "pads": [2, 0]}
    y, positions = run(isa, "MaxPoolWithPositions", [2], attributes, X=[-INF, -INF])
    assert (y.tolist(), positions.tolist()) == ([-INF] * 3, [255, 1, 0])
    (dx,) = run(isa, "MaxPoolGradFromPositions", [2], attributes, dY=[NAN, 2, 4], Positions=positions)
    assert dx.tolist() == [6, 0]


@pytest.mark.parametrize("stride", [1, 2])
def test_position_255_passes_no_gradient_from_any_window(isa, stride):
    attributes, count = {"kernel_shape": [2], "strides": [stride]}, 70
    size = (count - 1) * stride + 2
    dy, positions = [INF] * (count - 1) + [3], [255] * (count - 1) + [1]
    (dx,) = run(isa, "MaxPoolGradFromPositions", [size], attributes, dY=dy, Positions=positions)
    assert dx.tolist() == [0] * (size - 1) + [3]


def test_indices_add_up_and_may_be_column_major(isa):
    inputs = {"dY": [[10, 20, 5]], "Indices": [[1, 1, 4]]}
    (dx,) = run(isa, "MaxPoolGradFromIndices", [2, 3], {}, **inputs)
    assert dx.tolist() == [[0, 30, 0], [0, 5, 0]]
    (dx,) = run(isa, "MaxPoolGradFromIndices", [2, 3], {"storage_order": 1}, **inputs)
    assert dx.tolist() == [[0, 0, 5], [30, 0, 0]]


def test_adaptive_windows_overlap_and_may_outnumber_the_cells(isa):
    assert run(isa, "AdaptiveAveragePool", [3], {"output_size": [2]}, X=[1, 3, 7])[0].tolist() == [2, 5]
    assert run(isa, "AdaptiveAveragePool", [2], {"output_size": [3]}, X=[1, 3])[0].tolist() == [1, 2, 3]
    assert run(isa, "AdaptiveAveragePoolGrad", [2], {}, dY=[1, 2, 4])[0].tolist() == [2, 5]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_types_sum_in_float32(isa, dtype):
    ones = np.ones(4096)  # in either type, a running sum of these stops growing by 2048
    assert run(isa, "AdaptiveAveragePool", [4096], {"output_size": [1]}, dtype, X=ones)[0].tolist() == [1]
    assert run(isa, "AdaptiveAveragePoolGrad", [1], {}, dtype, dY=ones)[0].tolist() == [4096]
    assert run(isa, "MaxPoolGradFromIndices", [1], {}, dtype, dY=ones, Indices=0 * ones)[0].tolist() == [4096]


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_types_round_to_nearest_even(isa, dtype):
    every_value = np.arange(2**16, dtype=np.uint16).view(dtype)
    for other in (np.zeros_like(every_value), np.roll(every_value, 1), np.roll(every_value, 1500)):
        dy = np.stack([every_value, other], axis=1).ravel()
        (dx,) = run(isa, "AdaptiveAveragePoolGrad", [2**16], {}, dtype, dY=dy)
        with np.errstate(all="ignore"):
            expected = (every_value.astype(np.float32) + other.astype(np.float32)).astype(dtype)
            np.testing.assert_array_equal(dx.astype(np.float32), expected.astype(np.float32))
