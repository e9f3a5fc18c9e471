"""Products and convolutions in scaled int16, against float64, within what their rounding allows."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.custom_ops import one_node
from tests.custom_ops.judging import ABSENT, assert_same_bits, normal, on_each_isa
from tests.custom_ops.test_convolution_kernels import LAYERS, column_sums
from tests.support import native

MOST_IN_RUN = 384
FLOAT_ERROR = 2e-6  # of the sum of the products' magnitudes


@pytest.fixture(autouse=True)
def always_int16(monkeypatch):
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "always")


def widened(array, axis=None):
    """The magnitudes, plus half a step of the coarsest scale that a run along the axis can have."""
    array = np.abs(array.astype(np.float64))
    norm = np.sqrt((array**2).sum(axis, keepdims=True))
    return array + np.minimum(norm, array.max(axis, keepdims=True) * MOST_IN_RUN**0.5) / 65534


def as_tf32(array):
    fraction, exponent = np.frexp(array.astype(np.float64))
    return np.ldexp(np.round(fraction * 2**11), exponent - 11)


def assert_product(actual, a, b, addend=0):
    plain = np.abs(a.astype(np.float64)) @ np.abs(b)
    bound = widened(a, 1) @ widened(b, 0) - plain + FLOAT_ERROR * (plain + np.abs(addend))
    assert (np.abs(actual - (a.astype(np.float64) @ b + addend)) <= bound).all()


def every_product(a, b, **session):
    """A B, with each operand stored either way."""
    given = {"precision": "mixed", **session}
    for transposed in (0, 1):
        feeds = {"X": a, "W": b.T.copy() if transposed else b, "Addend": ABSENT}
        for (y,) in on_each_isa("MatrixProduct", feeds, ["Y"], transposed=transposed, **given):
            yield y
    for dw, _ in on_each_isa("MatrixProductWeightGrad", {"dY": b, "X": a.T.copy()}, ["dW", "dB"], **given):
        yield dw


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (7, 5, 3), (201, 96, 200), (16, 2100, 77), (3000, 24, 9), (50, 9001, 40), (130, 400, 1100)],
)
def test_matrix_product(rows, depth, columns):
    a, b = normal(0, rows, depth), normal(1, depth, columns)
    for result in every_product(a, b):
        assert_product(result, a, b)
    for addend in (normal(2, columns), normal(3, rows, columns)):
        (y,) = one_node.run("MatrixProduct", {"X": a, "W": b, "Addend": addend}, ["Y"], precision="mixed")
        assert_product(y, a, b, addend)


def test_the_error_is_below_that_of_tf32():
    a, b = normal(0, 64, 1536), normal(1, 1536, 80)
    exact = a.astype(np.float64) @ b
    of_tf32 = np.linalg.norm(as_tf32(a) @ as_tf32(b) - exact)
    for result in every_product(a, b):
        assert of_tf32 / 10 < np.linalg.norm(result - exact) < of_tf32


@pytest.mark.parametrize("filled", [1, 2, 3, 100, MOST_IN_RUN])
def test_the_largest_sums_do_not_overflow(filled):
    """Equal runs meet the bound of Cauchy and Schwarz."""
    a = np.zeros((20, 2 * MOST_IN_RUN), np.float32)
    a[:, :filled] = np.linspace(-3, 3, 20)[:, None]
    for result in every_product(a, a.T.copy()):
        assert_product(result, a, a.T)


@pytest.mark.parametrize(
    ("left", "right"), [(1e37, 1e-33), (1e-33, 1e37), (1e-41, 1e30), (1e17, 1e17), (1e-17, 1e-17)]
)
def test_operands_of_any_size(left, right):
    a, b = normal(0, 20, 500) * np.float32(left), normal(1, 500, 30) * np.float32(right)
    for result in every_product(a, b):
        assert_product(result, a, b)


def test_each_line_has_its_own_scale():
    a = normal(0, 41, 500) * np.logspace(-28, 28, 41, dtype=np.float32)[:, None]
    b = normal(1, 500, 37) * np.logspace(-6, 6, 37, dtype=np.float32)
    a[5], b[:, 7] = 0, 0
    for result in every_product(a, b):
        assert_product(result, a, b)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("depth", [0, 250, 498])
def test_an_inf_or_nan_reaches_its_row_or_column_alone(value, depth):
    a, b = normal(0, 20, 499), normal(1, 499, 30)
    a[0], b[:, 0] = 0, 0
    a[19, depth] = b[depth, 11] = value
    spoilt = np.zeros((20, 30), bool)
    spoilt[19] = spoilt[:, 11] = True
    for isa in native.ISAS:
        given = {"isa": isa, "precision": "mixed"}
        (y,) = one_node.run("MatrixProduct", {"X": a, "W": b, "Addend": ABSENT}, ["Y"], **given)
        dw, _ = one_node.run("MatrixProductWeightGrad", {"dY": b, "X": a.T.copy()}, ["dW", "dB"], **given)
        np.testing.assert_array_equal(~np.isfinite([y, dw]), [spoilt, spoilt])


@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if "group" not in layer.options])
def test_layer(name):
    layer = LAYERS[name]
    (x, w, dy), (y, dx, dw) = layer.draw()
    bias = dy.reshape(-1, layer.channels)[0]
    plain = layer.true_results(*map(np.abs, (x, w, dy)))
    widest = layer.true_results(*map(widened, (x, w, dy)))
    rounded = layer.true_results(*map(as_tf32, (x, w, dy)))
    for isa in native.ISAS:
        *results, db = layer.run(x, w, dy, bias, x, isa=isa, precision="mixed")
        assert_same_bits(layer.run(x, w, dy, bias, x, isa=isa, precision="mixed", threads=3), [*results, db])
        np.testing.assert_allclose(db, column_sums(dy), atol=FLOAT_ERROR * column_sums(np.abs(dy)).max())
        for i, (exact, addend) in enumerate([(y, bias), (dx, x), (dw, 0)]):
            error = results[i] - (exact + addend)
            assert (np.abs(error) <= widest[i] - plain[i] + FLOAT_ERROR * (plain[i] + np.abs(addend))).all()
            assert np.linalg.norm(error) < np.linalg.norm(rounded[i] - exact)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("name", ["1x1", "1x1, stride 2", "3x3, stride 2", "3x3, grouped", "stem"])
def test_a_weight_gradient_reads_bfloat16_as_it_would_the_same_floats(name, precision, monkeypatch):
    monkeypatch.setenv("ONNX_POOLGRAD_WINOGRAD", "0")
    layer = LAYERS[name]
    (x, _, dy), _ = layer.draw()
    narrow, nodes = x.astype(ml_dtypes.bfloat16), [("ConvolutionWeightGrad", layer.attributes)]
    if name == "1x1":
        nodes += [("MatrixProductWeightGrad", {"transposed": transposed}) for transposed in (0, 1)]
    for (op, attributes), isa in itertools.product(nodes, native.ISAS):
        given = {"isa": isa, "precision": precision, "with_bias": 1, **attributes}
        actual, expected = (
            one_node.run(op, {"dY": dy, "X": stored}, ["dW", "dB"], **given)
            for stored in (narrow, narrow.astype(np.float32))
        )
        assert_same_bits(actual, expected)


def test_only_mixed_precision_and_the_switch_allow_it(monkeypatch):
    def is_rounded(rows, precision):
        a, b = normal(0, rows, 256), normal(1, 256, 256)
        (y,) = one_node.run("MatrixProduct", {"X": a, "W": b, "Addend": ABSENT}, ["Y"], precision=precision)
        return np.abs(y - a.astype(np.float64) @ b).max() > 5e-4

    assert is_rounded(1, "mixed")
    assert not is_rounded(256, "float32")
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "never")
    assert not is_rounded(256, "mixed")
    monkeypatch.delenv("ONNX_POOLGRAD_INT16")
    assert not is_rounded(1, "mixed")  # rounding the weights would take longer than the product
    monkeypatch.setenv("ONNX_POOLGRAD_INT16", "1")
    with pytest.raises(Exception, match="ONNX_POOLGRAD_INT16 is '1', expected one of never, auto, always"):
        is_rounded(1, "mixed")
