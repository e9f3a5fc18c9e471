"""The passes that turn gradient nodes into something a runtime can run."""

from onnx_poolgrad.rewrites.pipeline import rewrite

__all__ = ["rewrite"]
