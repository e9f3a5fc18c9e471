"""Reads and writes FlatBuffers by a schema, which gives each table's fields in order, with their defaults.

A default also tells its field's kind: a NumPy scalar, a str, bytes or an array. A dict stands for another
table, and a list of one for a vector of such tables.
"""

from __future__ import annotations

import mmap
import struct
from typing import Any

import flatbuffers
import numpy as np

Buffer = bytes | mmap.mmap
Schema = dict[str, Any]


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


def serialize(schema: Schema, fields: dict[str, Any], identifier: bytes) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_add(builder, schema, fields), identifier)
    return bytes(builder.Output())


def _add(builder: flatbuffers.Builder, default: Any, value: Any) -> Any:
    """Returns the offset of what it has added, or a number as it is."""
    if isinstance(default, np.generic):
        return value
    if isinstance(default, str | bytes):
        return (builder.CreateString if isinstance(default, str) else builder.CreateByteVector)(value)
    if isinstance(default, np.ndarray):
        return builder.CreateNumpyVector(np.array(value, default.dtype))
    if isinstance(default, list):
        tables = [_add(builder, default[0], item) for item in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    items = {name: _add(builder, default[name], item) for name, item in value.items()}
    builder.StartObject(len(default))
    for name, item in items.items():
        kind = default[name].dtype.name.title() if isinstance(default[name], np.generic) else None
        getattr(builder, f"Prepend{kind or 'UOffsetTRelative'}")(item)
        builder.Slot(list(default).index(name))
    return builder.EndObject()
