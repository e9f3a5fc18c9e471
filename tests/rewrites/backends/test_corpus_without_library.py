"""The real training graphs on onnxruntime with no native library."""

import onnx
import pytest

import onnx_poolgrad as pg
from tests.support.corpus import SOUND_CASES, Case
from tests.support.sessions import run_model

pytestmark = pytest.mark.filterwarnings("ignore:repaired input")


@pytest.mark.parametrize("name", SOUND_CASES)
def test_matches_the_truth(name):
    case = Case(name)
    model = pg.rewrite(case.training, "standard")
    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""]
    case.assert_matches(run_model(model, case.feeds(model), library=False))


@pytest.mark.parametrize("name", SOUND_CASES)
def test_fallbacks_and_python_kernels_match_the_truth(name):
    case = Case(name)
    model = pg.rewrite(case.training)
    case.assert_matches(run_model(model, case.feeds(model), library=False))
    outputs = pg.create_session(pg.rewrite(model, "extensions")).run(None, case.feeds(model))
    case.assert_matches(dict(zip((output.name for output in model.graph.output), outputs, strict=True)))


@pytest.mark.parametrize("options", [{"engine": "webgpu"}, {"engine": "openvino"}, {"opset": 13}], ids=str)
@pytest.mark.parametrize("name", ["cnn3d", "resnet_dynamic_hw", "squeezenet_ceil"])
def test_other_forms_match_and_settle_at_once(name, options):
    case = Case(name)
    model = pg.rewrite(case.training, "standard", **options)
    case.assert_matches(run_model(model, case.feeds(model), library=False))
    assert pg.rewrite(model, "standard", **options) == model
