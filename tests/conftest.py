import gc

import onnx_poolgrad  # noqa: F401  # Before any test imports onnxruntime, to turn its telemetry off.

# By default a fifth of the suite's time goes to looking for cycles among PyTorch's and the tests' objects.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()
