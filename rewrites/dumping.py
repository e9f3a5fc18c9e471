"""For debugging: with ONNX_POOLGRAD_DUMP=folder, the graph is written there after each pass."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir

from onnx_poolgrad.io.models import save_model
from onnx_poolgrad.io.safe_writing import write_errors


def dump(model: ir.Model, name: str) -> None:
    """Writes `<number>-<name>.onnx`. The numbers go on from those in the folder, so no file is replaced."""
    if not (setting := os.environ.get("ONNX_POOLGRAD_DUMP")):
        return
    with write_errors(folder := Path(setting)):
        folder.mkdir(parents=True, exist_ok=True)
        prefixes = [path.name.partition("-")[0] for path in folder.iterdir()]
    number = max((int(prefix) for prefix in prefixes if prefix.isdecimal()), default=0) + 1
    save_model(model, folder / f"{number:04}-{name}.onnx")
