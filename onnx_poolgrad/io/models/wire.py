"""Takes the weights out of a serialized model, and puts them back.

protobuf parses and serializes only whole messages, which takes two more copies of all the weights.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import onnx

from onnx_poolgrad.io.models.tensors import Tensor

_TO_INITIALIZERS = (onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}

Piece = bytes | Tensor


class _Field(NamedTuple):
    number: int
    """0 unless it is a message or bytes."""
    start: int
    payload: int
    end: int


def without_weights(file: BinaryIO, smallest: int) -> tuple[bytes, dict[int, range]]:
    """The model less its large initializers' raw data, and where that lies, by the initializer's index.

    Raises a ValueError if the file is no message.
    """
    places: dict[int, range] = {}

    def strip(index: int, tensor: _Field) -> list[Piece]:
        raw = [field for field in _fields(file, tensor.payload, tensor.end) if field.number == _RAW_DATA]
        if len(raw) != 1 or raw[0].end - raw[0].payload < smallest:
            return [_read(file, tensor.payload, tensor.end)]
        places[index] = range(raw[0].payload, raw[0].end)
        return [_read(file, tensor.payload, raw[0].start), _read(file, raw[0].end, tensor.end)]

    return b"".join(piece for piece in _edited(file, strip) if isinstance(piece, bytes)), places


def with_weights(model: bytes, weights: Mapping[int, Tensor]) -> list[Piece]:
    """The parts of a model in which the initializers of these indices have the tensors as raw data."""
    file = io.BytesIO(model)

    def fill(index: int, tensor: _Field) -> list[Piece]:
        if index not in weights:
            return [model[tensor.payload : tensor.end]]
        (raw,) = [field for field in _fields(file, tensor.payload, tensor.end) if field.number == _RAW_DATA]
        data = _delimited(_RAW_DATA, [weights[index]])
        return [model[tensor.payload : raw.start], *data, model[raw.end : tensor.end]]

    return _edited(file, fill) if weights else [model]


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _edited(file: BinaryIO, edit: Callable[[int, _Field], list[Piece]]) -> list[Piece]:
    """The model, with what `edit` gives in place of each initializer of the main graph."""
    count = 0

    def walk(start: int, end: int, path: tuple[int, ...]) -> list[Piece]:
        nonlocal count
        pieces: list[Piece] = []
        for field in [field for field in _fields(file, start, end) if field.number == path[0]]:
            if path[1:]:
                inner = walk(field.payload, field.end, path[1:])
            else:
                inner, count = edit(count, field), count + 1
            pieces += [_read(file, start, field.start), *_delimited(field.number, inner)]
            start = field.end
        return [*pieces, _read(file, start, end)]

    return walk(0, file.seek(0, io.SEEK_END), _TO_INITIALIZERS)


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, kind = divmod(read_varint(file), 8)
        if not number or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise ValueError("a field of no known kind")
        given = _FIXED_WIDTHS.get(kind) or read_varint(file)
        payload = file.tell()
        following = payload + (0 if kind == _VARINT else given)
        if following > end:
            raise ValueError("a field ends after its message")
        yield _Field(number if kind == _DELIMITED else 0, start, payload, following)
        start = following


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


def _delimited(number: int, pieces: list[Piece]) -> list[Piece]:
    return [_varint(number * 8 + _DELIMITED) + _varint(size_of(pieces)), *pieces]


def _varint(value: int) -> bytes:
    *low, high = [value >> shift & 127 for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 128 for group in low), high])
