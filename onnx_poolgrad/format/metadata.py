"""Reads and writes what metadata entries hold: JSON, and models as text."""

from __future__ import annotations

import base64
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, PoolGradError


@contextlib.contextmanager
def json_entry(
    metadata: Mapping[str, str], key: str, default: str = "{}", error: type[PoolGradError] = ModelError
) -> Iterator[Any]:
    """The entry's JSON. If the block fails to take it apart, the entry is reported as damaged."""
    try:
        yield json.loads(metadata.get(key, default))
    except (AttributeError, KeyError, TypeError, ValueError) as fault:
        raise error(f"the metadata entry {key} is damaged") from fault


def encode_model(model: ir.Model) -> str:
    return base64.b64encode(ir.serde.serialize_model(model).SerializeToString()).decode()


def decode_model(text: str) -> ir.Model:
    try:
        return ir.serde.deserialize_model(onnx.ModelProto.FromString(base64.b64decode(text)))
    except Exception as fault:  # the three decoders share no narrower base
        raise ValueError("the text holds no model") from fault
