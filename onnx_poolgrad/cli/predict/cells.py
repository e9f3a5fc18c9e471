"""The answers as the cells of a CSV file."""

from __future__ import annotations

import codecs
import contextlib
import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_poolgrad.cli.predict.heads import CHOICE, YES_OR_NO, Head
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.safe_writing import atomic_write

Cells = list[tuple[str, Sequence[Any] | Array]]
"""Some rows, as columns with their titles."""

_MOST_COLUMNS = 2**14
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_ELSEWHERE = "Trainer.predict gives it as an array"


@contextlib.contextmanager
def writing_rows(path: str) -> Iterator[Callable[[Cells, Sequence[int]], None]]:
    """Gives a function that takes rows and their places. A row waits for those before it."""
    with atomic_write(path) as file:
        separator = "\t" if path.lower().endswith(".tsv") else ","
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"), delimiter=separator)
        header: list[str] = []
        waiting: dict[int, tuple[Any, ...]] = {}
        done = 0

        def add(cells: Cells, places: Sequence[int]) -> None:
            nonlocal done
            if not header:
                header.extend(title for title, _ in cells)
                writer.writerow(map(_as_text, header))
            if len(cells) != len(header):
                raise DataError(f"the result's size differs between samples, so it is no table; {_ELSEWHERE}")
            columns = (
                x.astype(str).tolist() if isinstance(x, np.ndarray) else map(_as_text, x) for _, x in cells
            )
            waiting.update(zip(places, zip(*columns, strict=True), strict=True))
            while done in waiting:
                writer.writerow(waiting.pop(done))
                done += 1

        yield add


def _as_text(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def answer_cells(heads: list[Head], results: Mapping[str, Array], truth: Array | None) -> Cells:
    if len(heads) == 1:
        return _cells(heads[0], results[heads[0].output], truth)
    found = ((head, _cells(head, results[head.output], None)) for head in heads)
    return [
        (x if x.startswith(head.title) or x in head.names else f"{head.title}_{x}", column)
        for head, cells in found
        for x, column in cells
    ]


def _cells(head: Head, result: Array, truth: Array | None) -> Cells:
    if head.loss not in (CHOICE, YES_OR_NO):
        numbers = result.reshape(len(result), -1).T
        if len(numbers) > _MOST_COLUMNS:
            raise DataError(f"the result has {len(numbers):,} numbers for each sample; {_ELSEWHERE}")
        titles = [head.title] if len(numbers) == 1 else [f"{head.title}_{n}" for n in range(len(numbers))]
        return list(zip(head.names if len(head.names) == len(numbers) else titles, numbers, strict=True))
    names = list(map(head.name, range(result.shape[1])))
    if result.ndim == 3 and head.loss == CHOICE:
        return [("class", [" ".join(names[place] for place in row) for row in result.argmax(1).tolist()])]
    if result.ndim > 2:
        chosen = (
            result > 0.5
            if head.loss == YES_OR_NO
            else np.moveaxis(result.argmax(1)[..., None] == range(len(names)), -1, 1)
        )
        shares = chosen.reshape(*result.shape[:2], -1).mean(2, dtype=np.float32)
        return [(f"share_{name}", column) for name, column in zip(names, shares.T, strict=True)]
    if head.loss == YES_OR_NO:
        present = ["|".join(names[place] for place in np.flatnonzero(row > 0.5)) for row in result]
        return [("class", present), *((f"probability_{x}", y) for x, y in zip(names, result.T, strict=True))]
    best = result.max(1)
    classes = [
        names[place] if p >= 0 else ""
        for place, p in zip(result.argmax(1).tolist(), best.tolist(), strict=True)
    ]
    cells: Cells = [("class", classes), ("probability", best)]
    if truth is not None:
        cells.append(("label", [head.name(place) if place >= 0 else "" for place in truth.tolist()]))
    return cells
