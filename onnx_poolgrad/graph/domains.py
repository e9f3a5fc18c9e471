"""The operator domains that we read and write, besides ONNX's own."""

DOMAIN = "onnx_poolgrad"
DOMAIN_VERSION = 1
PYTHON_DOMAIN = "onnx_poolgrad.python"
"""Our operators again, as the extensions target writes them: calls to functions that run Python."""
MICROSOFT = "com.microsoft"
BODY_ATTRIBUTE = "fallback_body"
"""Numbers a node's function, where a model has several for one operator. Kernels ignore it."""
