"""Opens onnxruntime sessions on our models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.nodes import model_nodes
from onnx_poolgrad.graph.preparation import is_too_new
from onnx_poolgrad.library import find_library
from onnx_poolgrad.model_io import ModelSource, load_model, session_source
from onnx_poolgrad.rewrites.driver import RewriteOptions, rewrite_in_place
from onnx_poolgrad.rewrites.support import blockers
from onnx_poolgrad.rewrites.targets import extensions
from onnx_poolgrad.schemas import DOMAIN

_HAS_EXTENSIONS = "onnx_poolgrad.has_extensions"


def create_session(
    model: ModelSource,
    options: onnxruntime.SessionOptions | None = None,
    *,
    providers: Sequence[Any] | None = None,
) -> onnxruntime.InferenceSession:
    """A plain InferenceSession on a ModelProto or a path, with whatever library the model needs registered.

    A model that stock onnxruntime could not load is first rewritten, in memory, for the custom target.
    """
    loaded = load_model(model)
    if needs_rewrite(loaded):
        rewrite_in_place(loaded, RewriteOptions())
    return open_session(loaded, options, providers)


def needs_rewrite(model: ir.Model) -> bool:
    return is_too_new(model) or (not extensions.uses_extensions(model) and bool(blockers(model)))


def open_session(
    model: ir.Model, options: onnxruntime.SessionOptions | None = None, providers: Sequence[Any] | None = None
) -> onnxruntime.InferenceSession:
    """A session on a model that needs no rewrite."""
    if options is None:
        options = onnxruntime.SessionOptions()
        # Otherwise onnxruntime warns once for each weight that is an input with a default.
        options.log_severity_level = 3
    if extensions.uses_extensions(model) and not _is_marked(options):
        extensions.register(options)
        options.add_session_config_entry(_HAS_EXTENSIONS, "1")
    if any(node.domain == DOMAIN for node in model_nodes(model)):
        _register_library(options)
    with session_source(model) as source:
        try:
            return onnxruntime.InferenceSession(source, options, list(providers or ["CPUExecutionProvider"]))
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelError(f"onnxruntime cannot load the model: {runtime_message(error)}") from error


def runtime_message(error: Exception) -> str:
    """onnxruntime's message, on one line and without its error code."""
    return " ".join(str(error).split(" : ", 3)[-1].split())


def _is_marked(options: onnxruntime.SessionOptions) -> bool:
    """Options that register onnxruntime-extensions twice open no session any more."""
    try:
        return bool(options.get_session_config_entry(_HAS_EXTENSIONS))
    except RuntimeError:
        return False


def _register_library(options: onnxruntime.SessionOptions) -> None:
    """Without the library our nodes still run, as the functions that they carry."""
    if (library := find_library()) is not None:
        options.register_custom_ops_library(str(library))
