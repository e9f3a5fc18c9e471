"""Reads numbers with a decimal point or a decimal comma, and refuses one that may have either."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.row_file import RowFile
from onnx_poolgrad.graph.known_values import Array

_OTHER = {".": ",", ",": "."}
_MARK_NAMES = {".": "point", ",": "comma"}
_NUMBER = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([ '\u2019{other}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, other in _OTHER.items()
}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WORDS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}
_WORDS |= dict.fromkeys(("", "?", "#n/a", "n/a", "na", "nan", "none", "null"), math.nan)


class Numbers:
    """The numbers in these columns. Each column has one decimal mark, which its first telling cell shows."""

    def __init__(self, file: TableFile, names: Sequence[str]) -> None:
        self._file, self._names = file, names
        self._marks: dict[str, str] = {}

    def read(self, column: Column, dtype: np.dtype[Any], may_lack: bool = False) -> Array:
        """With `may_lack`, a missing value becomes NaN."""
        values = self._parsed(column)
        with np.errstate(all="ignore"):
            typed = values.astype(dtype)
        is_fit = typed == values if dtype.kind in "biu" else np.isfinite(typed)
        if dtype.kind in "iu":
            is_fit &= abs(values) < 2**53  # Larger ones were rounded.
        if not (is_fit := is_fit | (may_lack & np.isnan(values))).all():
            index = int(is_fit.argmin())
            raise self._file.fault(column, index, f"is no {'number' if np.isnan(values[index]) else dtype}")
        return typed

    def _parsed(self, column: Column) -> Array:
        text = "\0".join(column.cells)
        marks = {mark for mark in _OTHER if mark in text}
        if marks:
            self._learn(column)
        mark = self._marks.get(column.name) or (self._borrowed(column) if marks else ".")
        if _OTHER[mark] not in marks and "_" not in text:  # Python would read 1_0 as 10.
            cells = column.cells if mark == "." else [cell.replace(",", ".") for cell in column.cells]
            with contextlib.suppress(ValueError):
                return np.array(cells, float)
        return np.array([self._number(column, index, mark) for index in range(len(column.cells))])

    def _number(self, column: Column, index: int, mark: str) -> float:
        text = _plain(column.cells[index])
        if text in _WORDS:
            return _WORDS[text]
        if _NUMBER[mark].fullmatch(text):
            with contextlib.suppress(ValueError):
                return float(re.sub(rf"[^\de+{mark}-]", "", text).replace(",", "."))
        elif _NUMBER[_OTHER[mark]].fullmatch(text) and len(text) > 1:
            fault = f"is no number with a decimal {_MARK_NAMES[mark]}, which the cells before it have"
            raise self._file.fault(column, index, fault)
        raise self._file.fault(column, index, "is no number")

    def _learn(self, column: Column) -> None:
        for cell in () if column.name in self._marks else column.cells:
            if ("." in cell or "," in cell) and len(text := _plain(cell)) > 1:
                fitting = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
                if len(fitting) == 1:
                    self._marks[column.name] = fitting[0]
                    return

    @functools.cached_property
    def _all_marks(self) -> set[str]:
        """Reads ahead through the whole file."""
        for chunk in self._file.chunks(self._names):
            for column in chunk.values():
                self._learn(column)
            if self._marks.keys() == chunk.keys():
                break
        return set(self._marks.values())

    def _borrowed(self, column: Column) -> str:
        """For cells such as 1,234, the rest of their column decides, or else the other columns."""
        doubtful = [index for index, cell in enumerate(column.cells) if _AMBIGUOUS.fullmatch(_plain(cell))]
        if not doubtful:
            return "."
        marks = self._all_marks or ({"."} if self._file.separator != ";" else set())
        if column.name in self._marks:
            return self._marks[column.name]
        for index in doubtful:
            cell = _plain(column.cells[index])
            # A comma groups thousands only beside decimal points, and a point only by its own column's word.
            if len(marks) != 1 or (cell[-4] not in marks and (cell[-4] == "." or not self._all_marks)):
                whole = cell[:-4] + cell[-3:]
                raise self._file.fault(
                    column,
                    index,
                    f"may be {whole} or a {_MARK_NAMES[cell[-4]]} and three decimals; save the column "
                    "without thousands separators, or with another number of decimals",
                )
        return next(iter(marks))


class NumberColumns:
    """Columns that make a matrix. `gaps` tells for each whether a value may be missing."""

    def __init__(self, columns: list[str], dtype: np.dtype[Any], gaps: Sequence[bool] = ()) -> None:
        self.columns, self._gaps = columns, gaps or [False] * len(columns)
        self._rows = RowFile(dtype if dtype.kind in "biuf" else np.dtype(np.float32), len(columns))
        self.read = self._rows.read

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> Array:
        pairs = zip(self.columns, self._gaps, strict=True)
        values = np.stack([numbers.read(chunk[name], self._rows.dtype, gap) for name, gap in pairs], 1)
        self._rows.extend(values)
        return values


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().lower().replace("\u2212", "-")
