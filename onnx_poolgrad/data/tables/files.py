"""Reads a table's cells as text, a few rows at a time.

DuckDB does not read the CSV files: it drops the rows after an unclosed quote, and cannot name a row.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import csv
import glob
import io
import itertools
import json
import operator
import re
import statistics
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx_poolgrad.data.names import Names, folded, letters, tidy
from onnx_poolgrad.errors import DataError, FileError, needing_extra, some_names
from onnx_poolgrad.io.files import reading

Row = tuple[int, Sequence[Any]]
"""Its number and its cells."""

_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
NOT_DELIMITED = (*_JSON, *_PARQUET, *_WORKBOOKS)
_READ_PARQUET = "read_parquet(?, hive_partitioning=false)"
_NUMBER_TYPES = ("BIGINT", "DOUBLE", "FLOAT", "INTEGER")
_SEPARATORS = ",;\t|"
_FIRST_ROWS = 100
"""The header is among these."""
_TELLING_NAMES = 8
"""So many of a wide table's names are enough to find it."""
_CELLS_AT_ONCE, _LEAST_ROWS_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**15, 32, 512
_LONGEST_CELL = 2**24
_AS_WRITTEN = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
"""Numbers stay text, as in a CSV file."""
_PAIRS = json.JSONDecoder(object_pairs_hook=list, parse_int=float)


class Column(NamedTuple):
    """Some of its cells."""

    name: str
    rows: Sequence[int]
    cells: Sequence[Any]
    """Text, or else a Parquet file's numbers, with None for one that is missing."""


def is_table_name(path: Path) -> bool:
    return path.suffix.lower() in (*_DELIMITED, *NOT_DELIMITED)


def open_table(path: Path, wanted: Sequence[str]) -> TableFile:
    """The names of `wanted` columns tell the header from a title."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        raise FileError(f"cannot read {path}: it is a workbook; save the sheet as CSV in UTF-8")
    if suffix in _PARQUET:
        return _Parquet(path)
    return _Json(path) if suffix in _JSON else _Delimited(path, wanted)


def json_rows(path: Path) -> Iterator[str] | None:
    """Each row of a Parquet file or of one JSON array, as JSON. None for any other file."""
    sql = f"SELECT to_json(t) FROM {_READ_PARQUET} t"
    if path.suffix.lower() not in _PARQUET:
        with reading(path) as file:
            if not file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                return None
        sql = "FROM read_json_objects(?, format='array')"
    return (text or "null" for (text,) in _query(path, sql))


class TableFile(abc.ABC):
    path: Path
    columns: list[str]
    separator = ""
    has_order = True
    """Whether the columns have one order."""
    _unit = "row"

    @abc.abstractmethod
    def _rows(self, places: Sequence[int], numeric: Container[str]) -> Iterator[Row]:
        """The cells of these columns. One that is missing is empty."""

    def chunks(self, names: Sequence[str], numeric: Container[str] = ()) -> Iterator[dict[str, Column]]:
        """Only the `numeric` columns may come as other than text."""
        places = {name: place for place, name in enumerate(self.columns)}
        rows = self._rows([places[name] for name in names], numeric)
        size = min(_MOST_ROWS_AT_ONCE, max(_LEAST_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(names)))
        while some := list(itertools.islice(rows, size)):
            numbers, cells = zip(*some, strict=True)
            columns = zip(names, zip(*cells, strict=True), strict=True)
            yield {name: Column(name, numbers, column) for name, column in columns}

    def where(self, row: int, column: str | None = None) -> str:
        return f"{self.path}, {self._unit} {row}" + ("" if column is None else f", column {column!r}")

    def fault(self, column: Column, index: int, what: str) -> DataError:
        """About one cell."""
        cell = "" if column.cells[index] is None else str(column.cells[index]).strip()
        shown = repr(cell if len(cell) < 60 else f"{cell[:50]}...")
        fault = f"{shown} {what}" if cell else "the cell is empty"
        return DataError(f"{self.where(column.rows[index], column.name)}: {fault}")

    def _nested(self, row: int, column: str) -> DataError:
        return DataError(f"{self.where(row, column)}: the cell is neither a number nor a text")

    def _lines(self) -> Iterator[str]:
        with reading(self.path) as file, io.TextIOWrapper(file, "utf-8") as text:
            try:
                for line in text:
                    yield line.removeprefix("\ufeff")  # Files that were joined have several.
            except UnicodeDecodeError as fault:
                raise FileError(
                    f"cannot read {self.path}: it is not UTF-8 text; save it as that, in Excel as CSV UTF-8"
                ) from fault


class _Delimited(TableFile):
    """Rows are numbered as a spreadsheet shows them."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path, self._quoting = path, csv.QUOTE_MINIMAL
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        guesses = [self._guess(separator, wanted[:_TELLING_NAMES]) for separator in _SEPARATORS]
        _, self.separator, self._header_row, header = max(guesses, key=lambda guess: guess[0])
        self.columns = [tidy(name) for name in header[: _extent(header)]]
        if not self.columns:
            raise DataError(f"{path} is empty")
        if self.separator == "\t" and self._has_bare_quotes():
            self._quoting = csv.QUOTE_NONE

    def _guess(self, separator: str, wanted: Sequence[str]) -> tuple[tuple[float, ...], str, int, list[str]]:
        """How well the separator fits, and the header's number and cells."""
        rows: list[tuple[int, list[str]]] = []
        with contextlib.suppress(DataError):
            rows.extend(itertools.islice(self._records(separator, is_strict=False), _FIRST_ROWS))
        if not rows:
            return (), separator, 0, []
        # Pandas leaves the first name empty.
        counts = [1 + sum(bool(cell.strip()) for cell in cells[1:]) for _, cells in rows]
        usual = max(statistics.multimode(counts))
        best, at = (-1, False), 0
        for index, (_, cells) in enumerate(rows):
            names = Names(cells if wanted else (), letters)
            fit = sum(bool(names.all(name)) for name in wanted), counts[index] >= usual
            best, at = (fit, index) if fit > best else (best, at)
            if best == (len(wanted), True):
                break
        number, header = rows[at]
        even = statistics.fmean(len(cells) == len(header) for _, cells in rows[at:])
        return (best[0], counts[at] > 1, even, len(header)), separator, number, header

    def _has_bare_quotes(self) -> bool:
        """Many TSV files have a row on each line, and leave the quotation marks in their texts alone."""
        tabs, is_malformed = set(), False
        for line in filter(str.strip, itertools.islice(self._lines(), self._header_row - 1, None)):
            tabs.add(line.count("\t"))
            if '"' in line and not is_malformed:
                try:
                    next(csv.reader([line.rstrip()], delimiter="\t", strict=True))
                except csv.Error:
                    is_malformed = True
        return is_malformed and len(tabs) == 1

    def _records(self, separator: str, is_strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Those that are not empty."""
        lines = (line.rstrip(" \n") + "\n" for line in self._lines())
        settings = {"delimiter": separator, "quoting": self._quoting, "skipinitialspace": True}
        number = 0
        try:
            for number, cells in enumerate(csv.reader(lines, strict=is_strict, **settings), 1):  # type: ignore[arg-type]
                if any(map(str.strip, cells)):
                    yield number, cells
        except csv.Error as fault:
            raise DataError(
                f"{self.where(number + 1)}: a quotation mark is out of place, or never closed ({fault})"
            ) from fault

    def _rows(self, places: Sequence[int], numeric: Container[str]) -> Iterator[Row]:
        width, header, pick = len(self.columns), None, _picker(places)
        for number, cells in self._records(self.separator):
            if number == self._header_row:
                header = cells
            if header is None or cells == header:  # Files that were joined repeat their header.
                continue
            if len(cells) != width and (len(cells) < width or _extent(cells) > width):
                raise DataError(
                    f"{self.where(number)} has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header in "
                    f"row {self._header_row} has {width}: {some_names(self.columns)}"
                )
            yield number, pick(cells)


class _Json(TableFile):
    """An object on each line, or one array of objects."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unit = "line" if json_rows(path) is None else "record"
        texts = list(itertools.islice(self._texts(), _FIRST_ROWS))
        first = list(itertools.starmap(self._record, texts))
        most = max(map(len, first), default=0)
        orders = collections.Counter(tuple(record) for record in first if len(record) == most)
        self._keys = list(max(orders, key=orders.__getitem__, default=()))
        usual, names = list(map(folded, self._keys)), Names(self._keys)
        self.has_order = (
            2 * sum(n for x, n in orders.items() if list(map(folded, x)) == usual) > orders.total()
        )
        self._keys += [key for key in dict.fromkeys(itertools.chain(*first)) if not names.all(key)]
        self.columns = list(map(tidy, self._keys))
        if not self.columns:
            raise DataError(f"{path} is empty")
        self._quoted = {key for key, value in _PAIRS.decode(texts[0][1]) if isinstance(value, str)}

    def _texts(self) -> Iterator[tuple[int, str]]:
        texts = enumerate(json_rows(self.path) or self._lines(), 1)
        return ((number, text) for number, text in texts if text.strip())

    def _record(self, number: int, text: str) -> dict[str, Any]:
        try:
            record = _AS_WRITTEN.decode(text)
            if "\\u" in text:
                json.dumps(record, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        except (ValueError, RecursionError) as fault:
            cause = getattr(fault, "msg", fault)
            raise DataError(f"{self.where(number)} is no whole JSON object ({cause})") from fault
        if not isinstance(record, dict):
            raise DataError(f"{self.where(number)} is no JSON object")
        if text.count(":") > len(record) < len(keys := [key for key, _ in _PAIRS.decode(text)]):
            raise DataError(f"{self.where(number)} has the key {statistics.mode(keys)!r} twice")
        return record

    def _rows(self, places: Sequence[int], numeric: Container[str]) -> Iterator[Row]:
        # A pattern reads the usual record four times as fast as the decoder.
        pairs = (
            re.escape(json.dumps(key)) + (r': ?"([^"\\]*+)"' if key in self._quoted else r": ?([-+.0-9eE]++)")
            for key in self._keys
        )
        match, pick = re.compile(rf"\{{{', ?'.join(pairs)}\}}\s*").fullmatch, _picker(places)
        for number, text in self._texts():
            if found := match(text):
                yield number, pick(found.groups())
            else:
                record = self._record(number, text)
                yield number, [self._cell(number, record, self._keys[place]) for place in places]

    def _cell(self, number: int, record: dict[str, Any], key: str) -> str:
        if isinstance(value := record.get(key), str):
            return value
        if key not in record and (place := Names(record, letters).find(key)) is not None:
            value = list(record.values())[place]
        if isinstance(value, list | dict):
            raise self._nested(number, key)
        return "" if value is None else str(value)


class _Parquet(TableFile):
    def __init__(self, path: Path) -> None:
        self.path = path
        described = list(_query(path, f"DESCRIBE FROM {_READ_PARQUET}"))
        self.columns, self._types = [tidy(row[0]) for row in described], [row[1] for row in described]

    def _rows(self, places: Sequence[int], numeric: Container[str]) -> Iterator[Row]:
        for place in places:
            if self._types[place].endswith("]") or self._types[place].startswith(("BLOB", "MAP", "STRUCT")):
                raise self._nested(1, self.columns[place])
        cells = ", ".join(
            f"#{place + 1}"
            if self.columns[place] in numeric and self._types[place] in _NUMBER_TYPES
            else f"coalesce(#{place + 1}::VARCHAR, '')"
            for place in places
        )
        return enumerate(_query(self.path, f"SELECT {cells} FROM {_READ_PARQUET}"), 1)


def _query(path: Path, sql: str) -> Iterator[tuple[Any, ...]]:
    """DuckDB would take the path for a pattern or an address, and download extensions."""
    with needing_extra("tables", f"reading {path}"):
        import duckdb
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "threads": 1}
    with reading(path), duckdb.connect(config={**settings, "temp_directory": ""}) as connection:
        try:
            connection.execute("SET enable_progress_bar = false; SET enable_external_file_cache = false")
            connection.execute("SET streaming_buffer_size = '256KB'")
            connection.execute(sql, [glob.escape(str(path.absolute()))])
            while rows := connection.fetchmany(_MOST_ROWS_AT_ONCE):
                yield from rows
        except duckdb.Error as fault:
            raise FileError(f"cannot read {path}: {str(fault).splitlines()[0]}") from fault


def _picker(keys: Sequence[Any]) -> Callable[[Any], Sequence[str]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda row: (row[keys[0]],)


def _extent(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)
