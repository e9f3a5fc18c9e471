"""The native kernels against the NumPy reference, under each instruction set."""

import itertools
import math

import numpy as np
import pytest

from onnx_poolgrad.operators.registry import SCHEMAS
from tests.support import native
from tests.support.pooling import BFLOAT16, DTYPES, OPS, Case, assert_close, random_cases

WINDOWED = [op for op in OPS if "kernel_shape" in SCHEMAS[op].attributes]
UNWINDOWED = [op for op in OPS if op not in WINDOWED]

# kernel, stride, pads, other attributes: the windows of real nets, which tuned kernels single out.
WINDOW_CLASSES = {
    "2/2": ([2], [2], [0, 0], {}),
    "4/4": ([4], [4], [0, 0], {}),
    "3/2 padded": ([3], [2], [1, 1], {}),
    "25/1": ([25], [1], [0, 0], {}),
    "25/1 padded": ([25], [1], [12, 12], {}),
    "64/16": ([64], [16], [24, 24], {}),
    "1x1/2": ([1, 1], [2, 2], [0] * 4, {}),
    "2x2/2": ([2, 2], [2, 2], [0] * 4, {}),
    "2x2/2 ceil": ([2, 2], [2, 2], [0] * 4, {"ceil_mode": 1}),
    "2x2/1 same": ([2, 2], [1, 1], [0, 0, 1, 1], {}),
    "2x1/2x1": ([2, 1], [2, 1], [0] * 4, {}),
    "2x2/2x1": ([2, 2], [2, 1], [0, 1, 0, 1], {}),
    "3x3/1": ([3, 3], [1, 1], [0] * 4, {}),
    "3x3/1 padded": ([3, 3], [1, 1], [1] * 4, {}),
    "3x3/1 dilated": ([3, 3], [1, 1], [2] * 4, {"dilations": [2, 2]}),
    "3x3/2 padded": ([3, 3], [2, 2], [1] * 4, {}),
    "3x3/2 ceil": ([3, 3], [2, 2], [0] * 4, {"ceil_mode": 1}),
    "3x3/3": ([3, 3], [3, 3], [0] * 4, {}),
    "5x5/1 padded": ([5, 5], [1, 1], [2] * 4, {}),
    "5x5/3": ([5, 5], [3, 3], [0] * 4, {}),
    "7x7/7": ([7, 7], [7, 7], [0] * 4, {}),
    "13x13/1 padded": ([13, 13], [1, 1], [6] * 4, {}),
    "255 taps": ([15, 17], [2, 3], [7, 8, 7, 8], {}),
    "2x2x2/2": ([2, 2, 2], [2, 2, 2], [0] * 6, {}),
    "1x3x3/1x2x2": ([1, 3, 3], [1, 2, 2], [0, 1, 1] * 2, {}),
    "3x3x3/2 padded": ([3, 3, 3], [2, 2, 2], [1] * 6, {}),
    "3x3x3/1 padded": ([3, 3, 3], [1, 1, 1], [1] * 6, {}),
}

# Just below, at and above multiples of each vector width.
WIDTHS = (3, 4, 7, 8, 9, 14, 15, 16, 17, 20, 31, 32, 33, 35, 63, 64, 65, 67, 130)
SPECIALS = {"dy_specials": (np.inf, -np.inf, np.nan), "x_specials": (np.inf, -np.inf, -np.inf, np.nan, -0.0)}


def check(case, **feed_options):
    feeds = case.feeds(symbolic=True, **feed_options)
    expected = case.expected(feeds)
    for isa in native.ISAS:
        assert_close(native.run_case(case, feeds, isa=isa), expected, f"{isa}: {case}")


def shaped(batch, channels, sizes, channels_last):
    return (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)


def windowed_case(op, window_class, x_shape, dtype, channels_last, seed=0):
    kernel, strides, pads, others = WINDOW_CLASSES[window_class]
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": pads, "channels_last": channels_last}
    if op == "AveragePoolGrad":
        attributes["count_include_pad"] = seed % 2
    return Case(op, x_shape, {**attributes, **others}, dtype, seed=seed)


def unwindowed_case(op, x_shape, pooled, dtype, channels_last):
    if "output_size" in SCHEMAS[op].attributes:
        return Case(op, x_shape, {"output_size": list(pooled), "channels_last": channels_last}, dtype)
    return Case(op, x_shape, {"channels_last": channels_last}, dtype, pooled)


def any_case(op, window_class, x_shape, pooled, dtype, channels_last, seed=0):
    if op in WINDOWED:
        return windowed_case(op, window_class, x_shape, dtype, channels_last, seed)
    return unwindowed_case(op, x_shape, pooled, dtype, channels_last)


@pytest.mark.parametrize("wide", [False, True], ids=["small", "wide"])
@pytest.mark.parametrize("op", OPS)
def test_random_geometries(op, wide):
    for case in random_cases(op, 48 if wide else 72, seed=1, wide=wide):
        check(case, ties=case.seed % 2 == 0)


@pytest.mark.parametrize("op", OPS)
def test_random_geometries_with_inf_and_nan(op):
    for case in random_cases(op, 24, seed=2) + random_cases(op, 24, seed=3, wide=True):
        check(case, **SPECIALS)


@pytest.mark.parametrize("window_class", WINDOW_CLASSES)
@pytest.mark.parametrize("op", WINDOWED)
def test_common_windows_at_vector_edges(op, window_class):
    rng = np.random.default_rng([WINDOWED.index(op), list(WINDOW_CLASSES).index(window_class)])
    kernel = WINDOW_CLASSES[window_class][0]
    for dtype, channels_last in itertools.product((np.float32, *DTYPES), (0, 1)):
        sizes = [k + int(rng.integers(0, 6)) for k in kernel]
        channels = int(rng.choice(WIDTHS[:-1])) if channels_last else int(rng.integers(1, 6))
        if not channels_last:
            sizes[-1] = int(rng.choice([width for width in WIDTHS if width >= kernel[-1]]))
        x_shape = shaped(int(rng.integers(1, 3)), channels, sizes, channels_last)
        case = windowed_case(op, window_class, x_shape, dtype, channels_last, int(rng.integers(2**31)))
        check(case, ties=rng.random() < 0.5, **(SPECIALS if rng.random() < 0.3 else {}))


@pytest.mark.parametrize("op", UNWINDOWED)
@pytest.mark.parametrize(
    ("sizes", "pooled"),
    [
        ((500,), (7,)),
        ((5,), (67,)),
        ((7, 7), (1, 1)),
        ((7, 7), (7, 7)),
        ((28, 28), (7, 7)),
        ((33, 65), (6, 6)),
        ((3, 4), (17, 33)),
        ((7, 10, 19), (4, 5, 5)),
    ],
    ids=str,
)
def test_common_adaptive_sizes(op, sizes, pooled):
    for dtype, channels_last in itertools.product(DTYPES, (0, 1)):
        x_shape = shaped(2, 19 if channels_last else 3, sizes, channels_last)
        check(unwindowed_case(op, x_shape, pooled, dtype, channels_last))


@pytest.mark.parametrize("op", OPS)
def test_extreme_proportions(op):
    """Each has one size beyond 2^16, where a narrow counter or a tile of fixed size would give out."""
    for channels, sizes, window_class, pooled, dtype in [
        (1, (70001,), "3/2 padded", (3,), np.float32),
        (1, (3, 66000), "3x3/1 padded", (1, 2), np.float32),
        (2, (66000, 2), "2x2/2", (5, 1), np.float16),
        (66000, (2, 2), "2x2/2", (1, 1), BFLOAT16),
    ]:
        for channels_last in (0, 1):
            x_shape = shaped(1, channels, sizes, channels_last)
            check(any_case(op, window_class, x_shape, pooled, dtype, channels_last), ties=False)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_the_average_of_a_large_plane_keeps_its_digits(channels_last):
    case = unwindowed_case(
        "AdaptiveAveragePool", shaped(1, 8, (512, 512), channels_last), (1, 1), np.float32, channels_last
    )
    feeds = {"X": np.full(case.x_shape, 1.1, np.float32)}
    for isa in native.ISAS:
        np.testing.assert_allclose(native.run_case(case, feeds, isa=isa)[0], 1.1, rtol=1e-5)


def large_cases(op):
    """Each is over a megabyte, which is several tasks, and has a count of planes that divides unevenly."""
    kinds = [(np.float32, 0), (np.float32, 1), (np.float16, 0), (BFLOAT16, 1), (np.float64, 0)]
    geometries = [
        ("3x3/2 padded", (45, 61), (6, 7)),
        ("3x3/1 padded", (41, 50), (20, 64)),
        ("2x2x2/2", (9, 16, 23), (4, 5, 5)),
        ("25/1", (3001,), (100,)),
        ("2x2/2", (44, 48), (22, 24)),
    ]
    for shift, (index, (window_class, sizes, pooled)) in itertools.product((0, 1), enumerate(geometries)):
        dtype, channels_last = kinds[(index + shift) % len(kinds)]
        batch, channels = (1, 111) if shift else (3, 37)
        x_shape = shaped(batch, channels, sizes, channels_last)
        yield any_case(op, window_class, x_shape, pooled, dtype, channels_last, seed=index)


@pytest.mark.parametrize("op", OPS)
def test_same_bits_for_any_thread_count(op):
    for case in large_cases(op):
        feeds = case.feeds(symbolic=True, ties=False)
        expected = case.expected(feeds)
        for isa in native.ISAS:
            alone = native.run_case(case, feeds, 1, isa)
            assert_close(alone, expected, f"{isa}: {case}")
            for threads in (2, 5):
                shared = native.run_case(case, feeds, threads, isa)
                assert [a.tobytes() for a in shared] == [a.tobytes() for a in alone], (isa, threads, case)


# A window class, X's sizes, and an adaptive pool's: rows too short for a vector.
SMALL_PLANES = [
    ("2x2/2", (2, 2), (1, 1)),
    ("2x2/2 ceil", (5, 7), (5, 7)),
    ("3x3/2 padded", (4, 4), (3, 2)),
    ("3x3/1 padded", (3, 3), (7, 7)),
    ("3x3/3", (9, 12), (9, 1)),
    ("64/16", (130,), (7,)),
    ("2x2x2/2", (4, 4, 4), (2, 2, 2)),
]


@pytest.mark.parametrize(("window_class", "sizes", "pooled"), SMALL_PLANES, ids=str)
@pytest.mark.parametrize("op", [op for op in OPS if op != "MaxPoolGradFromIndices"])
def test_a_small_plane_gives_among_many_what_it_gives_alone(op, window_class, sizes, pooled):
    """Such planes share vectors with their neighbours, whose inf and NaN must stay their own."""
    x_shape = (1, 70001 // math.prod(sizes), *sizes)
    for dtype in (np.float32, np.float16):
        case = any_case(op, window_class, x_shape, pooled, dtype, 0)
        feeds = case.feeds(symbolic=True, **SPECIALS)
        last = {
            name: a[:, -1:].copy() if a.ndim > 1 else np.array([1, 1, *sizes]) for name, a in feeds.items()
        }
        expected = case.expected(feeds)
        for isa in native.ISAS:
            outputs = native.run_case(case, feeds, 2, isa)
            assert_close(outputs, expected, f"{isa}: {case}")
            np.testing.assert_array_equal(native.run_case(case, last, 1, isa)[0], outputs[0][:, -1:])


@pytest.mark.parametrize("op", OPS)
def test_static_shapes(op):
    for case in random_cases(op, 24, seed=4):
        feeds = case.feeds()
        assert_close(native.run(native.session(case.model()), feeds), case.expected(feeds), case)


@pytest.mark.parametrize("op", OPS)
def test_empty_batch(op):
    for case in random_cases(op, 12, seed=5):
        check(case.replace(x_shape=(0, *case.x_shape[1:])))


@pytest.mark.parametrize("op", ["AveragePoolGrad", "MaxPoolGrad"])
def test_windows_of_more_than_255_taps(op):
    for channels_last in (0, 1):
        for sizes, kernel, strides in [((900,), [300], [7]), ((30, 41), [20, 23], [3, 1])]:
            attributes = {"kernel_shape": kernel, "strides": strides, "channels_last": channels_last}
            check(Case(op, shaped(1, 9, sizes, channels_last), attributes), ties=False)


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_indices_may_point_into_other_planes(dtype, channels_last, storage_order):
    attributes = {"channels_last": channels_last, "storage_order": storage_order}
    case = Case("MaxPoolGradFromIndices", shaped(3, 20, (50, 60), channels_last), attributes, dtype, (9, 11))
    feeds = case.feeds(symbolic=True)
    one_stray = feeds["Indices"].copy()
    one_stray.flat[-1] = 1
    anywhere = np.random.default_rng(0).integers(0, math.prod(case.x_shape), case.y_shape)
    for indices in (one_stray, anywhere):
        feeds["Indices"] = indices
        expected = case.expected(feeds)
        for isa, threads in itertools.product(native.ISAS, (1, 5)):
            assert_close(native.run_case(case, feeds, threads, isa), expected, f"{isa}: {case}")


def test_an_unknown_instruction_set_is_refused():
    model = Case("AdaptiveAveragePool", (1, 1, 4), {"output_size": [2]}).model()
    with pytest.raises(Exception, match=r"ONNX_POOLGRAD_ISA.*avx3"):
        native.session(model, isa="avx3")
