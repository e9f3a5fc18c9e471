"""Offsets past 2^31: the end of a huge tensor must come out as it does alone."""

import math
import resource

import numpy as np
import pytest

from onnx_poolgrad.operators.registry import SCHEMAS
from tests.custom_ops import one_node
from tests.support import native
from tests.support.pooling import OPS, Case, assert_close

pytestmark = pytest.mark.slow

TUNED = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
# So wide a stride is never offered to the tuned kernels.
GENERAL = {"kernel_shape": [2, 2], "strides": [100, 300], "pads": [0] * 4}


@pytest.fixture(scope="module", autouse=True)
def report_peak_memory():
    yield
    print(f"\npeak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


def run(case, feeds):
    options = native.options(threads=2)
    options.enable_cpu_mem_arena = False
    return native.run(native.session(case.model(symbolic=True), session_options=options), feeds)


def assert_end_is_as_alone(small, axis):
    """Puts `small` at the end of a tensor that has 2^31 elements of zeros before it along `axis`."""
    copies = 2**31 // math.prod(small.x_shape) + 2
    x_shape = tuple(size * copies if i == axis else size for i, size in enumerate(small.x_shape))
    before = math.prod(x_shape) - math.prod(small.x_shape)
    assert before > 2**31

    def end(array):
        return np.split(array, [array.shape[axis] // copies * (copies - 1)], axis)[1]

    alone = small.feeds(symbolic=True, ties=False)
    feeds = {"x_shape": np.array(x_shape, np.int64)} if "x_shape" in alone else {}
    for name in alone.keys() - {"x_shape"}:
        shape = [size * copies if i == axis else size for i, size in enumerate(alone[name].shape)]
        feeds[name] = np.zeros(shape, alone[name].dtype)
        if name == "Positions":
            feeds[name][...] = 255
        if name == "Indices":
            starts = np.arange(1 - copies, 1).reshape(-1, 1, 1, 1) * math.prod(small.x_shape)
            feeds[name][...] = alone[name] + starts + before
        else:
            end(feeds[name])[...] = alone[name]

    expected = small.expected(alone)
    if small.op_type == "AdaptiveMaxPool":
        expected[1] += before
    outputs = run(small, feeds)
    assert_close([end(output) for output in outputs], expected, small)
    assert not np.split(outputs[0], copies, axis)[0].any(), "an offset wrapped round to the start"


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("op", OPS)
def test_the_last_image_of_a_huge_batch(op, channels_last):
    known = SCHEMAS[op].attributes
    x_shape = (1, 256, 256, 16) if channels_last else (1, 16, 256, 256)
    choices = [TUNED, GENERAL] if "kernel_shape" in known else [{"output_size": [7, 7]}]
    for choice in choices:
        attributes = {name: value for name, value in choice.items() if name in known}
        small = Case(op, x_shape, {**attributes, "channels_last": channels_last}, np.float16, (7, 7))
        assert_end_is_as_alone(small, axis=0)


@pytest.mark.parametrize("op", ["AveragePoolGrad", "MaxPoolWithPositions", "MaxPoolGradFromPositions"])
def test_the_end_of_a_huge_plane(op):
    small = Case(op, (1, 1, 2**20), {"kernel_shape": [16], "strides": [16]}, np.float32)
    assert_end_is_as_alone(small, axis=2)


@pytest.mark.parametrize(("group", "stride"), [(1, 1), (1, 2), (32, 1)])
def test_the_last_image_of_a_huge_convolution(group, stride):
    """Winograd, direct and depthwise. Untouched zeros take no memory, so only one result at a time does."""
    rng = np.random.default_rng(0)
    attributes = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [stride] * 2, "group": group}
    x = np.zeros((2**31 // (256 * 256 * 32) + 2, 256, 256, 32), np.float32)
    dy = np.zeros((len(x), 256 // stride, 256 // stride, 32), np.float32)
    w, nothing = rng.standard_normal((32, 32 // group, 3, 3), np.float32), np.zeros(0, np.float32)
    x[-1], dy[-1] = rng.standard_normal(x.shape[1:]), rng.standard_normal(dy.shape[1:])

    for op, outputs, feeds_of in [
        ("Convolution", ["Y"], lambda x, dy: {"X": x, "W": w, "Addend": nothing}),
        (
            "ConvolutionInputGrad",
            ["dX"],
            lambda x, dy: {"dY": dy, "W": w, "x_shape": np.array(x.shape), "Addend": nothing},
        ),
        ("ConvolutionWeightGrad", ["dW", "dB"], lambda x, dy: {"dY": dy, "X": x}),
    ]:
        alone = one_node.run(op, feeds_of(x[-1:], dy[-1:]), outputs, **attributes)[0]
        result = one_node.run(op, feeds_of(x, dy), outputs, threads=2, **attributes)[0]
        np.testing.assert_allclose(result[-len(alone) :], alone, rtol=0, atol=2e-5 * np.abs(alone).max())
        assert len(outputs) == 2 or not result[:2].any(), "an offset wrapped round to the start"
        del result
