"""Each rule, as onnxruntime runs it in float32, against float64 finite differences of the forward graph."""

import numpy as np
import pytest

from onnx_poolgrad import reference
from onnx_poolgrad.autodiff.registry import RULES
from tests.autodiff.cases import CASES, parse_nodes
from tests.support.gradients import assert_gradients_match, finite_differences, gradients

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
OTHER_TYPES = [next(case for case in CASES if op in case.text) for op in _TYPED]


def expected_gradients(case):
    evaluator = reference.evaluator(case.model(np.float64, text=case.twin))

    def forward(feeds):
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    feeds, rng = case.feeds(), np.random.default_rng(0)
    seeds = {
        name: np.array(rng.standard_normal(np.shape(y)), np.float32) for name, y in forward(feeds).items()
    }
    return seeds, {name: finite_differences(forward, feeds, seeds, name) for name in case.wrt}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rule_matches_finite_differences(case):
    seeds, expected = expected_gradients(case)
    for symbolic in (False, True):
        got = gradients(case.model(symbolic=symbolic), case.feeds(np.float32), seeds, case.wrt)
        assert_gradients_match(got, expected, tolerance=2e-5)


@pytest.mark.parametrize("case", OTHER_TYPES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float16, 2e-2)])
def test_other_float_types(case, dtype, tolerance):
    seeds, expected = expected_gradients(case)
    seeds = {name: seed.astype(dtype) for name, seed in seeds.items()}
    got = gradients(case.model(dtype), case.feeds(dtype), seeds, case.wrt)
    assert {gradient.dtype for gradient in got.values()} == {np.dtype(dtype)}
    assert_gradients_match(got, expected, tolerance)


def test_every_rule_has_a_case():
    covered = {(node.domain, node.op_type) for case in CASES for node in parse_nodes(case.text)}
    # The driver makes this one from a training-mode BatchNormalization.
    assert RULES.keys() - covered == {("com.microsoft", "BatchNormInternal")}
