"""Lets `torch.onnx.export` write the pooling that it otherwise gets wrong or refuses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_poolgrad.errors import UsageError

__all__ = ["translation_table"]


def translation_table() -> dict[Any, Callable[..., Any]]:
    """A new dict to pass as `torch.onnx.export(..., custom_translation_table=translation_table())`."""
    try:
        from onnx_poolgrad.torch.translations import build_table
    except ModuleNotFoundError as missing:
        raise UsageError(
            f"exporting from PyTorch needs {missing.name}; install onnx-poolgrad[torch]"
        ) from missing
    return build_table()
