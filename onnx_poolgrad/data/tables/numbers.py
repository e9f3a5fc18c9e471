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
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.known_values import Array

_OTHER = {".": ",", ",": "."}
_MARK_NAMES = {".": "point", ",": "comma"}
_NUMBER = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([ '\u2019{other}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, other in _OTHER.items()
}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_UNTELLING = re.compile(rf"(?:(?>{_AMBIGUOUS.pattern}|[+-]?\d*)\0)*+")
"""Cells of which none shows the decimal mark, each followed by a NUL."""
_WORDS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}
_WORDS |= dict.fromkeys(("", "?", "#n/a", "n/a", "na", "nan", "none", "null"), math.nan)


class Numbers:
    """The numbers in these columns. Each column has one decimal mark, which its first telling cell shows."""

    def __init__(self, file: TableFile, names: Sequence[str]) -> None:
        self._file, self._names = file, names
        self._marks: dict[str, str] = {}
        self._ends: dict[str, tuple[float, float, int]] = {}
        """Of each column so far: its sum, its last number, and that one's row."""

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
        total = self._ends.get(column.name, (0.0,))[0] + (np.nansum(values) if may_lack else values.sum())
        self._ends[column.name] = total, values[-1], column.rows[-1]
        return typed

    def refuse_totals(self) -> None:
        """A spreadsheet's last row may hold the sums of the others."""
        ends = self._ends.values()
        rows = [
            row for total, last, row in ends if abs(last) > 1 and math.isclose(total, 2 * last, rel_tol=1e-4)
        ]
        if 2 * len(rows) > max(len(ends), 2):
            raise DataError(f"{self._file.where(rows[0])} holds the sums of the rows above it; remove it")

    def _parsed(self, column: Column) -> Array:
        if not isinstance(column.cells[0], str):
            return np.array(column.cells, float)
        text = "\0".join(column.cells)
        marks = {mark for mark in _OTHER if mark in text}
        if marks:
            self._learn(column)
        mark = self._marks.get(column.name) or self._borrowed(column, marks)
        if _OTHER[mark] not in marks and "_" not in text:  # Python would read 1_0 as 10.
            cells = column.cells
            if mark == "," or "" in cells:
                cells = [cell.replace(",", ".") or "nan" for cell in cells]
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
        has_sign = any(x == "%" or unicodedata.category(x) == "Sc" for x in text)
        hint = "; save the column as plain numbers, without a percent or currency sign" * has_sign
        raise self._file.fault(column, index, f"is no number{hint}")

    def _learn(self, column: Column) -> None:
        if column.name in self._marks or _UNTELLING.fullmatch("\0".join(column.cells) + "\0"):
            return
        for cell in column.cells:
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

    def _borrowed(self, column: Column, present: set[str]) -> str:
        """For cells such as 1,234, the rest of their column decides, or else the other columns."""
        decimal = "."
        for mark in sorted(present):
            cells = (_plain(cell) if mark in cell else "" for cell in column.cells)
            if (index := next((at for at, x in enumerate(cells) if _AMBIGUOUS.fullmatch(x)), None)) is None:
                continue
            shown = self._all_marks
            if column.name in self._marks:
                return self._marks[column.name]
            if shown in ({mark}, {"."}):  # Only its own column shows that a point groups thousands.
                (decimal,) = shown
            elif shown or mark == "," or self._file.separator == ";":
                raise self._file.fault(
                    column,
                    index,
                    f"may be {_plain(column.cells[index]).replace(mark, '')} or have three decimals; save "
                    "the column without thousands separators, or with another number of decimals",
                )
        return decimal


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
