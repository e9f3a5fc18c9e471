"""What a net does to its inputs before its first layer, as scikit-learn's pipelines do."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import Array, constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes
from onnx_poolgrad.graph.walking import uses_past

_KEEPING_PLACES = traits.ARITHMETIC | {"Cast", "Identity", "Scaler"}
_MOVING = traits.MOVING | {"ArrayFeatureExtractor", "Concat"}


def imputes(value: ir.Value, column: int | None = None) -> bool:
    """Whether the net replaces a NaN in this column of a matrix, or anywhere, before it can spread."""
    dtype = value.dtype
    if dtype is not None and not dtype.is_floating_point():
        return False
    return not value.is_graph_output() and all(_is_harmless(*use, column) for use in value.uses())


def without_imputed(model: ir.Model, batch: Mapping[str, Array]) -> dict[str, Array]:
    """With 0 for each NaN that the net replaces, so that those left are faults."""
    cleared = dict(batch)
    for value in model.graph.inputs:
        array = batch.get(value.name or "")
        if array is not None and array.dtype.kind == "f" and (gaps := np.isnan(array)).any():
            for column in np.flatnonzero(gaps.any(0)).tolist() if array.ndim == 2 else [None]:
                gaps[... if column is None else (slice(None), column)] &= imputes(value, column)
            cleared[value.name or ""] = np.where(gaps, 0, array)
    return cleared


def _is_harmless(node: ir.Node, index: int, column: int | None) -> bool:
    if node.op_type == "Imputer":
        return math.isnan(attributes(node).get("replaced_value_float", 0))
    if node.op_type == "Where":
        test = made_by(node.inputs[0], "IsNaN")
        return index == 2 and test is not None and test.inputs[0] is node.inputs[2]
    if node.op_type in _KEEPING_PLACES:
        return imputes(node.outputs[0], column)
    if node.op_type in _MOVING:
        picked = _picked_columns(node) if column is not None else None
        is_dropped = picked is not None and column not in picked
        return is_dropped or all(map(imputes, node.outputs))
    return node.op_type in ("IsNaN", *traits.SHAPE_ONLY)


def _picked_columns(node: ir.Node) -> list[int] | None:
    is_gather = node.op_type == "Gather" and attributes(node).get("axis") in (1, -1)
    if not is_gather and node.op_type != "ArrayFeatureExtractor":
        return None
    places = constant_list(node.inputs[1])
    return places if len(dims_of(node.inputs[0])) == 2 and places and min(places) >= 0 else None


def categories(value: ir.Value) -> tuple[list[str], bool]:
    """The strings that the net's encoders know, and whether they take others too."""
    readers = uses_past(value.uses(), lambda node, _: node.op_type in _MOVING or node.op_type == "Where")
    settings = [attributes(node) for node, _ in readers]
    known = {
        text for given in settings for key in ("cats_strings", "keys_strings") for text in given.get(key, ())
    }
    # skl2onnx imputes strings with an encoder that knows only the empty one.
    strict = [given.get("zeros") == 0 for given in settings if list(given.get("keys_strings", ())) != [""]]
    return sorted(known), not (strict and all(strict))
