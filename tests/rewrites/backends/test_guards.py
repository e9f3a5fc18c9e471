"""Bad inputs fail on every target, and the session goes on working."""

import numpy as np
import pytest

import onnx_poolgrad as pg
from tests.support.pooling import Case, assert_close
from tests.support.sessions import open_session

WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 0, 0, 0]}
X_SHAPE = (2, 3, 5, 8)
GRADIENTS = {
    "AveragePoolGrad": Case("AveragePoolGrad", X_SHAPE, WINDOW),
    "MaxPoolGrad": Case("MaxPoolGrad", X_SHAPE, WINDOW),
    "MaxPoolGradFromPositions": Case("MaxPoolGradFromPositions", X_SHAPE, WINDOW),
    "MaxPoolGradFromIndices": Case("MaxPoolGradFromIndices", X_SHAPE, {}, pooled=(3, 4)),
    "AdaptiveAveragePoolGrad": Case("AdaptiveAveragePoolGrad", X_SHAPE, {}, pooled=(3, 4)),
}
TARGETS = ["standard", "custom", "extensions"]


def assert_refused(case, target, symbolic, changes, complaint):
    model, feeds = pg.rewrite(case.model(symbolic), target), case.feeds(symbolic)
    session = pg.create_session(model) if target == "extensions" else open_session(model, library=False)
    for change in changes:
        with pytest.raises(Exception, match="Python_kernel_failed" if target == "extensions" else complaint):
            session.run(None, {**feeds, **change(feeds)})
    assert_close(session.run(None, feeds), case.expected(feeds), case)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", GRADIENTS)
def test_dy_that_does_not_fit(op, target):
    # Each of these would broadcast or reshape in silence.
    shapes = [
        (1, 3, 3, 4),
        (3, 2, 3, 4),
        *([] if op.startswith("Adaptive") else [(2, 3, 4, 3), (2, 3, 1, 4)]),
    ]
    changes = [lambda feeds, shape=shape: {"dY": np.ones(shape, np.float32)} for shape in shapes]
    assert_refused(GRADIENTS[op], target, True, changes, "dY_does_not_fit_X")


def with_first(name, value):
    def change(feeds):
        array = feeds[name].copy()
        array.flat[0] = value
        return {name: array}

    return change


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_index_out_of_range(target, symbolic):
    changes = [with_first("Indices", index) for index in (-1, np.prod(X_SHAPE), 2**32, -(2**32))]
    assert_refused(GRADIENTS["MaxPoolGradFromIndices"], target, symbolic, changes, "index_out_of_range")


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_position_past_the_window_or_in_padding(target, symbolic):
    changes = [with_first("Positions", position) for position in (4, 6, 254, 0)]
    assert_refused(GRADIENTS["MaxPoolGradFromPositions"], target, symbolic, changes, "position_out_of_range")


def test_a_misfit_of_static_shapes_is_found_while_rewriting():
    model = GRADIENTS["AveragePoolGrad"].model()
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 2
    with pytest.raises(
        pg.PoolGradError, match=r"'pool'.*dY has shape \[2, 3, 2, 4\], expected \[2, 3, 3, 4\]"
    ):
        pg.rewrite(model, "standard")
