"""The forms written for other engines, judged on onnxruntime by the nodes that they replace."""

import numpy as np
import onnx
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.errors import UnsupportedError, UsageError
from tests.support.convolutions import random_convolutions
from tests.support.graphs import parse
from tests.support.pooling import Case, assert_close
from tests.support.sessions import open_session, run_model


@pytest.mark.parametrize("engine", ["openvino", "webgpu"])
def test_convolutions_keep_their_results(engine):
    changed = 0
    for model, feeds in random_convolutions(40):
        result = pg.rewrite(model, "standard", engine=engine)
        onnx.checker.check_model(result, full_check=True)
        assert_close(run_model(result, feeds)["y"], run_model(model, feeds)["y"], model.graph.node[0])
        assert pg.rewrite(result, "standard", engine=engine) == result
        changed += len(result.graph.node) > 1
    assert changed >= 8


@pytest.mark.parametrize("axes", [[], [1], [2, 0], [-1, 0, 1]])
def test_a_sum_over_axes_chosen_at_run_time(axes):
    model = parse(
        """g (float[N, 3, W] x, int64[A] axes) => (float[?, ?, ?] y) {
            y = ReduceSum <noop_with_empty_axes = 1> (x, axes)
        }"""
    )
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    y = run_model(
        pg.rewrite(model, "standard", engine="openvino"), {"x": x, "axes": np.array(axes, np.int64)}
    )["y"]
    assert_close(y, x.sum(tuple(axes), keepdims=True))


def test_dropout_drops_its_share_and_only_in_training():
    model = parse(
        """g (float[N] x, float ratio, bool training) => (float[N] y, bool[N] mask) {
            y, mask = Dropout <seed = 1> (x, ratio, training)
        }"""
    )
    result = pg.rewrite(model, "standard", engine="openvino")
    assert "Dropout" not in {node.op_type for node in result.graph.node}
    session, feeds = (
        open_session(result),
        {"x": np.full(10_000, 3, np.float32), "ratio": np.array(0.25, np.float32)},
    )
    y, mask = session.run(None, {**feeds, "training": np.array(True)})
    assert abs(mask.mean() - 0.75) < 0.02
    np.testing.assert_array_equal(y, 4 * mask)
    np.testing.assert_array_equal(session.run(["y"], {**feeds, "training": np.array(False)})[0], feeds["x"])


@pytest.mark.parametrize("engine", ["openvino", "webgpu"])
def test_float64_is_refused_by_name(engine):
    model = Case("AveragePoolGrad", (1, 1, 4), {"kernel_shape": [2]}, np.float64).model()
    with pytest.raises(UnsupportedError, match=f"pool.*{engine} does not compute in float64"):
        pg.rewrite(model, "standard", engine=engine)


@pytest.mark.parametrize("target", ["custom", "extensions"])
def test_only_the_standard_target_serves_other_engines(target):
    with pytest.raises(UsageError, match="standard"):
        pg.rewrite(
            Case("AdaptiveAveragePool", (1, 1, 4), {"output_size": [2]}).model(), target, engine="webgpu"
        )
