"""Makes a decoder's mask and positions optional, and moves each row's padding to its end."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.graph.builder import Builder, Operand
from onnx_poolgrad.graph.decoders import (
    DecoderInputs,
)
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of
from onnx_poolgrad.graph.nodes import dtype_of, rank_of
from onnx_poolgrad.graph.padding_masks import padding_last
from onnx_poolgrad.graph.shape_inference import declare, infer_model
from onnx_poolgrad.graph.walking import reads_items

_COUNTED = -1
"""The default of `position_ids`, which stands for the number of tokens before each."""


def take_any_padding(
    model: ir.Model, inputs: DecoderInputs, moves: bool, outputs: Mapping[str, ir.Value]
) -> dict[str, ir.Value]:
    """If it `moves` the padding, the labels move too. Returns the net's outputs, in the caller's order."""
    graph, tokens, mask = model.graph, inputs.tokens, inputs.mask
    positions = next((x for x in inputs.positions if x.is_graph_input()), None)
    labels = [x for x in graph.inputs if is_answer(name_of(x)) and not x.is_initializer()]
    uses = {x: list(x.uses()) for x in (tokens, mask, positions, *labels) if x is not None}
    b, new = Builder(model.opset_imports[""], "padding"), {}
    sizes, ranks, order = b.sizes(tokens, 2), None, None
    if mask is not None:
        _make_optional(mask, 1)
        # A mask that is given may also cover tokens that the net puts in front.
        wanted = sizes if moves else b.Where(b.Equal(b.Size(mask), 1), sizes, b.constant(1))
        new[mask] = _expanded(b, mask, wanted, moves)
        ranks, order = padding_last(b, b.cast(b.cast(new[mask], ir.DataType.BOOL), ir.DataType.INT64))
    if positions is not None:
        _make_optional(positions, _COUNTED)
        counted = b.arange(sizes[1]) if ranks is None else b.Slice(ranks, [-sizes[1]], [2**31], [1])
        given = _expanded(b, positions, sizes, True)
        new[positions] = b.Where(b.Equal(given, _COUNTED), b.cast_like(counted, given), given)
    if moves and order is not None:
        new = {x: _moved(b, new.get(x, x), order) for x in uses}
    for old, value in new.items():
        for node, index in uses[old]:
            if old.is_initializer() or reads_items(node, index):
                node.replace_input_with(index, value)
    graph.insert_before(graph[0], b.nodes)
    if moves and ranks is not None:
        b = Builder(b.opset, "padding")
        outputs = {name: _moved_back(b, y, ranks, dims_of(tokens)[1]) for name, y in outputs.items()}
        graph.extend(b.nodes)
    infer_model(model)
    return dict(outputs)


def _make_optional(value: ir.Value, default: int) -> None:
    """Its sizes lose their names, which would make a runtime expect the tokens' sizes."""
    assert value.graph is not None
    value.const_value = ir.tensor(np.full((1, 1), default, dtype_of(value).numpy()), name=value.name)
    value.graph.register_initializer(value)
    value.shape = ir.Shape([None, None])
    declare(value, fact_of(value))


def _expanded(b: Builder, x: ir.Value, sizes: Operand, is_exact: bool) -> ir.Value:
    """The Reshape fails on other sizes, and shows inference which they are."""
    wide = b.Expand(x, sizes)
    return b.Reshape(wide, sizes) if is_exact else wide


def _moved_back(b: Builder, y: ir.Value, ranks: ir.Value, time: Dim) -> ir.Value:
    if len(dims := dims_of(y)) != 3:
        return y
    order = [0, 2, 1] if dims[1] != time == dims[2] else [0, 1, 2]
    return b.transpose(_moved(b, b.transpose(y, order), ranks), order)


def _moved(b: Builder, x: ir.Value, order: ir.Value) -> ir.Value:
    if rank_of(x) == 2:
        return b.GatherElements(x, order, axis=1)
    return b.GatherND(x, b.Unsqueeze(order, [2]), batch_dims=1)
