"""The functions that let a custom model run without the library."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.opening import needs_rewrite
from tests.support.corpus import Case as CorpusCase
from tests.support.pooling import Case, assert_close, random_cases
from tests.support.sessions import run_model
from tests.support.several_nodes import side_by_side


@pytest.mark.parametrize(
    ("name", "kernels", "body_node"),
    [
        ("squeezenet_ceil", {"MaxPoolWithPositions", "MaxPoolGradFromPositions"}, "ScatterElements"),
        ("lenet_avg", {"AveragePoolGrad"}, "Resize"),
    ],
)
@pytest.mark.parametrize("library", [True, False])
def test_the_profile_shows_kernels_with_the_library_and_bodies_without(
    name, kernels, body_node, library, tmp_path
):
    case = CorpusCase(name)
    model = pg.rewrite(case.training)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
    if library:
        options.register_custom_ops_library(pg.get_library_path())
    session = ort.InferenceSession(model.SerializeToString(), options)
    outputs = session.run(None, case.feeds(model))

    case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = {event["args"].get("op_name") for event in events}
    assert ran & {*kernels, body_node} == (kernels if library else {body_node})


@pytest.mark.parametrize("last_type", [np.float32, np.float64])
def test_nodes_share_a_function_only_if_attributes_and_types_agree(last_type):
    first = Case("AdaptiveAveragePool", (1, 2, 8), {"output_size": [3]})
    others = [
        first.replace(x_shape=(3, 1, 5)),
        first.replace(attributes={"output_size": [4]}),
        first.replace(x_shape=(1, 2, 8, 3), attributes={"output_size": [3, 2]}, dtype=last_type),
    ]
    model, feeds, expected = side_by_side([first, *others])
    result = pg.rewrite(model)
    onnx.checker.check_model(result, full_check=True)
    overloads = [node.overload for node in result.graph.node]
    assert overloads[0] == overloads[1] and len(set(overloads)) == 3
    assert pg.rewrite(result) == result
    assert not needs_rewrite(load_model(result))

    assert_close(pg.reference.evaluator(result).run(None, feeds), expected)
    assert_close(pg.create_session(pg.rewrite(result, "extensions")).run(None, feeds), expected)
    for library in (False, True):
        assert_close(list(run_model(result, feeds, library).values()), expected)


def test_the_last_function_of_a_name_fails():
    """A runtime that ignores overloads takes it for every node, and would else run another node's body."""
    model, feeds, expected = side_by_side(random_cases("AveragePoolGrad", 3, dtypes=(np.float32,)))
    result = pg.rewrite(model)
    for node in result.graph.node:
        node.overload = result.functions[-1].overload
    with pytest.raises(Exception, match="register_the_library_or_upgrade"):
        run_model(result, feeds, library=False)
    assert_close(list(run_model(result, feeds, library=True).values()), expected)


def test_a_node_with_no_standard_form_warns_and_runs_on_the_library():
    case = Case("MaxPoolGradFromIndices", (1, 2, 6), {}, pooled=(3,))
    with pytest.warns(PoolGradWarning, match="without the native library"):
        model = pg.rewrite(case.model(), opset=13)
    assert_close(list(run_model(model, case.feeds()).values()), case.expected(case.feeds()))
