"""The passes that turn gradient nodes into something a runtime can run."""

from onnx_poolgrad.rewrites.driver import rewrite

__all__ = ["rewrite"]
