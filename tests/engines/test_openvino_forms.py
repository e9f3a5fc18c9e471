"""What only OpenVINO needs."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support import pooling
from tests.support.corpus import Case
from tests.support.graphs import parse

pytestmark = pytest.mark.slow

FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}


@pytest.fixture(scope="module")
def core():
    import openvino

    return openvino.Core()


def test_dropout_draws_a_new_mask_each_step(core):
    model = parse(
        """g (float[4000] x) => (float[4000] y) <float ratio = {0.25}, bool training = {1}> {
            y = Dropout (x, ratio, training)
        }"""
    )
    written = pg.rewrite(model, "standard", engine="openvino").SerializeToString()
    step = core.compile_model(core.read_model(written), "CPU", FLOAT32)
    first, second = (step([np.ones(4000, np.float32)])[0] != 0 for _ in range(2))
    assert abs(first.mean() - 0.75) < 0.04
    assert abs((first & second).mean() - 0.75**2) < 0.04


@pytest.mark.parametrize(
    "case",
    [
        pooling.Case("MaxPoolWithPositions", (1, 2, 4000, 4402), {"kernel_shape": [2, 2], "strides": [2, 2]}),
        pooling.Case("MaxPoolGrad", (1, 2, 4000, 4402), {"kernel_shape": [2, 2], "strides": [2, 2]}),
        pooling.Case("MaxPoolGradFromIndices", (1, 2, 4096, 4096), {}, pooled=(3, 3)),
    ],
    ids=lambda case: case.op_type,
)
def test_indices_that_float32_cannot_hold(core, case):
    feeds = case.feeds()
    if "Indices" in feeds:
        feeds["Indices"].flat[-1] = np.prod(case.x_shape) - 1
    written = pg.rewrite(case.model(), "standard", engine="openvino").SerializeToString()
    results = core.compile_model(core.read_model(written), "CPU", FLOAT32)(feeds)
    pooling.assert_close(list(results.to_tuple()), case.expected(feeds), case)


def test_a_file_for_the_default_engine_runs_once_its_shapes_are_fixed(core):
    case = Case("resnet_bn")
    model = pg.rewrite(case.training, "standard")
    feeds, read = case.feeds(model), core.read_model(model.SerializeToString())
    read.reshape({name: list(array.shape) for name, array in feeds.items()})
    results = core.compile_model(read, "CPU", FLOAT32)(feeds)
    case.assert_matches({output.name: results[index] for index, output in enumerate(model.graph.output)})
