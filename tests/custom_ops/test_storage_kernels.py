"""The operators that keep tensors as bfloat16."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx_poolgrad as pg
from onnx_poolgrad.reference import FUNCTIONS
from tests.custom_ops import one_node
from tests.custom_ops.judging import ABSENT, assert_near, assert_refuses, assert_same_bits, normal
from tests.custom_ops.test_normalization_kernels import (
    EACH_KIND,
    GRADIENTS,
    OUTPUTS,
    backward_feeds,
    forward_feeds,
    parameters,
)
from tests.support import native

BFLOAT16 = ml_dtypes.bfloat16
KEEPING = [*OUTPUTS, "Kept"]


def run(op, feeds, outputs, isa, **attributes):
    """`isa` may also be "standard", for the node's standard form. Only values carry bfloat16 out."""
    if isa != "standard":
        session = one_node.session(op, feeds, outputs, 3, isa, **attributes)
    else:
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feeds.items()]
        node = helper.make_node(op, list(feeds), outputs, domain=one_node.DOMAIN, **attributes)
        results = [helper.make_tensor_value_info(name, TensorProto.UNDEFINED, None) for name in outputs]
        imports = [helper.make_opsetid("", 18), helper.make_opsetid(one_node.DOMAIN, 1)]
        model = helper.make_model(helper.make_graph([node], op, inputs, results), opset_imports=imports)
        session = native.session(pg.rewrite(model, "standard"))
    return native.run_with_values(session, feeds)


@pytest.mark.parametrize("isa", native.ISAS)
def test_every_bfloat16_and_all_that_lies_next_to_one(isa):
    lower_halves = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower_halves).view(np.float32).ravel()[:-3]
    narrow, done = run("Narrow", {"X": x}, ["Y", "Done"], isa)
    (wide,) = run("Widen", {"X": narrow, "After": done}, ["Y"], isa)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide, x.astype(BFLOAT16).astype(np.float32))
    assert done.shape == (0,)


@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "leaky_relu", "silu"])
@pytest.mark.parametrize(("over", "groups", "shape"), EACH_KIND, ids=str)
def test_a_norm_gives_the_same_results_and_a_near_gradient(over, groups, shape, activation):
    """X's mean is far above its deviation, and a sum comes before each kink."""
    x, dy, weights = normal(0, *shape) + 1000 * (over != "rms"), normal(1, *shape), parameters(shape[-1])
    has_kink = "relu" in activation
    feeds = forward_feeds(x, **weights, Addend=4 * normal(4, *shape) if has_kink else ABSENT)
    given = {"over": over, "groups": groups, "activation": activation, "alpha": 0.5}
    for isa in (*native.ISAS, "standard"):
        y, mean, inverse, _ = plain = run("Normalization", feeds, OUTPUTS, isa, **given)
        *results, kept = run("KeepingNormalization", feeds, KEEPING, isa, **given)
        assert_same_bits(results, plain)

        copying = feeds | {"X": kept, "given_inverse": inverse}
        assert_near(run("NormalizationFromKept", copying, OUTPUTS, isa, **given)[0], y, 2**-6)

        exact = backward_feeds(dy, x, **weights, mean=mean, inverse=inverse, Y=y if has_kink else ABSENT)
        rounded = backward_feeds(dy, kept, **weights, inverse=inverse)
        expected = FUNCTIONS["NormalizationGrad"](*exact.values(), with_sum=1, **given)
        results = run("NormalizationGradFromKept", rounded, GRADIENTS, isa, with_sum=1, **given)
        for result, judged in zip(results, expected, strict=True):
            assert_near(result, judged, 2**-6)
        if has_kink:
            np.testing.assert_array_equal(results[3], expected[3])
        near = FUNCTIONS["NormalizationGradFromKept"](*rounded.values(), with_sum=1, **given)
        for result, judged in zip(results, near, strict=True):
            assert_near(result, judged, 1e-5)


@pytest.mark.parametrize("isa", [*native.ISAS, "standard"])
@pytest.mark.parametrize("activation", ["none", "relu", "relu6"])
def test_what_is_kept_is_the_reference_to_the_bit(isa, activation):
    edges = np.float32([0, 1, -1, 2 - 2**-20, 1 - 2**-9, 1 + 2**-8, 1e-20, -1e30, 6, 6 - 2**-20])
    x = np.concatenate([edges, 5 * normal(0, 990)])[:, None].repeat(3, 1)
    feeds = forward_feeds(x, bias=np.float32([-9, 0, 9]), given_mean=0 * x[0], given_inverse=1 + 0 * x[0])
    kept = run("KeepingNormalization", feeds, KEEPING, isa, activation=activation)[4]
    assert_same_bits([kept], FUNCTIONS["KeepingNormalization"](*feeds.values(), activation=activation)[4:])


@pytest.mark.parametrize("isa", native.ISAS)
@pytest.mark.parametrize("activation", ["none", "relu"])
def test_what_is_not_finite_stays_so(isa, activation):
    x = np.uint32([[0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000]] * 9).view(np.float32)
    feeds = forward_feeds(x, given_mean=np.zeros(5, np.float32), given_inverse=np.ones(5, np.float32))
    kept = run("KeepingNormalization", feeds, KEEPING, isa, activation=activation)[4]
    assert (kept.view(np.uint16) & 0x7F80 == 0x7F80).all()


def test_bad_input():
    x, statistic = normal(0, 2, 6).astype(BFLOAT16), normal(1, 6)
    feeds = forward_feeds(x, given_inverse=statistic)
    for name, value in (("given_mean", statistic), ("given_inverse", ABSENT)):
        assert_refuses("NormalizationFromKept", feeds, OUTPUTS, {name: value}, f"{name} has shape")
    feeds = backward_feeds(dy := normal(2, 2, 6), x, inverse=statistic)
    assert_refuses("NormalizationGradFromKept", feeds, GRADIENTS, {"Y": dy}, "Y has shape")
