"""Pooling gradients for ONNX, and all it takes to train a convolutional net on stock onnxruntime."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_poolgrad.errors import PoolGradError, PoolGradWarning, UnsupportedError
from onnx_poolgrad.telemetry import disable_telemetry

disable_telemetry()

# Git without symbolic links, as on Windows, leaves a text file where the link to ../rewrites should be.
if Path(__file__).with_name("rewrites").is_file():
    __path__.append(str(Path(__file__).parents[1]))

if TYPE_CHECKING:
    from onnx_poolgrad import reference
    from onnx_poolgrad.autodiff import register_gradient
    from onnx_poolgrad.data.images.folder import ImageFolder
    from onnx_poolgrad.data.sources import hold_out
    from onnx_poolgrad.data.tables.table import Table
    from onnx_poolgrad.export.pipeline import export_training_graph
    from onnx_poolgrad.rewrites import rewrite
    from onnx_poolgrad.runtime.library import get_library_path
    from onnx_poolgrad.runtime.opening import create_session
    from onnx_poolgrad.trainer.trainer import Trainer

__all__ = [
    "ImageFolder",
    "PoolGradError",
    "PoolGradWarning",
    "Table",
    "Trainer",
    "UnsupportedError",
    "create_session",
    "export_training_graph",
    "get_library_path",
    "hold_out",
    "reference",
    "register_gradient",
    "rewrite",
]

# Imported on first use: onnx and onnxruntime take longer to load than `--help` may.
_HOMES = {
    "ImageFolder": "data.images.folder",
    "Table": "data.tables.table",
    "Trainer": "trainer.trainer",
    "create_session": "runtime.opening",
    "export_training_graph": "export.pipeline",
    "get_library_path": "runtime.library",
    "hold_out": "data.sources",
    "register_gradient": "autodiff",
    "rewrite": "rewrites",
}


def __getattr__(name: str) -> Any:
    if name in ("ort_training", "reference", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("onnx-poolgrad")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
