"""ONNX's own node tests on XLA, against the results that come with them."""

import collections
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnx_poolgrad.errors import UnsupportedError
from tests.support.xla import assert_same, run_on_xla, with_constants

pytestmark = pytest.mark.slow

# Their results are random, undefined beyond the type's range, or stored with four digits.
NOT_EXACT = re.compile(r"bernoulli|training_dropout|_to_U?INT[24]|dilations_large_count_include_pad")


def as_array(x):
    return (
        onnx.numpy_helper.to_array(x)
        if isinstance(x, onnx.TensorProto)
        else np.asarray(x)
        if isinstance(x, np.generic)
        else x
    )


def results_of(model, feeds):
    """Inputs that give a shape are stored: those after the first, or else all."""
    for count in (len(feeds), 1):
        try:
            return run_on_xla(with_constants(model, dict(list(feeds.items())[count:])), feeds)
        except UnsupportedError as refusal:
            if "depends on the data" not in str(refusal):
                raise
    return run_on_xla(with_constants(model, feeds), {})


def test_each_case_is_right_or_refused():
    right, refused, wrong = 0, collections.Counter(), []
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            graph, sides = case.model.graph, case.data_sets[0]
            feeds, expected = (
                {value.name: as_array(x) for value, x in zip(values, arrays, strict=True)}
                for values, arrays in zip((graph.input, graph.output), sides, strict=True)
            )
            are_numbers = all(isinstance(x, np.ndarray) and x.dtype.kind not in "OSU" for x in feeds.values())
            if "expanded" in case.name or NOT_EXACT.search(case.name) or not are_numbers:
                continue
            try:
                assert_same(results_of(case.model, feeds), expected)
                right += 1
            except UnsupportedError:
                refused[graph.node[0].op_type] += 1
            except Exception as fault:
                wrong.append(f"{case.name}: {' '.join(str(fault).split())[:200]}")
    print(right, "right; refused:", dict(refused))
    assert not wrong, "\n".join(wrong)
    assert right > 1200
