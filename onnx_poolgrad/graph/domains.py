"""The operator domains that we read and write, besides ONNX's own."""

DOMAIN = "onnx_poolgrad"
DOMAIN_VERSION = 1
PYTHON_DOMAIN = "onnx_poolgrad.python"
"""Our operators again, as the extensions target writes them: calls to functions that run Python."""
CONTRIB_DOMAIN = "ai.onnx.contrib"
"""onnxruntime-extensions' operators."""
MICROSOFT = "com.microsoft"
BODY_ATTRIBUTE = "fallback_body"
"""Our nodes may have this attribute in files of format 1. Only the file's own functions read it."""
