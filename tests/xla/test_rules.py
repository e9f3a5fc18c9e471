"""Each gradient rule on XLA, forward and backward, against the CPU. tests/autodiff judges the CPU's."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import onnx_poolgrad as pg
from onnx_poolgrad.format.precision import PRECISION_KEY
from tests.autodiff.cases import CASES
from tests.autodiff.fused_cases import FUSED_CASES
from tests.autodiff.test_half_precision import has_type
from tests.autodiff.test_rules import BY_KERNEL
from tests.support.gradients import backward_model, with_open_batch
from tests.support.sessions import run_model
from tests.support.small_nets import net, normal
from tests.support.xla import assert_same, run_with_stored_sizes

BFLOAT16 = ml_dtypes.bfloat16
UNSIZED = ("Unique(", "Range(x")
QUICK = ("Resize<", "Pad<", "GatherND", "LRN", "ConvTranspose<", "TopK", "SequenceAt")
SIZED = [example for example in (*CASES, *BY_KERNEL) if not any(op in example.text for op in UNSIZED)]


def some_quick(examples):
    quick = {id(next((each for each in examples if op in each.text), None)) for op in QUICK}
    return [pytest.param(x, marks=() if id(x) in quick else pytest.mark.slow, id=str(x)) for x in examples]


def with_seeds(example, feeds):
    model, rng = example.model(), np.random.default_rng(0)
    for node in (x for x in model.graph.node if x.op_type == "AdaptiveMaxPool" and len(x.output) == 1):
        node.output.append("indices")  # The kernel has no optional output.
    outputs = run_model(pg.rewrite(model), feeds)
    return feeds | {
        f"d/{name}": rng.standard_normal(y.shape, np.float32)
        for name, y in outputs.items()
        if y.dtype.kind == "f"
    }


def both_passes(example, model, target="custom"):
    return pg.rewrite(backward_model(model, example.wrt), target)


@pytest.mark.parametrize("example", some_quick(SIZED))
def test_rule_follows_the_cpu(example):
    feeds = with_seeds(example, example.feeds(np.float32))
    for symbolic, target in (
        (False, "custom" if "ai.onnx.ml" in example.text else "standard"),
        (True, "custom"),
    ):
        model = both_passes(example, example.model(symbolic=symbolic), target)
        assert_same(run_with_stored_sizes(model, feeds), run_model(model, feeds), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("example", FUSED_CASES, ids=str)
def test_fused_node_follows_its_kernel(example):
    model, feeds = with_open_batch(example.model()), example.feeds(np.float32)
    assert_same(run_with_stored_sizes(model, feeds), run_model(model, feeds), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tail",
    ['ScatterElements<axis = 3, reduction = "max">(h, i, t)', "Max(t, h)", "ReduceMin(t, last)"],
)
def test_a_winner_is_found_though_its_norm_is_computed_again(tail):
    forward = net(
        "(float[3, 3, 6, 6] x) => (float[3, 40, 6, 6] y)",
        f"h = Conv(x, w) t = InstanceNormalization(h, s, c) e = {tail} y = Add(e, h)",
        w=(40, 3, 1, 1),
        s=(40,),
        c=(40,),
        i=np.random.default_rng(0).integers(3, size=(3, 40, 6, 6)),
        last=[3],
    )
    forward.opset_import[0].version = 18
    step, feeds = (
        pg.export_training_graph(forward, "mse"),
        {"x": normal(3, 3, 6, 6), "target": normal(3, 40, 6, 6)},
    )
    assert_same(run_with_stored_sizes(step, feeds), run_model(step, feeds))


def rounded(feeds, dtype):
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}


@pytest.mark.slow
@pytest.mark.parametrize("example", SIZED, ids=str)
def test_in_mixed_precision_any_input_may_be_held_in_bfloat16(example):
    narrow = rounded(with_seeds(example, example.feeds(np.float32)), BFLOAT16)
    model, feeds = both_passes(example, example.model()), rounded_back(narrow)
    expected = run_model(model, feeds)
    helper.set_model_props(model, {PRECISION_KEY: "mixed"})
    some = {name: narrow[name] for name in list(narrow)[::2]}
    for held in (narrow, some):
        assert_same(run_with_stored_sizes(model, feeds | held), expected, 4e-2)


def rounded_back(feeds):
    return {name: x.astype(np.float32) if "float" in x.dtype.name else x for name, x in feeds.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 2e-5), (np.float16, 2e-2), (BFLOAT16, 1e-1)])
@pytest.mark.parametrize("part", range(20))
def test_other_float_types(part, dtype, tolerance):
    for example in (x for x in SIZED[: -len(BY_KERNEL)][part::20] if has_type(x, dtype)):
        print(example)
        typed = rounded(with_seeds(example, example.feeds(np.float32)), dtype)
        got = run_with_stored_sizes(both_passes(example, example.model(dtype)), typed)
        assert {y.dtype for name, y in got.items() if name.startswith("g/")} <= {np.dtype(dtype)}
        expected = run_model(both_passes(example, example.model()), rounded_back(typed))
        assert_same(rounded_back(got), expected, tolerance)
