"""Elementwise, against NumPy in float64."""

import math

import numpy as np
import pytest

from onnx_poolgrad.operators.elementwise import BINARY, UNARY, bits_of
from onnx_poolgrad.reference.families.elementwise import elementwise
from tests.custom_ops import one_node
from tests.custom_ops.judging import ABSENT, assert_refuses, normal, on_each_isa

OUTPUTS = ["Y0", "Y1", "Y2", "Y3"]
EDGES = np.float32(
    [0, 1e-45, 1e-39, 0.5, 1, 2.5, 88.72, 88.73, 103, 2**23 - 0.5, 2**24, 3.4e38, np.inf, np.nan]
)


def fed(*inputs):
    return {f"X{index}": x for index, x in enumerate([*inputs, *[ABSENT] * 8][:8])}


def compared(inputs, **program):
    """Yields the outputs on each instruction set, paired with the reference's."""
    feeds = fed(*inputs)
    with np.errstate(all="ignore"):
        expected = elementwise(*feeds.values(), **program)
    for outputs in on_each_isa("Elementwise", feeds, OUTPUTS, **program):
        assert [y.shape for y in outputs] == [y.shape for y in expected]
        yield from zip(outputs, expected, strict=True)


def assert_same_signs(actual, expected):
    np.testing.assert_array_equal(
        np.signbit(actual) & ~np.isnan(actual), np.signbit(expected) & ~np.isnan(expected)
    )


@pytest.mark.parametrize("name", UNARY)
def test_a_function_over_all_of_float32(name):
    sizes = np.float32([*EDGES, *np.geomspace(1e-44, 3e38, 20_001), *np.linspace(0, 110, 100_001)])
    for actual, expected in compared([np.float32([sizes, -sizes])], steps=name, operands=[0], results=[8]):
        np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=3e-45)
        assert_same_signs(actual, expected)


@pytest.mark.parametrize("name", BINARY)
def test_each_pair_of_edge_values(name):
    edges = np.float32([*EDGES, *-EDGES])
    program = {"steps": name, "operands": [1, 2], "results": [8]}
    for actual, expected in compared([ABSENT, edges[:, None], edges], **program):
        np.testing.assert_array_equal(actual, expected)
        if name not in ("Max", "Min"):  # Either zero is the larger one.
            assert_same_signs(actual, expected)


@pytest.mark.parametrize("seed", range(40))
def test_any_broadcast_with_any_sum(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 7, 16], random.integers(1, 6))
    shape[random.integers(len(shape))] = 0 if seed % 13 == 0 else random.choice([33, 530, 1100])
    narrow = [
        np.where(random.random(len(shape)) < 0.5, shape, 1)[random.integers(len(shape)) :] for _ in "ab"
    ]
    axes = [axis for axis in range(len(shape)) if random.random() < 0.5] or [0]
    inputs = [normal(0, *shape), ABSENT, ABSENT, normal(1, *narrow[0]), normal(2, *narrow[1])]
    program = {"steps": "Mul Constant Where Add Mul", "operands": [0, 3, bits_of(-2), 4, 8, 9, 10, 4, 11, 0]}
    for actual, expected in compared(inputs, **program, results=[8, 12, 11], sums=2, axes=axes):
        np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 2**22, 3), [1]), ((3, 2**22), [1]), ((2**20, 5, 2), [0, 2])]
)
def test_a_sum_of_millions_is_rounded_once(shape, axes):
    program = {"steps": "Identity", "operands": [0], "results": [8], "sums": 1, "axes": axes}
    for total, *_ in on_each_isa("Elementwise", fed(np.full(shape, 0.1, np.float32)), OUTPUTS, **program):
        assert (total == np.float32(0.1) * math.prod(shape[axis] for axis in axes)).all()


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({"X1": normal(0, 2)}, {}, r"X1 has shape \[2\], expected one that broadcasts with \[2, 3\]"),
        ({"X1": normal(0)}, {}, "X1 has rank 0, expected 1 to 8"),
        ({"X1": normal(0, 4, 2, 3)}, {}, r"X0 has shape \[2, 3\], expected \[4, 2, 3\]"),
        ({}, {"steps": "Plus"}, "a step is 'Plus', expected one of Constant,"),
        ({}, {"steps": "Add:relu"}, "expected no function after Add"),
        ({}, {"steps": "Activation:soft"}, "activation is 'soft'"),
        ({}, {"steps": "Neg"}, "operands has more numbers"),
        ({}, {"steps": "Where"}, "operands has fewer numbers"),
        ({}, {"steps": "Neg " * 65, "operands": [0] * 65}, "more than 64 steps"),
        ({}, {"steps": "Constant", "operands": [0]}, "reads no input"),
        ({}, {"operands": [0, 8]}, "operands holds 8, expected 0 to 7"),
        ({}, {"results": [1]}, "results holds 1, expected the value of a step"),
        ({}, {"results": [8] * 5}, "expected 1 to 4 values"),
        ({}, {"sums": 2, "axes": [0]}, "sums is 2"),
        ({}, {"sums": 1}, "sums and axes must be given together"),
        ({}, {"sums": 1, "axes": [2]}, "axes holds 2, expected 0 to 1"),
    ],
)
def test_bad_input(changes, attributes, message):
    feeds, program = fed(normal(0, 2, 3), normal(1, 3)), {"steps": "Add", "operands": [0, 1], "results": [8]}
    assert one_node.run("Elementwise", feeds, OUTPUTS, **program)[0].shape == (2, 3)
    assert_refuses("Elementwise", feeds, OUTPUTS, changes, message, **program | attributes)
