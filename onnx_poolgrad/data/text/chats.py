"""A file of chats or texts as a language model's samples."""

from __future__ import annotations

import array
import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.data.batches import DataFormat
from onnx_poolgrad.data.fingerprints import hash_bytes
from onnx_poolgrad.data.samples import Batches, Samples
from onnx_poolgrad.data.stored import Request, StoredData
from onnx_poolgrad.data.tables.files import open_table
from onnx_poolgrad.data.text.padding import TokenInputs
from onnx_poolgrad.data.text.records import Chat, Completion, parse_record, read_objects
from onnx_poolgrad.data.text.token_file import TokenFile
from onnx_poolgrad.data.text.tokenizer import Tokenizer
from onnx_poolgrad.errors import DataError, UsageError, needing_extra, warn
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.format.loss_notes import NextTokens, read_notes
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.files import AnyPath, as_path, reading

if TYPE_CHECKING:
    from onnx_poolgrad.data.text.encoding import ChatEncoder

DEFAULT_MAX_LENGTH = 2048
_MOST_SAMPLES, _MOST_TOKENS = 8, 2048
"""In a batch of the default size."""
_DELIMITED = (".csv", ".tsv")


def is_language_model(request: Request) -> bool:
    return NextTokens.KEY in request.metadata


@dataclass(frozen=True)
class _Tokenised:
    rows: TokenFile
    """A token that is not part of an answer is stored as its complement, below 0."""
    fingerprints: Array
    largest_token: int
    pad_id: int


class Chats(StoredData):
    """The arguments are those of a Table."""

    def __init__(
        self,
        path: AnyPath,
        tokenizer: AnyPath | None,
        max_length: int | None = None,
        label: Sequence[str] = (),
        text: Sequence[str] = (),
    ) -> None:
        self.path, self._tokenizer = as_path(path), tokenizer
        self._max_length = None if max_length is None else checked_count("max_length", max_length, 2)
        if len(text) > 1 or len(label) > len(text):
            raise UsageError(
                "a language model takes --text for the column of its texts, "
                "or --text and --label for those of its prompts and completions"
            )
        self._columns = dict(
            zip(["prompt", "completion"] if label else ["text"], [*text, *label], strict=False)
        )
        self._kept: dict[object, _Tokenised] = {}

    def open_encoder(self) -> ChatEncoder:
        """It is not kept: a large vocabulary takes memory that training needs."""
        if self._tokenizer is None:
            raise UsageError(
                f"a language model needs --tokenizer to read {self.path}: name the model's folder"
            )
        with needing_extra("text", "reading chats"):
            from onnx_poolgrad.data.text.encoding import ChatEncoder
        return ChatEncoder(Tokenizer.open(self._tokenizer))

    def samples(self, request: Request) -> Samples:
        # Padding comes last, where no answer sees it, so a mask that may be left out is.
        inputs = TokenInputs(request.layout, [name for name in request.layout.types if not is_answer(name)])
        with reading(self.path):
            stat = self.path.stat()
        key = inputs.length, stat.st_size, stat.st_mtime_ns, request.is_predicting
        if key not in self._kept:
            self._kept = {key: self._tokenise(inputs.length, request.is_predicting)}
        tokenised, known = self._kept[key], request.layout.classes
        if known and tokenised.largest_token >= known and not request.is_predicting:
            raise DataError(
                f"{self._tokenizer} gives the token {tokenised.largest_token}, and the model knows only "
                f"{known}; it is another model's tokenizer"
            )
        notes = [] if request.is_predicting else read_notes(request.metadata, NextTokens)
        return _ChatSamples(request.layout, inputs, notes, tokenised)

    def max_length(self, tokenizer: Tokenizer, fixed: int | None) -> int:
        """`fixed` is the graph's length, if it has one."""
        if fixed and (self._max_length or 0) > fixed:
            raise UsageError(f"max_length is {self._max_length}, but the graph takes only {fixed} tokens")
        return (
            self._max_length
            or fixed
            or min(tokenizer.longest_text() or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        )

    def records(self) -> Iterator[tuple[int, Chat | Completion]]:
        for line, fields in self._rows():
            with self.naming(line):
                record = parse_record(fields, self._columns)
            yield line, record

    def _rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if self.path.suffix.lower() not in _DELIMITED:
            yield from read_objects(self.path)
            return
        table = open_table(self.path, list(self._columns.values()))
        known = {name.casefold() for name in self._columns.values() or ("prompt", "completion", "text")}
        names = [name for name in table.columns if name.strip().casefold() in known] or table.columns[:1]
        for chunk in table.chunks(names):
            for at, line in enumerate(chunk[names[0]].rows):
                yield line, {name: column.cells[at] or None for name, column in chunk.items()}

    @contextlib.contextmanager
    def naming(self, line: int) -> Iterator[None]:
        try:
            yield
        except DataError as fault:
            raise DataError(f"{self.path}, line {line}: {fault}") from fault

    def _tokenise(self, fixed: int | None, is_predicting: bool) -> _Tokenised:
        encoder = self.open_encoder()
        max_length = self.max_length(encoder.tokenizer, fixed)
        rows, prints = TokenFile(), array.array("Q")
        count = largest = longest = lost = 0
        cut, empty = array.array("q"), array.array("q")
        for line, record in self.records():
            with self.naming(line):
                if is_predicting and not record.has_answer:
                    prompt, _ = encoder.prompt(record)
                    tokens, counts, length = np.array(prompt[:max_length]), np.array([False]), len(prompt)
                else:
                    tokens, counts, length = encoder.encode(record, max_length)
            count, longest = count + 1, max(longest, length)
            if length > max_length:
                cut.append(line)
                lost += length - max_length
            if not (is_predicting or counts[1:].any()):  # Nothing predicts the first token.
                empty.append(line)
                continue
            rows.extend([np.where(counts, tokens, ~tokens)])
            prints.append(_fingerprint(record))
            largest = max(largest, int(tokens.max()))
        if not prints:
            within = f" within its first {max_length} tokens; raise --max-length" if cut else ""
            raise DataError(f"{self.path} has no sample with an answer{within}")
        if cut:
            most = fixed or encoder.tokenizer.longest_text() or longest
            advice = (
                f"--max-length {longest} keeps them whole" if longest <= most else f"the model takes {most}"
            )
            warn(
                f"{len(cut)} of {count} samples in {self.path} are cut at {max_length} tokens and lose "
                f"{lost} in all, first in line {cut[0]}; {advice}"
            )
        if empty:
            warn(
                f"{len(empty)} of {count} samples in {self.path} are left out, as they have no answer "
                f"{'before the cut' if cut else 'to learn'}, first in line {empty[0]}"
            )
        pad_id = min(encoder.tokenizer.pad_id, largest)  # A pad token may have no embedding.
        return _Tokenised(rows, np.asarray(prints), largest, pad_id)


class _ChatSamples(Samples):
    def __init__(
        self,
        layout: DataFormat,
        inputs: TokenInputs,
        labels: list[NextTokens],
        tokenised: _Tokenised,
    ) -> None:
        self._layout, self._inputs, self._labels, self._tokenised = layout, inputs, labels, tokenised
        self.members, lengths = np.arange(len(tokenised.fingerprints)), tokenised.rows.lengths
        self.lengths, inputs.longest = None if inputs.length else lengths, int(lengths.max())
        self.batch_size = max(1, min(_MOST_SAMPLES, _MOST_TOKENS // (inputs.length or int(lengths.max()))))

    def batches(self, selections: Iterable[Array], entropy: Sequence[int] | None = None) -> Batches:
        layout, inputs = self._layout, self._inputs
        for rows in map(self._tokenised.rows.read, selections):
            batch = inputs.arrays([np.maximum(row, ~row) for row in rows], self._tokenised.pad_id)
            for note in self._labels:
                batch[note.name] = inputs.padded(
                    [np.where(x < 0, note.ignored, x) for x in rows], note.ignored
                )
            yield layout.convert(layout.check(batch, whole_set=True)) if rows else layout.empty_batch()

    def fingerprints(self) -> Array:
        return self._tokenised.fingerprints


def _fingerprint(record: Chat | Completion) -> int:
    """Of what is asked, and not of its tokens: a template may write today's date."""
    if isinstance(record, Completion):
        asked = [record.prompt or record.text]
    else:
        asked = [message["content"] for at, message in enumerate(record.messages) if at not in record.answers]
    return hash_bytes(json.dumps(asked).encode())
