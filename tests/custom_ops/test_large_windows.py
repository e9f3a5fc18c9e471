"""Large stride-1 maxima, whose gradient goes one axis at a time only if the positions allow it."""

import numpy as np
import pytest

from onnx_poolgrad.reference import FUNCTIONS
from tests.support import native
from tests.support.pooling import Case, assert_close


@pytest.mark.parametrize("isa", native.ISAS)
@pytest.mark.parametrize("foreign_share", [0, 0.001, 0.5])
@pytest.mark.parametrize(
    ("x_shape", "kernel_shape", "pads"),
    [
        ((2, 9, 20, 20), [5, 5], [2, 2, 2, 2]),
        ((1, 2, 150, 67), [4, 7], [3, 1, 0, 5]),
        ((3, 5, 6, 9), [15, 17], [7, 8, 7, 8]),
    ],
)
def test_positions_need_not_come_from_one_forward_pass(x_shape, kernel_shape, pads, foreign_share, isa):
    attributes = {"kernel_shape": kernel_shape, "pads": pads}
    case = Case("MaxPoolGradFromPositions", x_shape, attributes, np.dtype(np.float32))
    random = np.random.default_rng(0)
    own, foreign = (
        FUNCTIONS["MaxPoolWithPositions"](random.random(x_shape), **attributes)[1] for _ in range(2)
    )
    positions = np.where(random.random(x_shape) < foreign_share, foreign, own)
    feeds = {**case.feeds(symbolic=True), "Positions": positions}
    assert_close(native.run_case(case, feeds, threads=2, isa=isa), case.expected(feeds), case)
