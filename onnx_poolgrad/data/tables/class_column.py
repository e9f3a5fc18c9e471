"""A column that names a class in each row."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping

import numpy as np

from onnx_poolgrad.data.classes import check_count, kept_classes
from onnx_poolgrad.data.names import Names, folded, tidy
from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.row_file import RowFile
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.known_values import Array

_NO_CLASS = ("", "#n/a", "n/a", "na", "nan", "null")


class ClassColumn:
    """`outputs` counts the net's classes. The `known` keep their places, and `ignored` is none."""

    def __init__(
        self, file: TableFile, name: str, outputs: int | None, known: list[str], ignored: int | None
    ) -> None:
        self._file, self.name = file, name
        self._outputs, self._known, self._ignored = outputs, known, ignored
        self._codes: dict[str, int] = {}
        self._first_rows: dict[str, int] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._rows = RowFile(np.dtype(np.int32), 1)

    def add(self, chunk: Mapping[str, Column]) -> None:
        column = chunk[self.name]
        names = {cell: tidy(cell) for cell in set(column.cells)}
        cells = [names[cell] for cell in column.cells]
        if "" in cells and "" not in self._known:
            raise self._file.fault(column, cells.index(""), "")
        for row, name in zip(column.rows, cells, strict=True):
            if name not in self._codes:
                self._codes[name], self._first_rows[name] = len(self._codes), row
        self._counts.update(cells)
        self._rows.extend(np.array([self._codes[name] for name in cells]))

    def finish(self, may_change: bool) -> None:
        """Settles `classes`. Unless they `may_change`, the known ones must serve."""
        is_ignored = str(self._ignored) not in self._known
        found = [
            x for x, _ in self._counts.most_common() if not is_ignored or folded(x) != str(self._ignored)
        ]
        self.classes = kept_classes(found, self._known, self._outputs, may_change, self._where)
        self.classes = self.classes or self._new_classes(found)
        places = Names(self.classes)
        self._places = np.array([-1 if (at := places.find(x)) is None else at for x in self._codes])

    def read(self, indices: Array) -> Array:
        """The classes' places, and -1 for the ignored label."""
        places: Array = self._places[self._rows.read(indices)]
        return places

    def _where(self, name: str) -> str:
        return self._file.where(self._first_rows[name], self.name)

    def _new_classes(self, found: list[str]) -> list[str]:
        """`found` has the commonest first, whose spelling wins."""
        spellings = {folded(name): name for name in reversed(found)}
        numbers = [str(place) for place in range(self._outputs or len(spellings))]
        if spellings.keys() <= set(numbers):
            return [name if (name := spellings.get(x, x)).isalpha() else x for x in numbers]
        names = found if len(found) == self._outputs else [x for x in found if spellings[folded(x)] == x]
        where = f"the column {self.name!r} of {self._file.path}"
        if len(names) == 1:
            raise DataError(f"{where} has only one class, {names[0]!r}")
        odd = next((name for name in names if folded(name) in _NO_CLASS), names[-1])
        names = sorted(names)
        with contextlib.suppress(ValueError):
            names = sorted(names, key=float)
        check_count(where, names, self._outputs, f", or mend a stray one, as {odd!r} in {self._where(odd)}")
        return names
