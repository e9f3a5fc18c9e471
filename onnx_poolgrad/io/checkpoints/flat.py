"""Reads and writes FlatBuffers by a schema, which gives each table's fields in order, with their defaults.

A default also tells its field's kind: a NumPy scalar, a str, bytes or an array. A dict stands for another
table, and a list of one for a vector of such tables.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import flatbuffers
import numpy as np

Buffer = bytes | mmap.mmap
Schema = dict[str, Any]

_ALIGNMENT = 16


class Table:
    """The one to which the offset at `position` leads. A field past the end raises a ValueError."""

    def __init__(self, schema: Schema, data: Buffer, position: int = 0) -> None:
        self._schema, self._data = schema, data
        self._table = flatbuffers.table.Table(data, position + struct.unpack_from("<I", data, position)[0])

    def __getitem__(self, name: str) -> Any:
        """Bytes and arrays are views of the data, and a vector's tables come one at a time."""
        default, table, data = self._schema[name], self._table, self._data
        if not (offset := table.Offset(4 + 2 * list(self._schema).index(name))):
            return None if isinstance(default, dict) else () if isinstance(default, list) else default
        if isinstance(default, np.generic):
            return np.frombuffer(data, default.dtype, 1, table.Pos + offset)[0]
        if isinstance(default, dict):
            return Table(default, data, table.Pos + offset)
        start, length = table.Vector(offset), table.VectorLen(offset)
        if isinstance(default, list):
            return (Table(default[0], data, start + 4 * index) for index in range(length))
        items = np.frombuffer(data, getattr(default, "dtype", np.uint8), length, start)
        return items.tobytes().decode() if isinstance(default, str) else items


class Blob(NamedTuple):
    """Stands for bytes that are not in memory."""

    size: int
    write: Callable[[BinaryIO], None]


def write(schema: Schema, fields: dict[str, Any], identifier: bytes, file: BinaryIO) -> None:
    """A builder would hold all the blobs, so they follow its buffer, whose offsets are set to lead there."""
    builder, blobs = flatbuffers.Builder(), dict[int, Blob]()
    builder.Finish(_add(builder, schema, fields, blobs), identifier)
    head = bytearray(builder.Output())
    end, gaps = len(head), []
    for from_end, blob in blobs.items():
        gaps.append(-(end + 4) % _ALIGNMENT)
        field = len(head) - from_end
        struct.pack_into("<I", head, field, end + gaps[-1] - field)
        end += gaps[-1] + 4 + blob.size
    file.write(head)
    for gap, blob in zip(gaps, blobs.values(), strict=True):
        file.write(bytes(gap) + struct.pack("<I", blob.size))
        blob.write(file)


def _add(builder: flatbuffers.Builder, default: Any, value: Any, blobs: dict[int, Blob]) -> Any:
    """Returns the offset of what it has added, or a number as it is. Notes where the `blobs` belong."""
    if isinstance(default, np.generic):
        return value
    if isinstance(default, str | bytes):
        return builder.CreateString("" if isinstance(value, Blob) else value)
    if isinstance(default, np.ndarray):
        return builder.CreateNumpyVector(np.array(value, default.dtype))
    if isinstance(default, list):
        tables = [_add(builder, default[0], item, blobs) for item in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    items = {name: _add(builder, default[name], item, blobs) for name, item in value.items()}
    builder.StartObject(len(default))
    for name, item in items.items():
        kind = default[name].dtype.name.title() if isinstance(default[name], np.generic) else None
        getattr(builder, f"Prepend{kind or 'UOffsetTRelative'}")(item)
        if isinstance(value[name], Blob):
            blobs[builder.Offset()] = value[name]
        builder.Slot(list(default).index(name))
    return builder.EndObject()
