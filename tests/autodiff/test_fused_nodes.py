"""onnxruntime's fused operators. Its own kernels are the judge, of the results and by finite differences."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError
from tests.autodiff.fused_cases import FUSED_CASES, GROUPED, HEADS, PROMPT, THREE, WEIGHTS, fused, grouped
from tests.support.gradients import assert_gradients_match, assert_slopes_match, gradients, with_open_batch
from tests.support.sessions import run_model


@pytest.mark.parametrize("example", FUSED_CASES, ids=str)
def test_fused_node_matches_its_kernel(example):
    model, feeds, rng = example.model(), example.feeds(np.float32), np.random.default_rng(0)
    outputs = run_model(model, feeds)
    seeds = {name: rng.standard_normal(y.shape, np.float32) for name, y in outputs.items()}
    step = pg.export_training_graph(with_open_batch(model), "none", wrt=example.wrt, target="standard")
    results = run_model(step, feeds | {f"{name}_grad": seed for name, seed in seeds.items()})
    for name, y in outputs.items():
        np.testing.assert_allclose(results[name], y, rtol=1e-4, atol=1e-5, err_msg=name)
    got = {name: results[f"{name}_grad"] for name in example.wrt}
    assert_slopes_match(model, feeds, seeds, got)
    # As for a Gradient node.
    assert_gradients_match(gradients(model, feeds, seeds, example.wrt), got)


@pytest.mark.parametrize("example", [case for case in FUSED_CASES if "Attention" in case.text], ids=str)
def test_attention_gets_the_native_kernel(example):
    """But for a softmax with a key more, which takes weight and has no value."""
    model, feeds, rng = example.model(), example.feeds(np.float32), np.random.default_rng(0)
    outputs = run_model(model, feeds)
    seeds = {name: rng.standard_normal(y.shape, np.float32) for name, y in outputs.items()}
    step = pg.export_training_graph(with_open_batch(model), "none", wrt=example.wrt)
    has_sink = "smooth_softmax" in example.text or "sink" in example.inputs
    assert any(node.op_type.endswith("AttentionGrad") for node in step.graph.node) != has_sink
    results = run_model(step, feeds | {f"{name}_grad": seed for name, seed in seeds.items()})
    assert_gradients_match({name: results[name] for name in outputs}, outputs)
    assert_slopes_match(model, feeds, seeds, {name: results[f"{name}_grad"] for name in example.wrt})


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (fused("y = @Attention<num_heads = 2, do_rotary = 1>(x, w, c)", **WEIGHTS), "attribute do_rotary"),
        (fused("y = @Attention<num_heads = 2, novel = 0>(x, w, c)", **WEIGHTS), "attribute novel"),
        (
            fused(
                'y = @MultiHeadAttention<num_heads = 2>(q, k, v, "", "", "", pk, pv)',
                **THREE,
                pk=HEADS,
                pv=HEADS,
            ),
            "only with present outputs",
        ),
        (
            grouped("", 'q, k, v, "", "", last, total, "", "", "", "", "", s', **GROUPED, **PROMPT, s=(1,)),
            "cache is quantised",
        ),
    ],
    ids=str,
)
def test_what_a_definition_does_not_read_is_refused(example, reason):
    with pytest.raises(UnsupportedError, match=reason):
        pg.export_training_graph(example.model(), "mse", wrt=example.wrt[0])
