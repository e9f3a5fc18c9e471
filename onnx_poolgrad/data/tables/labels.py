"""Label columns as the answers that the losses take."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.data.classes import recorded_names
from onnx_poolgrad.data.stored import Request
from onnx_poolgrad.data.tables.class_column import ClassColumn
from onnx_poolgrad.data.tables.columns import Columns, share_out
from onnx_poolgrad.data.tables.features import shaped
from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.numbers import NumberColumns, Numbers
from onnx_poolgrad.errors import some_names
from onnx_poolgrad.export.losses.class_labels import ClassLabels
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.format.loss_notes import Probabilities, read_notes
from onnx_poolgrad.graph.known_values import Array

_FRACTION = re.compile(r"\s*0?[.,]\d*[1-9]\d*\s*")


class Labels:
    """`columns` are the file's, and stand for the `recorded` ones in their order."""

    def __init__(self, file: TableFile, request: Request, columns: list[str], recorded: Columns) -> None:
        self._file, self._request, self._columns = file, request, columns
        self._own = {note.name: note for note in read_notes(request.metadata, ClassLabels)}
        self._known = {
            new: recorded.classes.get(old, []) for old, new in zip(recorded.label, columns, strict=False)
        }
        if len(columns) == 1 and recorded.task != "labels":
            self._known[columns[0]] = recorded_names(request.metadata)
        self._classes: dict[str, list[ClassColumn]] = {}
        self._targets: dict[str, NumberColumns] = {}
        self._ignored: dict[str, int] = {}
        self._probabilities = {note.name for note in read_notes(request.metadata, Probabilities)}
        if request.is_predicting:
            self._as_recorded(recorded.task)
        else:
            self._as_the_losses_take(recorded.task)
        self.numeric = [name for target in self._targets.values() for name in target.columns]
        self.task = "labels" if self._probabilities >= self._targets.keys() else "numbers"
        self.task = self.task if self._targets else "classes"

    def _as_the_losses_take(self, task: str | None) -> None:
        layout, columns = self._request.layout, self._columns
        if (shares := share_out(layout, list(filter(is_answer, layout.types)), columns)) is None:
            hint = " (several labels at once need --loss bce)" * (layout.objective.class_loss is not None)
            raise layout.misfit(
                f"the label columns are {some_names(columns)}, and each gives one number{hint}"
            )
        ranges = {name: (count, ignored) for name, count, ignored in layout.objective.label_ranges}
        ranges |= {name: (len(note.classes), note.ignored) for name, note in self._own.items()}
        for name, share in shares.items():
            if name in self._probabilities and len(share) == 1 and self._has_two_classes(share[0], task):
                ranges[name] = 2, None
            if name not in ranges:
                self._targets[name] = NumberColumns(share, layout.types[name])
                continue
            count, ignored = ranges[name]
            self._ignored[name] = ignored or 0
            own = list(map(str, self._own[name].classes)) if name in self._own else []
            self._classes[name] = [
                ClassColumn(self._file, x, count, own or self._known.get(x, []), ignored) for x in share
            ]

    def _has_two_classes(self, name: str, task: str | None) -> bool:
        """The one output of bce may also learn probabilities."""
        if task == "classes":
            return True
        return not any(any(map(_FRACTION.fullmatch, x[name].cells)) for x in self._file.chunks([name]))

    def _as_recorded(self, task: str | None) -> None:
        """To score predictions. Without names, the classes are numbers."""
        columns = self._columns
        known = [list(map(str, note.classes)) for note in self._own.values()]
        known = known or [self._known.get(name, []) for name in columns]
        if len(known) != len(columns) or (len(columns) == 1 and task not in (None, "classes")):
            known = [[]] * len(columns)
        for name, classes in zip(columns, known, strict=True):
            if classes:
                self._classes[name] = [ClassColumn(self._file, name, None, classes, None)]
            else:
                self._targets[name] = NumberColumns([name], np.dtype(np.float32))

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        for columns in self._classes.values():
            for column in columns:
                column.add(chunk)
        for name, target in self._targets.items():
            values = target.add(chunk, numbers)
            if name in self._probabilities and (wrong := np.argwhere((values < 0) | (values > 1))).size:
                index, place = wrong[0]
                raise self._file.fault(
                    chunk[target.columns[place]], index, "is not from 0 to 1, as bce needs"
                )

    def finish(self) -> dict[str, list[str]]:
        """The classes of each column that has them."""
        for name, columns in self._classes.items():
            for column in columns:
                # A model that names its classes answers with those names, so the table must bear them.
                column.finish(self._request.is_first_training and name not in self._own)
        return {column.name: column.classes for columns in self._classes.values() for column in columns}

    def read(self, indices: Array) -> Arrays:
        batch = {name: target.read(indices) for name, target in self._targets.items()}
        for name, columns in self._classes.items():
            places = np.hstack([column.read(indices) for column in columns])
            is_numbered = name in self._own and not self._own[name].are_strings
            labels = np.take(self._own[name].classes, places) if is_numbered else places
            batch[name] = np.where(places < 0, self._ignored[name], labels)
        return {name: shaped(self._request.layout, name, rows) for name, rows in batch.items()}

    def truth(self, indices: Array) -> Array:
        """What predictions are scored against."""
        found = (self._targets.get(name) or self._classes[name][0] for name in self._columns)
        return np.hstack([column.read(indices) for column in found])
