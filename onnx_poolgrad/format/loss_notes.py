"""What a step graph notes of its losses' inputs, since its nodes cannot say what is wrong with one."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import onnx_ir as ir

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.known_values import Array

UNPADDED = "labels_without_padding"
"""In the name of the Where that hands labels on, unless an attention mask hides them."""


class Note(Protocol):
    KEY: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]


_Note = TypeVar("_Note", bound=Note)


@dataclass(frozen=True)
class Probabilities:
    """The target of a binary cross-entropy, which has no lower bound on other numbers."""

    KEY: ClassVar[str] = "onnx_poolgrad.probabilities"

    name: str

    def check(self, target: Array) -> None:
        if (wrong := target[(target < 0) | (target > 1)]).size:
            raise DataError(f"{self.name!r} holds {wrong[0]}; bce expects numbers from 0 to 1")


@dataclass(frozen=True)
class NextTokens:
    """Labels that the graph shifts itself, so that each token is predicted from those before it."""

    KEY: ClassVar[str] = "onnx_poolgrad.next_tokens"

    name: str
    ignored: int


@dataclass(frozen=True)
class Pairs:
    """The loss is contrastive: a cross-entropy on `scale` times the cosines between the pairs' two sides."""

    KEY: ClassVar[str] = "onnx_poolgrad.pairs"

    scale: float


@dataclass(frozen=True)
class UnreadTarget:
    """A loss function has no use for it, so it is no input. Data may have it all the same."""

    KEY: ClassVar[str] = "onnx_poolgrad.unread_targets"

    name: str


def add_note(model: ir.Model, note: Note) -> None:
    notes = [*read_notes(model.metadata_props, type(note)), note]
    model.metadata_props[note.KEY] = json.dumps([dataclasses.asdict(each) for each in notes])


def read_notes(metadata: Mapping[str, str], kind: type[_Note]) -> list[_Note]:
    with json_entry(metadata, kind.KEY, "[]") as notes:
        return [kind(**fields) for fields in notes]
