"""Data in .npz files, and in folders of .npy files."""

from __future__ import annotations

import contextlib
import copy
import zipfile
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

import numpy as np

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.file_kinds import HEAD_BYTES, recognise
from onnx_poolgrad.io.files import AnyPath, as_path, reading, visible_entries


class LazyArrays(Mapping[str, Array]):
    """Knows its names without reading an array, which Mapping's own `in` would do."""

    _names: Collection[str]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names


class ArrayFile(LazyArrays):
    """An .npz file whose arrays are inflated one by one, when asked for. Nothing is ever unpickled."""

    def __init__(self, path: AnyPath) -> None:
        self.path = as_path(path)
        self._kept: dict[str, Array] | None = None
        with reading(self.path) as file:
            kind = recognise(file.read(HEAD_BYTES))
        if kind not in ("a NumPy .npz archive", "a zip archive"):
            cause = f": it is {kind}" if kind else ""
            raise FileError(f"{self.path} is not an .npz file{cause}; write one with numpy.savez")
        with self._archive() as archive:
            if stray := [name for name in archive.namelist() if not name.endswith(".npy")]:
                raise FileError(f"its member {stray[0]!r} is not an array")
            self._names = dict.fromkeys(name.removesuffix(".npy") for name in archive.namelist())

    def __getitem__(self, name: str) -> Array:
        kept = {} if self._kept is None else self._kept
        if name not in kept:
            kept[name] = self._inflate(name)
        return kept[name]

    def keeping_arrays(self) -> ArrayFile:
        """The same file, for several readers to share each array."""
        file = copy.copy(self)
        file._kept = {}
        return file

    def _inflate(self, name: str) -> Array:
        self.outline(name)
        with self._member(name) as member:
            try:
                array: Array = np.lib.format.read_array(member, allow_pickle=False)
            except MemoryError as fault:
                raise FileError(f"the array {name!r} does not fit in memory") from fault
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def outline(self, name: str) -> Array:
        """An array of the same type and shape, from the header alone. It takes no memory."""
        if name not in self._names:
            raise KeyError(name)
        with self._member(name) as member:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            if dtype.hasobject:
                raise FileError(f"{name!r} holds pickled Python objects, which are never loaded")
            return np.broadcast_to(np.zeros((), dtype.newbyteorder("=")), shape)

    @contextlib.contextmanager
    def _member(self, name: str) -> Iterator[IO[bytes]]:
        with self._archive() as archive, archive.open(f"{name}.npy") as member:
            yield member

    @contextlib.contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        with reading(self.path) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            except FileError as fault:
                raise FileError(f"cannot read {self.path}: {fault}") from fault
            except Exception as fault:  # zipfile, its codecs and NumPy's header parser share no narrower base
                raise FileError(f"cannot read {self.path}: it is truncated or damaged ({fault})") from fault


class ArrayFolder(LazyArrays):
    """A folder with an .npy file for each name. An array is mapped when asked for, and never unpickled."""

    def __init__(self, path: AnyPath) -> None:
        entries = visible_entries(as_path(path))
        self.files = {entry.stem: entry for entry in entries if entry.suffix.lower() == ".npy"}
        self._names = self.files
        self.derived: dict[object, Array] = {}
        """What readers have computed from the files, kept for their next visit."""

    def __getitem__(self, name: str) -> Array:
        path = self.files[name]
        with reading(path):
            try:
                return np.asarray(np.lib.format.open_memmap(path, mode="r"))
            except OSError:
                raise
            except Exception as fault:  # NumPy's header parser has no narrower base
                raise FileError(
                    f"cannot read {path}: it is truncated, or no array of numbers from numpy.save ({fault})"
                ) from fault


def outline_of(data: Mapping[str, Any], name: str) -> Any:
    """What tells an item's type and shape at the least cost."""
    return data.outline(name) if isinstance(data, ArrayFile) else data[name]
