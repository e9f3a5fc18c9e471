"""A file with a sample in each row."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.stored import Request, StoredData
from onnx_poolgrad.data.tables.columns import Columns
from onnx_poolgrad.data.tables.files import open_table
from onnx_poolgrad.data.tables.samples import TABLE_KEYS, TableSamples
from onnx_poolgrad.data.text.chats import Chats, is_language_model
from onnx_poolgrad.data.text.tokenizer import Tokenizer
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.io.files import AnyPath, as_path, reading


class Table(StoredData):
    """A CSV, TSV, JSON Lines or Parquet file, for `Trainer.fit`, `evaluate` and `predict`.

    `label` and `text` name a column each, or several. Without `text`, the other columns are the features, in
    order. `tokenizer` is a folder with tokenizer.json, or that file, and texts are cut at `max_length`
    tokens. An option left out is as the graph last trained with.
    """

    def __init__(
        self,
        path: AnyPath,
        label: str | Sequence[str] | None = None,
        text: str | Sequence[str] | None = None,
        tokenizer: AnyPath | None = None,
        max_length: int | None = None,
    ) -> None:
        self.path = as_path(path)
        self.label, self.text = _names(label, "label"), _names(text, "text")
        self.tokenizer = None if tokenizer is None else as_path(tokenizer)
        self.max_length = None if max_length is None else checked_count("the maximum length", max_length, 1)
        self._kept: dict[bool, tuple[list[object], Samples]] = {}
        """To train and to predict: the last samples, after the requests that they serve."""

    def samples(self, request: Request) -> Samples:
        if is_language_model(request):
            return self._chats.samples(request)
        with reading(self.path):
            stat = self.path.stat()

        def key(metadata: Mapping[str, str], is_first_training: bool) -> object:
            notes = [metadata.get(name) for name in (CLASS_NAMES_KEY, *TABLE_KEYS)]
            return request.layout, stat.st_ino, stat.st_size, stat.st_mtime_ns, notes, is_first_training

        asked = key(request.metadata, request.is_first_training)
        served, samples = self._kept.get(request.is_predicting, ([], None))
        if samples is None or asked not in served:
            samples = self._read(request)
            noted = {**request.metadata, **samples.notes}
            self._kept[request.is_predicting] = [asked, key(noted, False), key(noted, True)], samples
        return copy.copy(samples)

    def paths(self) -> Iterable[Path]:
        return [self.path, *(self._tokenizer.paths() if self._tokenizer else ())]

    def _read(self, request: Request) -> Samples:
        recorded = Columns.read(request.metadata)
        inputs = self.text or recorded.text or recorded.features
        names = [name for name in request.layout.types if not is_answer(name)]
        inputs = inputs or (names if len(names) > 1 else [])
        file = open_table(self.path, [*(self.label or recorded.label), *inputs])
        given = Columns(self.label, self.text, max_length=self.max_length)
        return TableSamples(file, request, given, self._tokenizer)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.open(self.tokenizer) if self.tokenizer else None

    @functools.cached_property
    def _chats(self) -> Chats:
        return Chats(self.path, self.tokenizer, self.max_length, self.label, self.text)


def _names(given: str | Sequence[str] | None, role: str) -> list[str]:
    names = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"the {role} is {given!r}, expected a column's name or a list of them")
    return list(map(str, names))
