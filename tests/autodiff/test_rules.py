"""Each rule, as onnxruntime runs it in float32, against float64 finite differences of the forward graph."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import onnx_poolgrad as pg
from onnx_poolgrad import reference
from onnx_poolgrad.autodiff.registry import RULES
from tests.autodiff.cases import CASES, IMAGE, case, parse_nodes
from tests.autodiff.fused_cases import FUSED_CASES
from tests.support.gradients import assert_gradients_match, assert_slopes_match, finite_differences, gradients
from tests.support.sessions import run_model

# The rules that cast or write constants, of those whose forward op onnxruntime has in all three types.
_TYPED = (
    "Pow",
    "Clip",
    "GroupNorm",
    "BatchNorm",
    "LayerNorm",
    "GlobalAverage",
    "ReduceMean<keep",
    "Negative",
)
OTHER_TYPES = [next(example for example in CASES if op in example.text) for op in _TYPED]


def expected_gradients(example):
    evaluator = reference.evaluator(example.model(np.float64, text=example.twin))

    def forward(feeds):
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    feeds, rng = example.feeds(), np.random.default_rng(0)
    seeds = {
        name: np.array(rng.standard_normal(np.shape(y)), np.float32) for name, y in forward(feeds).items()
    }
    return seeds, {name: finite_differences(forward, feeds, seeds, name) for name in example.wrt}


@pytest.mark.parametrize("example", CASES, ids=str)
def test_rule_matches_finite_differences(example):
    seeds, expected = expected_gradients(example)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), example.feeds(np.float32), seeds, example.wrt)
        assert_gradients_match(got, expected, tolerance=2e-5)


@pytest.mark.parametrize("example", OTHER_TYPES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 2e-2)])
def test_other_float_types(example, dtype, tolerance):
    seeds, expected = expected_gradients(example)
    seeds = {name: seed.astype(dtype) for name, seed in seeds.items()}
    got = gradients(example.model(dtype), example.feeds(dtype), seeds, example.wrt)
    assert {gradient.dtype for gradient in got.values()} == {np.dtype(dtype)}
    assert_gradients_match(got, expected, tolerance)


_CROP = 'coordinate_transformation_mode = "tf_crop_and_resize", mode = "linear", extrapolation_value = 3.0'
BY_KERNEL = [
    case(
        f'y = Resize<{_CROP}>(x, roi, "", n)',
        x=(1, 2, 4, 5),
        roi=np.array([0, 0, 0.2, 0.1, 1, 1, 0.7, 1.3]),
        n=[1, 2, 4, 7],
    ),
    *(
        case(
            f'y = Resize<keep_aspect_ratio_policy="{policy}", axes=[2, 3], mode="{mode}">(x, "", "", n)',
            x=(1, 2, 5, 7),
            n=n,
        )
        for policy, mode, n in (("not_larger", "linear", [4, 9]), ("not_smaller", "cubic", [7, 3]))
    ),
    case("y = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)", x=(2, 3)),
    case("y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", x=(2, 3), i=[2, 2, 0]),
    case('y, t = CausalConvWithState<activation = "silu">(x, w)', 27, x=(2, 3, 4), w=(3, 1, 2)),
    case(
        'y, t = LinearAttention<q_num_heads = 2, kv_num_heads = 1, update_rule = "linear">(q, k, v)',
        27,
        q=(2, 3, 4),
        k=(2, 3, 2),
        v=(2, 3, 2),
    ),
    case("y = Range(x, n, z)", low=0.9, high=1.0, x=(), n=np.array(4.3), z=()),
]


@pytest.mark.parametrize("example", BY_KERNEL, ids=str)
def test_rule_matches_the_slopes_of_onnxruntime(example):
    model, feeds = example.model(), example.feeds(np.float32)
    seeds = {"y": np.random.default_rng(0).standard_normal(run_model(model, feeds)["y"].shape, np.float32)}
    for symbolic in (False, True):
        assert_slopes_match(
            model, feeds, seeds, gradients(example.model(symbolic=symbolic), feeds, seeds, example.wrt)
        )


@pytest.mark.parametrize(
    ("example", "x", "expected"),
    [
        (case("y = CumProd(x, a)", 26, x=(4,), a=0), [2, 0, 3, 0], [1, 8, 0, 0]),
        (case("y = Det(x)", x=(2, 2)), [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (case('y = ScatterElements<reduction = "mul">(x, i, x)', x=(3,), i=[1, 1, 0]), [0, 2, 3], [7, 0, 1]),
        (case('y = ScatterElements<reduction = "max">(x, i, x)', x=(2,), i=[0, 0]), [1, 1], [2 / 3, 4 / 3]),
    ],
    ids=str,
)
def test_zeros_and_ties_by_hand(example, x, expected):
    feeds = {"x": np.float32(x)}
    seeds = {"y": np.ones_like(run_model(example.model(), feeds)["y"])}
    np.testing.assert_allclose(gradients(example.model(), feeds, seeds, ["x"])["x"], expected, atol=1e-6)


@pytest.mark.parametrize("op", ["Expm1", "Log1p"])
def test_a_newer_op_keeps_its_precision_near_zero_in_an_older_opset(op):
    x = np.float32([0, 1e-12, -3e-7, 1e-4, -0.4, 0.6, 20])
    model = pg.rewrite(case(f"y = {op}(x)", 29, x=x.shape).model(), opset=21)
    np.testing.assert_allclose(run_model(model, {"x": x})["y"], getattr(np, op.lower())(x), rtol=1e-6)


def test_swiglu_trains_though_onnxruntime_lacks_it():
    example = case("y = SwiGLU<alpha = 1.5>(x, z)", 28, x=(2, 3), z=(2, 3))
    feeds, step = example.feeds(np.float32), pg.export_training_graph(example.model(), "none", wrt=["x", "z"])
    x, z = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    (x * (1.5 * x).sigmoid() * z).sum().backward()
    results = run_model(step, {**feeds, "y_grad": np.ones((2, 3), np.float32)})
    assert_gradients_match(results, {"x_grad": x.grad.numpy(), "z_grad": z.grad.numpy()})


RECOGNISED = (
    *("Activation", "Normalization", "SeededDropout"),
    *("BiasedAttention", "FusedAttention", "GatheredProduct", "Rotation"),
)


def test_the_manual_lists_the_ops_with_a_rule():
    page = (Path(__file__).parents[2] / "docs/gradients.md").read_text(encoding="utf-8")
    table = page.partition("## Ops with a rule")[2].partition("|---|---|")[2].partition("\n\n")[0]
    listed, domains = (
        set(),
        {
            "onnxruntime's": "com.microsoft",
            "[our]": "onnx_poolgrad",
            "ai.onnx.ml's": "ai.onnx.ml",
        },
    )
    for row in table.strip().splitlines():
        for part in re.sub(r"\(.*?\)", "", row.split("|")[2]).split(";"):
            domain = domains.get(part.split()[0], "")
            listed |= {(domain, op) for op in re.findall(r"\b[A-Z]\w+", part)}
    # Export makes these from other nodes.
    inner = {
        ("com.microsoft", "BatchNormInternal"),
        *(("onnx_poolgrad", op) for op in ("LinearCrossEntropy", "QuantizedProduct", "Recurrence")),
        *(("onnx_poolgrad", op) for op in RECOGNISED),
    }
    assert listed == RULES.keys() - inner


def test_every_rule_has_a_case():
    covered = {(node.domain, node.op_type) for example in CASES for node in parse_nodes(example.text)}
    # The first has the definition of a training-mode BatchNormalization, and the others are tested below.
    apart = {("com.microsoft", "BatchNormInternal"), ("", "GridSample"), ("", "AffineGrid")}
    apart |= {("", "SwiGLU"), ("", "RoiAlign"), ("", "MaxRoiPool")}  # below, and in tests/operators
    apart |= {("onnx_poolgrad", op) for op in RECOGNISED}  # in test_recognition.py
    apart |= {("onnx_poolgrad", "LinearCrossEntropy")}  # in test_heads.py beside it
    apart |= {(node.domain, node.op_type) for example in FUSED_CASES for node in parse_nodes(example.text)}
    apart |= {("", "DFT"), ("", "STFT"), ("", "DeformConv")}  # in test_signals_and_sampling.py
    apart |= {(node.domain, node.op_type) for example in BY_KERNEL for node in parse_nodes(example.text)}
    # in test_recurrent.py and test_control_flow.py
    apart |= {key for key in RULES if re.search("RNN|GRU|LSTM|Recurrence|^If|Scan|Loop|^Sequence", key[1])}
    quantized = re.compile("[Qq]uantize|Integer|^Q[ALE]|NBits|Bnb4")  # in test_quantized.py
    assert {key for key in RULES.keys() - covered - apart if not quantized.search(key[1])} == set()


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize(
    ("x_shape", "grid_shape", "corners"), [(IMAGE, (2, 3, 2, 2), 0), ((1, 2, 2, 3, 4), (1, 2, 3, 2, 3), 1)]
)
def test_grid_sample_matches_pytorch(x_shape, grid_shape, corners, padding):
    text = f'y = GridSample<padding_mode = "{padding}", align_corners = {corners}>(x, grid)'
    example = case(text, low=-1.3, high=1.3, x=x_shape, grid=grid_shape)
    feeds = example.feeds(np.float32)
    x, grid = (torch.tensor(array, requires_grad=True) for array in feeds.values())
    y = torch.nn.functional.grid_sample(x, grid, padding_mode=padding, align_corners=bool(corners))
    dy = y.detach().cos()
    y.backward(dy)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), feeds, {"y": dy.numpy()}, example.wrt)
        assert_gradients_match(got, {"x": x.grad.numpy(), "grid": grid.grad.numpy()}, tolerance=2e-5)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize(("theta_shape", "size"), [((2, 2, 3), IMAGE), ((2, 3, 4), (2, 1, 2, 3, 4))])
def test_affine_grid_matches_pytorch(theta_shape, size, corners):
    example = case(f"y = AffineGrid<align_corners = {corners}>(x, size)", x=theta_shape, size=list(size))
    feeds = example.feeds(np.float32)
    theta = torch.tensor(feeds["x"], requires_grad=True)
    y = torch.nn.functional.affine_grid(theta, size, align_corners=bool(corners))
    dy = y.detach().cos()
    y.backward(dy)
    for symbolic in (False, True):
        got = gradients(example.model(symbolic=symbolic), feeds, {"y": dy.numpy()}, ["x"])
        assert_gradients_match(got, {"x": theta.grad.numpy()}, tolerance=2e-5)
