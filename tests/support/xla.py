"""Runs a model on XLA, as a trainer's session would."""

import re

import numpy as np
import onnx

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.providers import place
from onnx_poolgrad.runtime.sessions import Session
from onnx_poolgrad.runtime.xla.runner import XlaRunner

TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2, "float32": 2e-4, "float64": 2e-6}


def run_on_xla(model, feeds):
    """All outputs of a ModelProto, by name and in order."""
    outputs = Session(load_model(model), feeds, place(1, ["xla"])).fetch({}, feeds)
    return {y.name: outputs[y.name] for y in model.graph.output}


def run_and_lower(model, feeds):
    """Also gives the program's StableHLO for a GPU."""
    texts, compile_ = [], XlaRunner._compile

    def noting(runner, arguments):
        texts.append(runner.lowered(arguments, "cuda")[0].as_text())
        return compile_(runner, arguments)

    XlaRunner._compile = noting
    try:
        return run_on_xla(model, feeds), *texts
    finally:
        XlaRunner._compile = compile_


def assert_fit_for_a_gpu(text, model):
    has_doubles = re.search(r"(elem_type|data_type|\bi): 11\b", str(model.graph))
    assert has_doubles or not re.search(r"[<x]f64>", text), "it has float64"
    assert not re.search("callback|infeed|outfeed|is_host_transfer", text), "it calls the host"


def with_constants(model, feeds):
    """A copy that stores these inputs."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for values in (copy.graph.input, copy.graph.initializer):
        for value in [value for value in values if value.name in feeds]:
            values.remove(value)
    copy.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in feeds.items()
    )
    return copy


def run_with_stored_sizes(model, feeds):
    """If a shape depends on the feeds, their integers are stored first."""
    try:
        results, text = run_and_lower(model, feeds)
    except UnsupportedError as refusal:
        assert "depends on the data" in str(refusal)
        integers = {name: x for name, x in feeds.items() if x.dtype.kind in "ib"}
        assert integers, refusal
        results, text = run_and_lower(with_constants(model, integers), feeds)
    assert_fit_for_a_gpu(text, model)
    return results


def assert_same(got, expected, tolerance=None):
    """Results by name. Floats may differ by a share of the largest, or of 0.01; integers not at all."""
    for name, y in expected.items():
        if isinstance(y, list):
            assert isinstance(got[name], list) and len(got[name]) == len(y), name
            assert_same(dict(enumerate(got[name])), dict(enumerate(y)), tolerance)
        elif y is None:
            assert got[name] is None, name
        else:
            assert (got[name].dtype, got[name].shape) == (y.dtype, y.shape), name
            share = (tolerance or TOLERANCES[y.dtype.name]) if y.dtype.name in TOLERANCES else 0
            ours, theirs = (x.astype(float) if "float" in y.dtype.name else x for x in (got[name], y))
            if share:
                scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.01)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * scale, err_msg=str(name))
            else:
                np.testing.assert_array_equal(ours, theirs, err_msg=str(name))
