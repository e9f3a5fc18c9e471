"""What every pass needs from an onnx-ir graph: access, types and shapes, replacement and tidying."""
