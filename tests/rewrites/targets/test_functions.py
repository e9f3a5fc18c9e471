"""The functions that let a custom model run without the library."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning
from onnx_poolgrad.schemas import DOMAIN
from tests.support.corpus import Case as CorpusCase
from tests.support.graphs import parse
from tests.support.pooling import Case, assert_close
from tests.support.sessions import run_model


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


def test_nodes_share_a_function_only_if_attributes_and_types_agree():
    model = parse(
        """g (float[1, 2, 8] a, float[3, 1, 5] b, double[1, 2, 8] c) => (float[?, ?, ?] p, float[?, ?, ?] q,
                                                                     float[?, ?, ?] r, double[?, ?, ?] s) {
            p = onnx_poolgrad.AdaptiveAveragePool <output_size = [3]> (a)
            q = onnx_poolgrad.AdaptiveAveragePool <output_size = [3]> (b)
            r = onnx_poolgrad.AdaptiveAveragePool <output_size = [4]> (b)
            s = onnx_poolgrad.AdaptiveAveragePool <output_size = [3]> (c)
        }""",
        domains=[DOMAIN],
    )
    result = pg.rewrite(model)
    p, q, r, s = (node.overload for node in result.graph.node)
    assert p == q and len({p, r, s}) == len(result.functions) == 3

    rng = np.random.default_rng(0)
    feeds = {
        "a": rng.random((1, 2, 8), np.float32),
        "b": rng.random((3, 1, 5), np.float32),
        "c": rng.random((1, 2, 8)),
    }
    expected = pg.reference.evaluator(model).run(None, feeds)
    assert_close(list(run_model(result, feeds, library=False).values()), expected)


def test_a_node_with_no_standard_form_warns_and_runs_on_the_library():
    case = Case("MaxPoolGradFromIndices", (1, 2, 6), {}, pooled=(3,))
    with pytest.warns(PoolGradWarning, match="without the native library"):
        model = pg.rewrite(case.model(), opset=13)
    assert_close(list(run_model(model, case.feeds()).values()), case.expected(case.feeds()))
