"""Finds the projections that a fused layer computes side by side, such as the query, key and value."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_poolgrad.export.layers import Layer
from onnx_poolgrad.graph.facts import Dim, dims_of
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import attributes, op_key, optional_input
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION
from onnx_poolgrad.graph.walking import uses_past

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_NAME = re.compile(r"gate_up_proj|W?qkv(_proj)?|c_attn")


class Part(NamedTuple):
    """Some of a layer's outputs. The name is empty for all of them."""

    name: str
    start: int
    stop: int

    def renamed(self, whole: str) -> str:
        """What the part would be called, by a name of the fused layer."""
        name, count = _FUSED_NAME.subn(self.name, whole)
        return name if count else f"{whole}.{self.name}"


def parts_of(layer: Layer, names: Sequence[str]) -> list[Part]:
    """None unless the graph shows where they lie. `names` are the layer's."""
    outputs, word = layer.sizes[layer.axis], next(filter(None, map(_FUSED_NAME.search, names)), None)
    if len(layer.sizes) != 2:
        return []

    def keeps_columns(node: ir.Node, _: int) -> bool:
        is_bias = node.op_type == "Add" and any(len(dims_of(x)) == 1 for x in node.inputs)
        is_view = node.op_type in ("Cast", "Identity", "Reshape")
        return (is_bias or is_view) and dims_of(node.outputs[0])[-1:] == [outputs]

    readers = [node for node, _ in uses_past((layer.end or layer.node).outputs[0].uses(), keeps_columns)]
    widths: Sequence[Dim] = ()
    if layer.node.op_type.endswith("Attention"):
        widths = attributes(layer.node).get("qkv_hidden_sizes") or [outputs // 3] * 3
    elif len(readers) == 1 and op_key(readers[0]) == GROUPED_ATTENTION and not optional_input(readers[0], 1):
        given = attributes(readers[0])
        heads = given["num_heads"], given["kv_num_heads"], given["kv_num_heads"]
        widths = [outputs // sum(heads) * count for count in heads]
    elif word and all(node.op_type in ("Slice", "Split") for node in readers):
        readers.sort(key=lambda node: [x % outputs for x in constant_list(optional_input(node, 1)) or ()])
        widths = [(dims_of(y) or [None])[-1] for node in readers for y in node.outputs]
    sizes = [width for width in widths if isinstance(width, int)]
    members = FUSED["gate_up_proj" if word and word[0] == "gate_up_proj" else "qkv_proj"]
    if len(sizes) != len(members) or sum(sizes) != outputs:
        return []
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [Part(name, *ends) for name, ends in zip(members, bounds, strict=True)]
