"""Pooling with two or three channels last, which goes by way of planes."""

import itertools

import numpy as np
import pytest

from tests.custom_ops.test_kernels import SPECIALS, any_case, check
from tests.support.pooling import OPS


@pytest.mark.parametrize("window_class", ["2x2/2", "3x3/2 padded", "5x5/1 padded"])
@pytest.mark.parametrize("op", OPS)
def test_colour_images(op, window_class):
    for channels, dtype in itertools.product((2, 3), (np.float32, np.float16)):
        check(any_case(op, window_class, (3, 13, 23, channels), (3, 4), dtype, 1), **SPECIALS)
