"""What training changes, as a safetensors file."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

import safetensors
import safetensors.numpy

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io import bundle_files, files, safe_writing
from onnx_poolgrad.io.arrays import LazyArrays


def write_state(path: files.AnyPath, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    """Replaces the file at `path`, or else changes nothing."""
    target = safe_writing.check_writable(path)
    if safe_writing.is_stream(target):
        raise FileError(f"cannot write {path}: a state needs a regular file, not a pipe or a device")
    if target.name == bundle_files.STATE_FILE and (manifest := bundle_files.read_manifest(target.parent)):
        bundle_files.write_bundle_state(target, manifest, arrays, metadata)
        return
    with safe_writing.write_errors(target), safe_writing.temporary_beside(target) as temporary:
        try:
            # The library replaces the file that it is given, so permissions come from an empty one.
            with safe_writing.temporary_beside(target) as blank:
                with safe_writing.create_durably(blank, like=target):
                    safetensors.numpy.save_file(arrays, temporary, metadata)
                shutil.copymode(blank, temporary)
        except safetensors.SafetensorError as fault:
            raise FileError(f"cannot write {path}: {fault}") from fault
        safe_writing.sync(temporary)
        safe_writing.rename_durably(temporary, target)


class StateFile(LazyArrays):
    """Reads a tensor each time that it is asked for, and keeps none."""

    def __init__(self, path: files.AnyPath) -> None:
        self._path = files.as_path(path)
        with self._opened() as file:
            self._names = file.keys()
            self.metadata: dict[str, str] = file.metadata() or {}

    def __getitem__(self, name: str) -> Array:
        # Closing the file gives back the pages that were mapped for this tensor.
        with self._opened() as file:
            tensor: Array = file.get_tensor(name)
            return tensor

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with files.reading(self._path):
            try:
                with safetensors.safe_open(self._path, "numpy") as file:
                    yield file
            except (safetensors.SafetensorError, TypeError, AttributeError) as fault:
                raise FileError(f"{self._path} is not a whole state file from save_state: {fault}") from fault
