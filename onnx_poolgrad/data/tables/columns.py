"""Settles which columns hold the labels, the texts and the features."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx_poolgrad.data.batches import DataFormat
from onnx_poolgrad.data.names import Names, letters
from onnx_poolgrad.data.tables.files import TableFile
from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.format.metadata import json_entry

COLUMNS_KEY = "table_columns"

_INDEX = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")
"""What pandas calls its row numbers."""
_NUMERIC = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """How a model reads a table, as its metadata records it."""

    label: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    task: str | None = None
    """`classes` for one choice among them, `labels` for several at once, or `numbers`."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """Of each label column that names one."""
    max_length: int | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Columns:
        with json_entry(metadata, COLUMNS_KEY) as fields:
            found = cls(**fields)
            lists = found.label, found.text, found.features, *found.classes.values()
            are_names = all(isinstance(name, str) for names in lists for name in names)
            if not are_names or not isinstance(found.max_length, int | None):
                raise ValueError(fields)
            return found

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))


def find_columns(file: TableFile, names: Sequence[str], role: str) -> list[str]:
    """As the file spells them."""
    known, found = Names(file.columns, letters), dict[str, None]()
    for name in names:
        places = known.all(name)
        if len(places) != 1:
            fault = "several columns called" if places else "no column"
            if not places and 2 * sum(bool(_NUMERIC.fullmatch(x)) for x in file.columns) > len(file.columns):
                fault = "no header, and so no column"
            raise DataError(
                f"{file.path} has {fault} {name!r} for {role}; its columns are {some_names(file.columns, 12)}"
            )
        if file.columns[places[0]] in found:
            raise DataError(f"the column {name!r} is named twice for {role}")
        found[file.columns[places[0]]] = None
    return list(found)


def has_columns(file: TableFile, names: Sequence[str]) -> bool:
    return bool(names) and all(map(Names(file.columns, letters).all, names))


def other_columns(file: TableFile, taken: Sequence[str]) -> list[str]:
    return [name for name in file.columns if name not in taken and not _INDEX.fullmatch(name)]


def width_of(layout: DataFormat, name: str) -> int | None:
    """The number of an input's items for each sample."""
    dims = layout.dims[name]
    sizes = [size for size in (dims or ())[1:] if isinstance(size, int)]
    return math.prod(sizes) if dims and len(sizes) == len(dims) - 1 else None


def share_out(layout: DataFormat, inputs: Sequence[str], columns: list[str]) -> dict[str, list[str]] | None:
    """Each input's columns, in order. None if their numbers do not fit."""
    widths = [width_of(layout, name) for name in inputs]
    rest = len(columns) - sum(filter(None, widths))
    if widths.count(None) > 1 or (rest < 1 if None in widths else rest):
        return None
    left = iter(columns)
    return {name: [next(left) for _ in range(n or rest)] for name, n in zip(inputs, widths, strict=True)}


def feature_columns(
    file: TableFile, layout: DataFormat, inputs: list[str], recorded: list[str], labels: list[str]
) -> dict[str, list[str]]:
    """Each input's: as recorded, or else the one that has its name, or else the next in the file."""
    is_named = len(inputs) > 1 and any(has_columns(file, [name]) for name in inputs)
    others = other_columns(file, labels)
    columns = find_columns(file, recorded or (inputs if is_named else others), "the model's input")
    if both := [name for name in columns if name in labels]:
        raise DataError(f"the column {both[0]!r} is an input of the model, so it cannot be the label")
    if not (recorded or is_named or file.has_order or len(columns) == 1):
        raise DataError(f"the records of {file.path} differ in their keys' order; give all that of the model")
    is_numbered = any(columns == [str(n) for n in range(at, at + len(columns))] for at in (0, 1))
    if not (recorded or labels or is_numbered) and all(map(_NUMERIC.fullmatch, columns)):
        raise DataError(f"{file.path} has no header; put the columns' names in its first row")
    if (shares := share_out(layout, inputs, columns)) is None:
        beside = " beside the label" if labels else ""
        raise layout.misfit(
            f"{file.path} has {len(columns)} columns{beside}, {some_names(columns, 12)}, "
            "and each counts as a feature"
        )
    return shares
