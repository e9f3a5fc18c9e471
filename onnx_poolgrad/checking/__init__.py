"""Runs a model on onnxruntime and on the reference evaluator, and measures how far they are apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.checking.comparison import Difference, compare
from onnx_poolgrad.errors import quietly
from onnx_poolgrad.io.models import ModelSource, load_model
from onnx_poolgrad.rewrites.backends.backend import Backend
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import read_in_place, rewrite_in_place
from onnx_poolgrad.runtime.opening import needs_rewrite

__all__ = ["Difference", "check_model", "check_rewrite"]


def check_model(source: ModelSource, given: Mapping[str, Any]) -> list[Difference]:
    """Checks a model as `create_session` would run it."""
    runnable, judged = load_model(source), load_model(source)
    if needs_rewrite(runnable):
        rewrite_in_place(runnable)
    with quietly():
        read_in_place(judged)
    return compare(runnable, judged, given)


def check_rewrite(
    source: ModelSource, rewritten: ir.Model, backend: Backend, options: RewriteOptions
) -> list[Difference]:
    """Checks a rewrite against the original's own gradient nodes."""
    runnable, judged = rewritten.clone(), load_model(source)
    with quietly():
        if backend.whole is not None:
            rewrite_in_place(runnable, backend.whole, dataclasses.replace(options, x_shapes={}))
        read_in_place(judged, dataclasses.replace(options, opset=None))
    return compare(runnable, judged, {})
