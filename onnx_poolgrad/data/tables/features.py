"""Columns of numbers and categories as a graph's inputs."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.fingerprints import row_fingerprints
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.preparing import categories, imputes
from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.numbers import NumberColumns, Numbers
from onnx_poolgrad.data.text.token_file import TokenFile
from onnx_poolgrad.errors import some_names
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.known_values import Array

_CELLS_AT_ONCE = 2**16


class _StringColumns:
    """`values` are the inputs that take each column."""

    def __init__(self, file: TableFile, values: Mapping[str, ir.Value]) -> None:
        self._file, self.columns, self._rows = file, list(values), TokenFile()
        self._categories = [categories(value) for value in values.values()]
        self._names = [Names(known) for known, _ in self._categories]

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        columns = (self._spelt(chunk[name], place) for place, name in enumerate(self.columns))
        self._rows.extend([list(json.dumps(row).encode()) for row in zip(*columns, strict=True)])

    def _spelt(self, column: Column, place: int) -> list[str]:
        """An encoder would take `Red` for another category than its `red`."""
        (known, takes_others), spelt = self._categories[place], {}
        for cell in dict.fromkeys(column.cells):
            if (found := self._names[place].find(cell)) is None and not (takes_others and cell.strip()):
                fault = f"is none of the model's categories, {some_names(known)}"
                raise self._file.fault(column, column.cells.index(cell), fault)
            spelt[cell] = cell.strip() if found is None else known[found]
        return [spelt[cell] for cell in column.cells]

    def read(self, indices: Array) -> Array:
        return np.array([json.loads(bytes(row.tolist())) for row in self._rows.read(indices)], object)


class Features:
    """`shares` are each input's columns. Inputs of one type share a file, since there may be hundreds."""

    def __init__(self, file: TableFile, layout: DataFormat, shares: Mapping[str, list[str]]) -> None:
        self._layout, self._count = layout, 0
        self.columns = [name for columns in shares.values() for name in columns]
        self.numeric: list[str] = []
        self._places: dict[str, slice] = {}
        values = named_values(layout.objective.model.graph)
        groups: dict[np.dtype[Any], dict[str, tuple[ir.Value, int]]] = {}
        for name, columns in shares.items():
            group = groups.setdefault(layout.types[name], {})
            self._places[name] = slice(len(group), len(group) + len(columns))
            value = values.get(name) or ir.Value()  # The net may not read it at all.
            group |= {column: (value, place) for place, column in enumerate(columns)}
        self._groups: dict[np.dtype[Any], NumberColumns | _StringColumns] = {}
        for dtype, group in groups.items():
            if dtype.kind == "O":
                self._groups[dtype] = _StringColumns(file, {name: x for name, (x, _) in group.items()})
            else:
                self._groups[dtype] = NumberColumns(list(group), dtype, [imputes(*x) for x in group.values()])
                self.numeric += group

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        self._count += len(chunk[self.columns[0]].rows)
        for group in self._groups.values():
            group.add(chunk, numbers)

    def read(self, indices: Array) -> Arrays:
        layout, rows = self._layout, {dtype: group.read(indices) for dtype, group in self._groups.items()}
        return {
            name: shaped(layout, name, rows[layout.types[name]][:, at]) for name, at in self._places.items()
        }

    @functools.cached_property
    def fingerprints(self) -> Array:
        """As those of the same samples in arrays."""
        pieces = np.array_split(np.arange(self._count), 1 + self._count * len(self.columns) // _CELLS_AT_ONCE)
        return np.concatenate([row_fingerprints(self._layout, self.read(x)) for x in pieces if len(x)])


def shaped(layout: DataFormat, name: str, rows: Array) -> Array:
    """A matrix in the shape of the input."""
    dims = layout.dims[name] or [None, None]
    return rows.reshape(len(rows), *(size if isinstance(size, int) else -1 for size in dims[1:]))
