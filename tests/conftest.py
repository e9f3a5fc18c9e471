import onnx_poolgrad  # noqa: F401  # Before any test imports onnxruntime, to turn its telemetry off.
