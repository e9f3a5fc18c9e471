"""Outputs that may be folders: an inference model with its tokenizer, and an adapter for PEFT."""

from __future__ import annotations

import os
from pathlib import Path

from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.export.lora.files import adapter_paths
from onnx_poolgrad.export.model_folder import MODEL_FILE, check_folder
from onnx_poolgrad.io.safe_writing import check_folder_writable


def is_folder(path: str | None) -> bool:
    return bool(path) and (str(path).endswith(("/", os.sep)) or Path(str(path)).is_dir())


def model_file(path: str, tokenizer: str | None) -> str:
    """The file that an inference model is written to. A folder is checked."""
    if not is_folder(path):
        return path
    if tokenizer is None:
        raise UsageError(
            f"cannot write {path}: it is a directory; name a file, or give --tokenizer to fill it"
        )
    check_folder(path, tokenizer)
    return str(Path(path, MODEL_FILE))


def adapter_files(path: str) -> list[str]:
    if (files := adapter_paths(path)) != [Path(path)]:
        check_folder_writable(path)
    return list(map(str, files))


def claimable(file: str, output: str) -> str:
    """A folder that is yet to be made stands for its files."""
    return file if file == output or Path(output).is_dir() else str(Path(output))
