"""Where onnxruntime pools otherwise than ONNX describes, export follows onnxruntime or refuses."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import PoolGradWarning, UnsupportedError
from tests.autodiff.cases import case
from tests.support.gradients import assert_slopes_match
from tests.support.sessions import run_model


def pool(op, settings):
    return case(f"y = {op}<kernel_shape = [2], {settings}>(x)", x=(2, 2, 7))


def assert_trains_as_it_runs(model, feeds):
    y = run_model(model, feeds)["y"]
    seed = np.random.default_rng(0).standard_normal(y.shape, np.float32)
    results = run_model(pg.export_training_graph(model, "none", wrt="x"), feeds | {"y_grad": seed})
    np.testing.assert_allclose(results["y"], y, atol=1e-6)
    assert_slopes_match(model, feeds, {"y": seed}, {"x": results["x_grad"]})


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("op", ["AveragePool", "LpPool", "MaxPool"])
def test_valid_padding_rounds_up_with_ceil_mode(op, symbolic):
    example = pool(op, 'strides = [2], auto_pad = "VALID", ceil_mode = 1')
    assert_trains_as_it_runs(example.model(symbolic=symbolic), example.feeds(np.float32))


def test_a_stride_that_shifts_no_window():
    example = pool("AveragePool", 'strides = [4], auto_pad = "SAME_LOWER"')
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 2, 8), np.float32)}
    assert_trains_as_it_runs(example.model(symbolic=True), feeds)


@pytest.mark.parametrize("settings", ["dilations = [2]", "strides = [7]"])
def test_disputed_same_padding_is_refused_until_rewritten(settings):
    example = pool("AveragePool", f'{settings}, auto_pad = "SAME_UPPER"')
    with pytest.raises(UnsupportedError, match="explicit pads"):
        pg.export_training_graph(example.model(), "none", wrt="x")
    with pytest.warns(PoolGradWarning, match="as ONNX describes"):
        rewritten = pg.rewrite(example.model())
    assert_trains_as_it_runs(rewritten, example.feeds(np.float32))
