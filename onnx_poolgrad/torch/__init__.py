"""Exports PyTorch modules for training."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from onnx_poolgrad.errors import needing_extra
from onnx_poolgrad.format.precision import PRECISION_KEY, checked_precision

if TYPE_CHECKING:
    import onnx
    import torch

__all__ = ["export_module", "translation_table"]


def export_module(
    module: torch.nn.Module,
    example: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    follow_eval: bool = True,
    plain_gradients: bool = False,
    precision: str | None = None,
    **options: Any,
) -> onnx.ModelProto:
    """Returns a module's forward model, and writes it to `path` if one is given. The module is left alone.

    `example` is an input, or a tuple of them. Each parameter keeps its name, and each layer its mode. The
    first axis of each input may have any size, unless `dynamic_shapes` says otherwise. That and the other
    `options`, such as `input_names`, are those of `torch.onnx.export`.

    With `follow_eval`, the model notes what the module does otherwise in `eval()`, for the inference model.
    `plain_gradients` accepts a `torch.autograd.Function` or a hook, and differentiates the forward code.
    The model notes a `precision`, as the default for its step graph.
    """
    from onnx_poolgrad.io.models import save_model, to_proto

    checked_precision(precision)
    with needing_extra("torch", "exporting from PyTorch"):
        from onnx_poolgrad.torch.exporting import export_model
    arguments = example if isinstance(example, tuple) else (example,)
    model = export_model(module, arguments, options, follow_eval, plain_gradients)
    if precision is not None:
        model.metadata_props[PRECISION_KEY] = precision
    if path is not None:
        save_model(model, path)
    return to_proto(model)


def translation_table() -> dict[Any, Callable[..., Any]]:
    """A new dict to pass as `torch.onnx.export(..., custom_translation_table=translation_table())`."""
    with needing_extra("torch", "exporting from PyTorch"):
        from onnx_poolgrad.torch.translations import build_table
    return build_table()
