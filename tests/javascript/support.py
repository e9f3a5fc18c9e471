"""What the tests of the JavaScript package share."""

import numpy as np

OPEN = "const trainer = await Trainer.create(path);"


def assert_close(got, expected, tolerance=2e-5):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(
            got[name], expected[name].astype(float), tolerance, tolerance, err_msg=name
        )
