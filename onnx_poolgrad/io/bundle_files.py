"""The files of a bundle: its manifest, its frozen weights, and a state whose tensors keep their places."""

from __future__ import annotations

import hashlib
import json
import math
import struct
import types
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import onnx_ir as ir

from onnx_poolgrad.errors import FileError
from onnx_poolgrad.format.keys import SCALARS_KEY
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io import safe_writing
from onnx_poolgrad.io.models.external import append_tensor, write_tensor
from onnx_poolgrad.io.models.tensors import Tensor, description_of

FORMAT = 1
MANIFEST_FILE, STATE_FILE, FROZEN_FILE = "manifest.json", "state.safetensors", "frozen.data"
CHECKSUM_KEY = "onnx_poolgrad.checksum"

Entry = dict[str, Any]

_SPARE_HEADER_BYTES, _ALIGNMENT, _CHUNK_BYTES = 2**14, 64, 2**20
_SAFETENSORS_TYPES = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U"}


class FrozenFile:
    """Holds each tensor once, however many graphs take it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def add(self, tensor: Tensor) -> int:
        """Returns its offset."""
        digest = hashlib.sha256()
        write_tensor(tensor, cast(BinaryIO, types.SimpleNamespace(write=digest.update)))
        if (key := digest.digest()) not in self._offsets:
            self._offsets[key] = append_tensor(tensor, self._file)
        return self._offsets[key]

    def reference(self, tensor: Tensor) -> ir.ExternalTensor:
        return ir.ExternalTensor(FROZEN_FILE, self.add(tensor), tensor.nbytes, **description_of(tensor))


def summary_of(path: Path) -> Entry:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
        return {"bytes": file.tell(), "checksum": checksum}


def write_manifest(folder: Path, contents: Entry) -> None:
    """On one line, so that no tool changes its line ends."""
    checked = f'"contents":{json.dumps(contents, separators=(",", ":"), allow_nan=False)}}}'.encode()
    (folder / MANIFEST_FILE).write_bytes(
        b'{"format":%d,"checksum":%d,' % (FORMAT, zlib.crc32(checked)) + checked
    )


def read_manifest(folder: Path) -> Entry | None:
    """None unless the folder is a bundle of this format."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        contents: Entry = manifest["contents"]
        return contents if manifest["format"] == FORMAT and "header_bytes" in contents["facts"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def state_header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> Entry:
    """That of a safetensors file with the manifest's tensors in their order."""
    header: Entry = {"__metadata__": dict(metadata)}
    offset = 0
    for entry in entries:
        dtype = ir.DataType(entry["type"])
        kind = _SAFETENSORS_TYPES.get(dtype.numpy().name.rstrip("0123456789"))
        span = [offset, offset := offset + math.prod(entry["dims"]) * dtype.bitwidth // 8]
        name = f"{kind}{dtype.bitwidth}" if kind else "BOOL"
        header[entry["name"]] = {"dtype": name, "shape": entry["dims"], "data_offsets": span}
    return header


def room_for(header: Entry) -> int:
    """Where the tensors begin. The header may grow without moving them."""
    return (len(json.dumps(header)) + _SPARE_HEADER_BYTES) // _ALIGNMENT * _ALIGNMENT


def write_bundle_state(
    path: Path, contents: Entry, arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> None:
    """In the layout that the bundle's model refers to, which the safetensors library could not keep."""
    entries = [x for x in contents["state"] if x["name"] in arrays or x["role"] != "accumulator"]
    kinds = {name: (ir.DataType.from_numpy(x.dtype), list(x.shape)) for name, x in arrays.items()}
    tensors = [ir.Tensor(arrays[name]) for entry in entries if (name := entry["name"]) in arrays]
    checksum = zlib.crc32(metadata[SCALARS_KEY].encode())
    for tensor in tensors:
        checksum = zlib.crc32(tensor.tobytes(), checksum)
    header = json.dumps(state_header(entries, {**metadata, CHECKSUM_KEY: str(checksum)})).encode()
    length = contents["facts"]["header_bytes"] - struct.calcsize("<Q")
    if kinds != {entry["name"]: (entry["type"], entry["dims"]) for entry in entries} or len(header) > length:
        raise FileError(f"cannot write {path}: it belongs to the bundle of another graph; make a new bundle")
    with safe_writing.atomic_write(path) as file:
        file.write(struct.pack("<Q", length) + header.ljust(length))
        for tensor in tensors:
            write_tensor(tensor, file)
