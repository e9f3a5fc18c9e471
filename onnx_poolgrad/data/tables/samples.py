"""A table's rows as a graph's batches."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.data.names import Names, letters
from onnx_poolgrad.data.samples import Batches, Examples, Samples
from onnx_poolgrad.data.stored import Request
from onnx_poolgrad.data.tables.columns import (
    COLUMNS_KEY,
    Columns,
    feature_columns,
    find_columns,
    has_columns,
    other_columns,
)
from onnx_poolgrad.data.tables.features import Features
from onnx_poolgrad.data.tables.files import TableFile
from onnx_poolgrad.data.tables.labels import Labels
from onnx_poolgrad.data.tables.numbers import Numbers
from onnx_poolgrad.data.tables.texts import (
    TOKENIZER_KEY,
    Texts,
    recorded_tokenizer,
    takes_pairs,
    tokenizer_note,
)
from onnx_poolgrad.data.text.tokenizer import Tokenizer
from onnx_poolgrad.errors import DataError, UsageError, some_names, warn
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.graph.known_values import Array

TABLE_KEYS = (COLUMNS_KEY, TOKENIZER_KEY)

_FEW_ROWS = 5
"""The last of so few may be the others' sum by chance."""


class TableSamples(Samples):
    """Reads and checks the whole file once. What is not `given` is as the metadata records it."""

    def __init__(
        self, file: TableFile, request: Request, given: Columns, tokenizer: Tokenizer | None
    ) -> None:
        self._file, self._request, self._layout = file, request, request.layout
        self._recorded = recorded = Columns.read(request.metadata)
        self.notes = notes = {}
        label = self._label_columns(given.label)
        self._labels = Labels(file, request, label, recorded) if label else None
        self._inputs: Features | Texts
        takes_strings = any(dtype.kind == "O" for dtype in self._layout.types.values())
        if (given.text or recorded.text or tokenizer) and not takes_strings:
            tokenizer = self._tokenizer(tokenizer)
            notes[TOKENIZER_KEY] = tokenizer_note(tokenizer)
            text, most = self._text_columns(given.text, label), given.max_length or recorded.max_length
            self._inputs = Texts(file, self._layout, text, tokenizer, most)
        else:
            self._inputs = Features(file, self._layout, self._feature_columns(label, given))
        self.members = np.arange(self._read(label))
        settled = self._settled(label)
        notes[COLUMNS_KEY] = settled.to_json()
        if settled.task == ("classes" if len(label) == 1 else "labels"):
            notes[CLASS_NAMES_KEY] = json.dumps(settled.classes.get(label[0], label))
        if not request.is_predicting:
            self._layout.check(self._batch(self.members[:1]), whole_set=True)

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        return (self._batch(x) if len(x) else self._layout.empty_batch() for x in selections)

    def examples(self, selections: Iterable[Array]) -> Iterator[Examples]:
        for indices in selections:
            answers = self._labels.truth(indices) if self._labels else None
            yield Examples(self._batch(indices), {"row": (indices + 1).tolist()}, answers)

    def fingerprints(self) -> Array:
        return self._inputs.fingerprints

    def _batch(self, indices: Array) -> Arrays:
        answers = self._labels.read(indices) if self._labels and not self._request.is_predicting else {}
        return self._layout.convert(self._inputs.read(indices) | answers)

    def _read(self, label: list[str]) -> int:
        """Returns the number of rows."""
        numeric = [*self._inputs.numeric, *(self._labels.numeric if self._labels else ())]
        numbers = Numbers(self._file, numeric)
        count, names = 0, [*self._inputs.columns, *label]
        for chunk in self._file.chunks(names, set(numeric)):
            self._inputs.add(chunk, numbers)
            with self._scoring_if_possible():
                if self._labels:
                    self._labels.add(chunk, numbers)
            count += len(chunk[names[0]].rows)
        if not count:
            raise DataError(f"{self._file.path} has no rows below its header")
        if count > _FEW_ROWS and not self._request.is_predicting:
            numbers.refuse_totals()
        return count

    def _settled(self, label: list[str]) -> Columns:
        """What only the whole file shows."""
        task, classes, inputs = None, {}, self._inputs
        with self._scoring_if_possible():
            if self._labels:
                task, classes = self._labels.task, self._labels.finish()
        if isinstance(inputs, Features):
            return Columns(label, [], self._recorded.features or inputs.columns, task, classes)
        self.lengths = inputs.finish()
        return Columns(label, inputs.columns, [], task, classes, inputs.max_length)

    @contextlib.contextmanager
    def _scoring_if_possible(self) -> Iterator[None]:
        """Predictions need no labels, so bad ones do not stop them."""
        try:
            yield
        except DataError as fault:
            if not self._request.is_predicting:
                raise
            self._labels = None
            warn(f"{fault}; the predictions are not scored")

    def _label_columns(self, given: list[str]) -> list[str]:
        file, recorded = self._file, self._recorded.label
        if self._request.is_predicting:
            if not given and not has_columns(file, recorded):
                return []
        elif not any(map(is_answer, self._layout.types)):
            if given:
                hint = ", and every row is a matching pair" * takes_pairs(self._layout.types)
                raise UsageError(f"the graph's loss takes no labels{hint}; leave out --label")
            return []
        elif not given and not recorded:
            is_chat = has_columns(file, ["messages"]) or has_columns(file, ["prompt", "completion"])
            hint = ", or export a language model with --loss next-token" * is_chat
            raise UsageError(
                f"name the column to learn with --label{hint}; {file.path} has {some_names(file.columns, 12)}"
            )
        # The outputs keep their meaning, in whatever order the columns are named.
        places = set(map(Names(recorded, letters).find, given))
        is_same = len(given) == len(recorded) and places == set(range(len(recorded)))
        if not is_same and len(given) > 1 and recorded and not self._request.is_first_training:
            raise UsageError(f"the graph's labels are {some_names(recorded)}, not {some_names(given)}")
        return find_columns(file, recorded if is_same or not given else given, "the label")

    def _tokenizer(self, given: Tokenizer | None) -> Tokenizer:
        if TOKENIZER_KEY not in self._request.metadata or not self._recorded.text:
            if given is None:
                raise UsageError("text needs --tokenizer, the folder with the model's tokenizer.json")
            return given
        recorded = recorded_tokenizer(self._request.metadata)
        if given and given.backend.get_vocab() != recorded.backend.get_vocab():
            raise UsageError(f"the model was trained with another tokenizer than {given.path}")
        return given or recorded

    def _text_columns(self, given: list[str], label: list[str]) -> list[str]:
        others = other_columns(self._file, label)
        if not (names := given or self._recorded.text) and len(others) != 1:
            raise UsageError(f"name the text with --text; {self._file.path} has {some_names(others, 12)}")
        recorded, names = self._recorded.text, names or others
        is_contrastive = takes_pairs(self._layout.whole or ()) or (recorded[1:] and not self._recorded.label)
        if self._request.is_predicting and is_contrastive:
            names = names[:1]  # An embedding model takes one text at a time.
        elif recorded and len(names) != len(recorded) and not self._request.is_first_training:
            raise UsageError(f"the model takes the texts {some_names(recorded)}; give a --text for each")
        columns = find_columns(self._file, names, "the text")
        if both := [name for name in columns if name in label]:
            raise UsageError(f"the column {both[0]!r} cannot be both the text and the label")
        return columns

    def _feature_columns(self, label: list[str], given: Columns) -> dict[str, list[str]]:
        inputs = [name for name in self._layout.types if not is_answer(name)]
        if given.max_length or ("input_ids" in inputs and not has_columns(self._file, ["input_ids"])):
            raise UsageError("for text, name its column with --text and give --tokenizer")
        named = given.text or self._recorded.features  # A net that takes strings tokenises them itself.
        return feature_columns(self._file, self._layout, inputs, named, label)
