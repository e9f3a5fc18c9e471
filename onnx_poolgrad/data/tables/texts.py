"""One or two columns of text as a graph's tokens."""

from __future__ import annotations

import array
import json
import re
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.fingerprints import hash_bytes
from onnx_poolgrad.data.tables.files import Column, TableFile
from onnx_poolgrad.data.tables.numbers import Numbers
from onnx_poolgrad.data.text.padding import TokenInputs
from onnx_poolgrad.data.text.token_file import TokenFile
from onnx_poolgrad.data.text.tokenizer import Tokenizer
from onnx_poolgrad.errors import DataError, UsageError, warn
from onnx_poolgrad.format.interface import PAIRED, is_answer
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import Array

TOKENIZER_KEY = "tokenizer"

_USUAL_LENGTH, _UNLIMITED = 512, 10**6
"""Hugging Face writes a huge length for a model that states none."""
_POSITIONS = re.compile(r"\b(position_embeddings?|wpe)\.weight")


def tokenizer_note(tokenizer: Tokenizer) -> str:
    """For the metadata."""
    config = {key: tokenizer.config.get(key) for key in ("model_max_length", "pad_token")}
    return json.dumps({"definition": tokenizer.definition, "config": config})


def recorded_tokenizer(metadata: Mapping[str, str]) -> Tokenizer:
    with json_entry(metadata, TOKENIZER_KEY) as fields:
        return Tokenizer(fields["definition"], fields["config"])


def takes_pairs(inputs: Iterable[str]) -> bool:
    """Whether each of two texts has inputs of its own, as for the contrastive loss."""
    return any(name.startswith(PAIRED) for name in inputs)


def _positions(graph: ir.Graph) -> int | None:
    """How many a net from transformers has embeddings for. RoBERTa and its kin skip the first two."""
    tables = (node.inputs[0] for node in graph if node.op_type == "Gather")
    sizes = [dims_of(x)[0] for x in tables if x and _POSITIONS.search(x.name or "") and len(dims_of(x)) == 2]
    skipped = 2 * any(node.op_type == "CumSum" for node in graph)
    return min((size - skipped for size in sizes if isinstance(size, int)), default=None)


class _Side:
    """The inputs that take one row of tokens, made from one text or two."""

    def __init__(self, inputs: TokenInputs, columns: list[str]) -> None:
        self.inputs, self.columns = inputs, columns
        self.tokens, self.types = TokenFile(), TokenFile()


class Texts:
    def __init__(
        self, file: TableFile, layout: DataFormat, columns: list[str], tokenizer: Tokenizer, most: int | None
    ) -> None:
        """`most` is the number of tokens at which a row is cut."""
        self._file, self._tokenizer, self.columns = file, tokenizer, columns
        self.numeric: list[str] = []
        is_paired = takes_pairs(layout.types)
        if len(columns) != 2 if is_paired else len(columns) > 2:
            wanted = "two columns" if is_paired else "one column or two"
            raise UsageError(f"the graph takes {wanted} of text, not {len(columns)}; give --text for each")
        if is_paired:
            plain = [name for name in layout.types if not is_answer(name) and not name.startswith(PAIRED)]
            sides = zip((plain, [PAIRED + name for name in plain]), columns, strict=True)
            self._sides = [_Side(TokenInputs(layout, names), [column]) for names, column in sides]
        else:
            self._sides = [_Side(TokenInputs(layout), columns)]
        self._is_length_given = most is not None
        self.max_length = self._checked_length(most, _positions(layout.objective.model.graph))
        self._prints, self._cut = array.array("Q"), 0

    def _checked_length(self, given: int | None, positions: int | None) -> int:
        side, stated = self._sides[0], self._tokenizer.config.get("model_max_length")
        limit = side.inputs.length or (stated if isinstance(stated, int) and stated < _UNLIMITED else None)
        length = given or min(limit or _USUAL_LENGTH, positions or _UNLIMITED)
        if length > (limit or length):
            raise UsageError(f"the maximum length is {length}, but the model takes at most {limit} tokens")
        if length <= (special := self._tokenizer.backend.num_special_tokens_to_add(len(side.columns) > 1)):
            raise UsageError(f"the maximum length is {length}, but the tokenizer adds {special} of its own")
        return length

    def add(self, chunk: Mapping[str, Column], numbers: Numbers) -> None:
        texts = {name: list(map(str.strip, chunk[name].cells)) for name in self.columns}
        self._prints.extend(hash_bytes("\0".join(row).encode()) for row in zip(*texts.values(), strict=True))
        for name, cells in texts.items():
            if "" in cells:
                raise self._file.fault(chunk[name], cells.index(""), "")
        backend = self._tokenizer.backend
        backend.enable_truncation(self.max_length)
        for side in self._sides:
            first, *second = (texts[name] for name in side.columns)
            try:
                encodings = backend.encode_batch_fast(
                    list(zip(first, *second, strict=True)) if second else first
                )
            except Exception as fault:  # The library raises no narrower kind.
                raise DataError(f"the tokenizer fails on {self._file.path}: {fault}") from fault
            tokens = [encoding.ids for encoding in encodings]
            if [] in tokens:
                raise self._file.fault(chunk[side.columns[0]], tokens.index([]), "has no tokens")
            side.tokens.extend(tokens)
            if second:
                side.types.extend([encoding.type_ids for encoding in encodings])
            self._cut += sum(bool(encoding.overflowing) for encoding in encodings)

    def finish(self) -> Array | None:
        """Each sample's length, unless all are padded to the same."""
        lengths: Array = np.maximum.reduce([side.tokens.lengths for side in self._sides])
        self.fingerprints = np.frombuffer(self._prints, np.uint64)
        for side in self._sides:
            side.inputs.longest = int(side.tokens.lengths.max())
        inputs = self._sides[0].inputs
        if not inputs.has_mask and not inputs.length:
            # The net sees the padding, so a text must get the same amount in every batch.
            self.max_length = self.max_length if self._is_length_given else int(lengths.max())
            for side in self._sides:
                side.inputs.length = self.max_length
        if self._cut:
            warn(
                f"{self._cut:,} of the texts in {self._file.path} {'is' if self._cut == 1 else 'are'} cut "
                f"at {self.max_length} tokens; see --max-length"
            )
        return None if inputs.length else lengths

    def read(self, indices: Array) -> Arrays:
        batch: Arrays = {}
        for side in self._sides:
            types = side.types.read(indices) if len(side.columns) > 1 else None
            batch |= side.inputs.arrays(side.tokens.read(indices), self._tokenizer.pad_id, types)
        return batch
