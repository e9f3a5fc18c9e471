"""Max pools over a masked X, whose masked windows hold nothing above the lowest finite number."""

import numpy as np

from tests.support.pooling import random_cases


def masked_cases(op_type, count):
    """Triples of a case, whether its model is to be symbolic, and its feeds."""
    rng = np.random.default_rng(0)
    for index, case in enumerate(random_cases(op_type, count, dtypes=(np.float32,), corners=False)):
        symbolic, filler = index % 4 < 2, -np.inf if index % 5 else np.finfo(np.float32).min
        feeds = case.feeds(symbolic)
        feeds["X"][rng.random(case.x_shape) < 0.9] = filler
        yield case, symbolic, feeds
