"""Columns of numbers and categories as a graph's inputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.fingerprints import row_fingerprints
from onnx_poolgrad.data.names import Names
from onnx_poolgrad.data.preparing import categories, imputes
from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.numbers import NumberColumns, Numbers
from onnx_poolgrad.data.text.token_file import TokenFile
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.known_values import Array

_CELLS_AT_ONCE = 2**16


class _StringColumns:
    def __init__(self, file: TableFile, columns: list[str], known: set[str]) -> None:
        self.columns, self._file, self._known = columns, file, sorted(known)
        self._names, self._texts = Names(self._known), {name: TokenFile() for name in columns}

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        for name, texts in self._texts.items():
            column = chunk[name]
            codes = {cell: self._spelt(column, cell) for cell in dict.fromkeys(column.cells)}
            texts.extend([codes[cell] for cell in column.cells])

    def _spelt(self, column: Column, cell: str) -> list[int]:
        """An encoder would take `Red` for another category than its `red`."""
        if (place := self._names.find(cell)) is None and not cell.strip():
            raise self._file.fault(column, column.cells.index(cell), "")
        return list(map(ord, cell.strip() if place is None else self._known[place]))

    def read(self, indices: Array) -> Array:
        columns = [texts.read(indices) for texts in self._texts.values()]
        return np.array([["".join(map(chr, codes.tolist())) for codes in x] for x in columns], object).T


class Features:
    def __init__(self, file: TableFile, layout: DataFormat, shares: Mapping[str, list[str]]) -> None:
        self._layout, self._count = layout, 0
        self.columns = [name for columns in shares.values() for name in columns]
        self.numeric: list[str] = []
        self._inputs: dict[str, NumberColumns | _StringColumns] = {}
        values = named_values(layout.objective.model.graph)
        for name, columns in shares.items():
            value = values.get(name)  # The net may not read it at all.
            if layout.types[name].kind in "OSU":
                self._inputs[name] = _StringColumns(file, columns, categories(value) if value else {""})
            else:
                gaps = [value is None or imputes(value, place) for place in range(len(columns))]
                self._inputs[name] = NumberColumns(columns, layout.types[name], gaps)
                self.numeric += columns

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        self._count += len(chunk[self.columns[0]].rows)
        for columns in self._inputs.values():
            columns.add(chunk, numbers)

    def read(self, indices: Array) -> Arrays:
        return {name: shaped(self._layout, name, x.read(indices)) for name, x in self._inputs.items()}

    @functools.cached_property
    def fingerprints(self) -> Array:
        """As those of the same samples in arrays."""
        pieces = np.array_split(np.arange(self._count), 1 + self._count * len(self.columns) // _CELLS_AT_ONCE)
        return np.concatenate([row_fingerprints(self._layout, self.read(x)) for x in pieces if len(x)])


def shaped(layout: DataFormat, name: str, rows: Array) -> Array:
    """A matrix in the shape of the input."""
    dims = layout.dims[name] or [None, None]
    return rows.reshape(len(rows), *(size if isinstance(size, int) else -1 for size in dims[1:]))
