"""Takes the weights out of a serialized model, and puts them back.

protobuf parses and serializes only whole messages, which takes two more copies of all the weights.
"""

from __future__ import annotations

import io
import operator
from collections.abc import Mapping
from typing import Any, BinaryIO

import onnx

from onnx_poolgrad.io.models.tensors import Tensor

_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}

Piece = bytes | Tensor


def without_weights(file: BinaryIO, smallest: int) -> tuple[onnx.ModelProto, dict[int, range]]:
    """The model less its large initializers' raw data, and where that lies, by the initializer's index.

    Raises a ValueError or a DecodeError if the file is no message.
    """
    model, places = onnx.ModelProto(), {}
    for graph in _merge_all_but("graph", model, file, range(file.seek(0, io.SEEK_END))):
        for tensor in _merge_all_but("initializer", model.graph, file, graph):
            stored = model.graph.initializer.add()
            for raw in _merge_all_but("raw_data", stored, file, tensor)[-1:]:
                if len(raw) < smallest:
                    stored.raw_data = _read(file, raw.start, raw.stop)
                else:
                    places[len(model.graph.initializer) - 1] = raw
    return model, places


def with_weights(model: onnx.ModelProto, weights: Mapping[int, Tensor]) -> list[Piece]:
    """The parts of a model in which the initializers of these indices have the tensors as raw data."""
    tensors = [
        _with("raw_data", [[weights[index]]], stored) if index in weights else [stored.SerializeToString()]
        for index, stored in enumerate(model.graph.initializer)
    ]
    return _with("graph", [_with("initializer", tensors, model.graph)], model)


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _merge_all_but(name: str, message: Any, file: BinaryIO, span: range) -> list[range]:
    """Parses the bytes of `span` into the message. Returns where the items of the field `name` lie."""
    wanted, items = message.DESCRIPTOR.fields_by_name[name].number, []
    parsed = start = span.start
    while file.seek(start) < span.stop:
        number, kind = divmod(read_varint(file), 8)
        if not number or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise ValueError("a field of no known kind")
        given = _FIXED_WIDTHS.get(kind) or read_varint(file)
        if (end := file.tell() + (0 if kind == _VARINT else given)) > span.stop:
            raise ValueError("a field ends after its message")
        if (number, kind) == (wanted, _DELIMITED):
            items.append(range(file.tell(), end))
            message.MergeFromString(_read(file, parsed, start))
            parsed = end
        start = end
    message.MergeFromString(_read(file, parsed, span.stop))
    return items


def _with(name: str, items: list[list[Piece]], message: Any) -> list[Piece]:
    """The message with these items in the field `name`. Fields come by their numbers, as from protobuf."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    before, after = (
        type(message)(**{field.name: x for field, x in message.ListFields() if side(field.number, number)})
        for side in (operator.lt, operator.gt)
    )
    tag = _varint(number * 8 + _DELIMITED)
    pieces = [piece for item in items for piece in (tag + _varint(size_of(item)), *item)]
    return [before.SerializeToString(), *pieces, after.SerializeToString()]


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number without an end")


def _varint(value: int) -> bytes:
    *low, high = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 128 for group in low), high])
