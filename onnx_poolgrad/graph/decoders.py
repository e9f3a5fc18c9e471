"""What each input of a language model is for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.facts import dims_of, is_float
from onnx_poolgrad.graph.nodes import op_key
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION
from onnx_poolgrad.graph.walking import uses_past

MASK, POSITIONS = "attention_mask", "position_ids"
PAST_INPUTS = {
    GROUPED_ATTENTION: (3, 4),
    ("", "Attention"): (4, 5),
    (MICROSOFT, "Attention"): (4,),
    (MICROSOFT, "MultiHeadAttention"): (6, 7),
    (MICROSOFT, "QAttention"): (8,),
}
"""Where each fused attention takes its cache."""

Batch = TypeVar("Batch")

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_CACHE = re.compile(r"past|cache|(?<![a-z])present", re.IGNORECASE)
_OF_AN_ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)


@dataclass(frozen=True)
class DecoderInputs:
    tokens: ir.Value
    """[batch, time], or their embeddings."""
    mask: ir.Value | None
    positions: list[ir.Value]
    """Each counts the tokens along its last axis."""
    switches: list[ir.Value]
    """Scalars such as `use_cache_branch`, which are 0 for a run on whole texts."""
    caches: list[ir.Value]
    others: list[ir.Value]


def decoder_inputs(graph: ir.Graph) -> DecoderInputs | None:
    """None if no input holds tokens."""
    data = {value.name or "": value for value in graph.inputs if not value.is_initializer()}
    has_encoder = any(name.startswith(("decoder_", "encoder_")) for name in data)
    mask = data.pop(MASK) if MASK in data and _is_index(data[MASK], 2) and not has_encoder else None
    positions = [
        data.pop(name)
        for name in (POSITIONS, "cache_position")
        if name in data and _is_index(data[name], 1, 2, 3)
    ]
    switches = [data.pop(name) for name, value in list(data.items()) if _is_switch(name, value)]
    # A decoder that computes an encoder's keys only in its first run needs them as data in all others.
    caches = [
        data.pop(name)
        for name, value in list(data.items())
        if _is_cache(name, value, graph) and (switches or not _OF_AN_ENCODER.search(name))
    ]
    named = [name for name in _TOKENS if name in data]
    named += [name for name, value in data.items() if _is_index(value, 2) and "mask" not in name]
    if not named or len(dims_of(tokens := data.pop(named[0]))) < 2:
        return None
    return DecoderInputs(tokens, mask, positions, switches, caches, list(data.values()))


def empty_sizes(cache: ir.Value, tokens: ir.Value, batch: Batch) -> list[Batch | int]:
    """The shape of a cache before the first token. A recurrent state keeps its fixed size."""
    dims, symbol = dims_of(cache), dims_of(tokens)[0]
    is_open = [not isinstance(dim, int) for dim in dims]
    has_batch = not isinstance(symbol, int) and any(is_open)
    first = (dims.index(symbol) if symbol and symbol in dims else is_open.index(True)) if has_batch else None
    return [batch if axis == first else dim if isinstance(dim, int) else 0 for axis, dim in enumerate(dims)]


def is_called_cache(name: str) -> bool:
    return bool(_CACHE.search(name))


def _is_index(value: ir.Value, *ranks: int) -> bool:
    return value.dtype is not None and not is_float(value) and len(dims_of(value)) in ranks


def _is_switch(name: str, value: ir.Value) -> bool:
    is_flag = value.dtype == ir.DataType.BOOL and is_called_cache(name)
    return (is_flag or name.endswith("logits_to_keep")) and value.shape in ([], [1])


def _is_cache(name: str, value: ir.Value, graph: ir.Graph) -> bool:
    """A name is not enough: the model must also give something to feed back."""
    if (rank := len(dims_of(value))) < 3 or "mask" in name:
        return False
    if is_called_cache(name) and any(
        is_called_cache(y.name or "") and len(dims_of(y)) == rank for y in graph.outputs
    ):
        return True
    uses = uses_past(value.uses(), lambda node, index: node.op_type in traits.CASTS and not index)
    return any(
        index in PAST_INPUTS.get(op_key(node), ())
        or (node.op_type == "Concat" and not index and node.outputs[0].is_graph_output() and rank > 3)
        for node, index in uses
    )
