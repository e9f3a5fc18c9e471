"""Speed and memory, beside peers."""

import onnx_poolgrad  # noqa: F401  # Before any benchmark imports onnxruntime, to turn its telemetry off.
