"""Writes a bundle: the graphs that a trainer runs, and all else that the C trainer must know to run them."""

from onnx_poolgrad.trainer.bundling.folder import check_target, write_bundle

__all__ = ["check_target", "write_bundle"]
