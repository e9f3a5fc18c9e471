"""The operators of ours that are written in JAX, on random attributes, against the NumPy reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from onnx_poolgrad import reference
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.precision import PRECISION_KEY
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.runtime.xla.ops import attention
from tests.custom_ops.judging import ABSENT, ACTIVATIONS, KEY, normal
from tests.support import pooling
from tests.support.sessions import run_model
from tests.support.single_node import model_of, node_model
from tests.support.xla import assert_fit_for_a_gpu, assert_same, run_and_lower, run_on_xla

slow = pytest.mark.slow


def seeds(count):
    return [pytest.param(seed, marks=slow if seed else ()) for seed in range(count)]


def check_pool(case):
    specials = (
        {"x_specials": (np.nan, -np.inf, np.inf), "dy_specials": (np.inf, np.nan)}
        if case.seed % 3 == 0
        else {}
    )
    model, feeds = case.model(), case.feeds(**specials)
    results, text = run_and_lower(model, feeds)
    with np.errstate(all="ignore"):
        pooling.assert_close(list(results.values()), case.expected(feeds), case)
    assert_fit_for_a_gpu(text, model)
    assert "scatter" not in text or case.op_type == "MaxPoolGradFromIndices"


@pytest.mark.parametrize("seed", seeds(3))
@pytest.mark.parametrize("op", pooling.OPS)
def test_pools(op, seed):
    for case in pooling.random_cases(op, 24 if seed else 2, seed, ranks=(2, 1, 3) if seed else (2,)):
        check_pool(case)


@slow
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("op", ["AveragePoolGrad", "MaxPoolGrad", "MaxPoolGradFromPositions"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [13, 13], "pads": [6] * 4},
        {
            "kernel_shape": [15, 9],
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [16, 0, 3, 20],
            "ceil_mode": 1,
        },
        {"kernel_shape": [20, 12], "strides": [20, 12]},
    ],
    ids=str,
)
def test_large_windows(op, window, last):
    for seed in (0, 1):
        check_pool(
            pooling.Case(
                op, (2, 20, 21, 3) if last else (2, 3, 20, 21), window | {"channels_last": last}, seed=seed
            )
        )


def check(op, inputs, tolerance=1e-5, **given):
    model, feeds = node_model(f"onnx_poolgrad::{op}", inputs, len(SCHEMAS[op].outputs), **given)
    expected = reference.FUNCTIONS[op](*inputs, **given)
    expected = expected if isinstance(expected, tuple) else (expected,)
    results, text = run_and_lower(model, feeds)
    assert_same(results, dict(zip(results, expected, strict=True)), tolerance)
    assert_fit_for_a_gpu(text, model)
    return expected


@pytest.mark.parametrize("ratio", [0.1, *(pytest.param(x, marks=slow) for x in (0.0, 1e-7, 0.5, 0.999))])
def test_dropout_draws_the_same_mask_bit_for_bit(ratio):
    for key in (KEY, np.int64([2**31 - 2] * 4), np.int64([0, 0, 0, 0])):
        check(
            "SeededDropout",
            [np.ones((3, 50, 701), np.float32), key, ABSENT],
            1e-6,
            ratio=float(np.float32(ratio)),
        )


@pytest.mark.parametrize("seed", seeds(16))
def test_pools_over_boxes(seed):
    rng, x, dy = np.random.default_rng(seed), np.round(2 * normal(seed, 2, 3, 9, 11)), normal(1, 5, 3, 2, 3)
    boxes, images = np.float32(rng.uniform(-6, 26, (5, 4))), rng.integers(2, size=5)
    boxes[1:] = np.sort(boxes[1:].reshape(4, 2, 2), 1).reshape(4, 4)
    if seed % 4 == 3:
        check("MaxRoiPoolGrad", [dy, x, np.float32(np.c_[images, boxes])], spatial_scale=0.5)
        forward = node_model("MaxRoiPool", [x, np.float32(np.c_[images, boxes])], pooled_shape=[2, 3])
    else:
        mapping = str(rng.choice(["half_pixel", "output_half_pixel"]))
        given = {"mode": "max" if seed % 4 == 2 else "avg", "sampling_ratio": int(rng.integers(3))}
        given |= {"coordinate_transformation_mode": mapping, "spatial_scale": 0.5}
        check("RoiAlignGrad", [dy, x := normal(seed, *x.shape), boxes, images], **given)
        forward = node_model("RoiAlign", [x, boxes, images], output_height=2, output_width=3, **given)
    assert_same(run_on_xla(*forward), run_model(*forward), 1e-5)


def attention_case(seed, is_plain=False):
    rng = np.random.default_rng(seed)

    def flag(chance=0.3):
        return int(rng.random() < chance)

    queries, keys = rng.choice([5, 8], 2)
    groups = int(rng.choice([1, 2, 4]))
    given = {"scale": 0.4, "causal": flag(), "time_first": flag(0.5), "plain_softmax": flag(0.15)}
    given |= {f"{side}_window_size": int(rng.integers(4)) for side in ("left", "right") if flag(0.2)}
    shapes = (2, 4, queries, 8), (2, groups, keys, 8), (2, groups, keys, 8 if is_plain else 6)
    heads = [normal(seed + i, *shape) for i, shape in enumerate(shapes)]
    heads = [x.swapaxes(1, 2).copy() if given["time_first"] else x for x in heads]
    mask, shape = ABSENT, [size if flag(0.7) else 1 for size in (2, 4, queries, keys)]
    if flag(0.7):
        fill = rng.choice([-np.inf, np.finfo(np.float32).min, -1e4, 0.5])
        mask = np.where(rng.random(shape) < 0.4, fill, 0).astype(np.float32)
    if not is_plain:
        given |= {"ratio": 0.25 * flag(), "softcap": 1.5 * flag(), "overwrites": flag()}
    inputs = [*heads, mask, KEY if given.get("ratio") else KEY[:0]]
    if is_plain or flag(0.5):
        return "FusedAttention", inputs, given
    bias = normal(seed, *(size if flag(0.7) else 1 for size in (2, 4, queries)), keys)
    return "BiasedAttention", [*inputs, bias], given | {"overwrites_bias": flag()}


def check_attention(op, inputs, given, tolerance, is_mixed=False):
    with np.errstate(all="ignore"):
        y, statistics = reference.FUNCTIONS[op](*inputs, **given)
        dy = normal(9, *y.shape)
        if is_mixed:  # Where a mask swallows a whole row's scores, the kernel gives the keys no gradient.
            is_flat = statistics[..., :1] < -1e30
            dy *= ~(is_flat.swapaxes(1, 2) if given["time_first"] else is_flat)
        gradients = reference.FUNCTIONS[op + "Grad"](dy, *inputs, y, statistics, **given)
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    expected = {f"d{i}": x for i, x in enumerate(gradients)}
    nodes = [
        helper.make_node(op, feeds, ["y", "s"], domain="onnx_poolgrad", **given),
        helper.make_node(op + "Grad", ["dy", *feeds, "y", "s"], expected, domain="onnx_poolgrad", **given),
    ]
    model = model_of(nodes, feeds | {"dy": dy}, ["y", *expected])
    helper.set_model_props(model, {PRECISION_KEY: "mixed" if is_mixed else "float32"})
    got = run_on_xla(model, feeds | {"dy": dy})
    # A row of NaN spoils the step on any back end, but not the same items of each gradient.
    assert_same(got, {"y": y} | ({} if np.isnan(y).any() else expected), tolerance)


@pytest.mark.parametrize("seed", seeds(60))
def test_attention(seed):
    op, inputs, given = attention_case(seed)
    check_attention(op, inputs, given, 2e-3 if (inputs[3] == -1e4).any() else 2e-5)


@pytest.mark.parametrize("seed", seeds(40))
def test_attention_by_a_fused_kernel(seed, monkeypatch):
    monkeypatch.setattr(attention, "KERNELS", {"cpu": "xla"})
    monkeypatch.setattr(attention, "_spelt_out", None)
    op, inputs, given = attention_case(seed, is_plain=True)
    inputs[:3] = (x.astype(ml_dtypes.bfloat16).astype(np.float32) for x in inputs[:3])
    check_attention(op, inputs, given, 4e-2, is_mixed=True)


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "mish" else slow) for x in ACTIVATIONS])
def test_activations_at_their_kinks_and_far_out(name):
    x = np.float32([0, -3, 3, 6, -0.5, 1e-3, 2, -20, 20, -200, 200, -1e4, 1e4])
    for part in (x[:9], x[9:]):
        for gate in (ABSENT, normal(1, len(part))):
            check("Activation", [part, gate], activation=name, alpha=0.7)
            check("ActivationGrad", [normal(2, len(part)), part, gate], activation=name, alpha=0.7)


def test_a_label_or_an_index_out_of_range_fails_the_run():
    logits, shares = normal(0, 3, 4), np.float32([1, 0, 0.5])
    check("CrossEntropy", [logits, np.int64([3, -100, 0]), shares])
    with pytest.raises(DataError, match="label outside 0 to 3"):
        run_on_xla(*node_model("onnx_poolgrad::CrossEntropy", [logits, np.int64([4, 0, 0]), shares], 2))
