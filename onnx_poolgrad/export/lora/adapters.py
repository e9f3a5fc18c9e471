"""Adds adapters to a net.

Each reader of a weight gets a branch that ends in an Add, whose first input is what there was before.
"""

from __future__ import annotations

import itertools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.layers import Layer, opened, readers_past_views, stored_source
from onnx_poolgrad.export.lora import A_SUFFIX, B_SUFFIX, LORA_KEY, Lora
from onnx_poolgrad.export.lora.choosing import Target, choose_targets
from onnx_poolgrad.export.lora.files import note_slots
from onnx_poolgrad.export.lora.parts import Part
from onnx_poolgrad.export.lora.source_modules import SourceModules
from onnx_poolgrad.export.weights.aliases import add_names
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import become_last
from onnx_poolgrad.graph.nodes import attributes, describe, dtype_of, sort


@dataclass(frozen=True)
class Adapter:
    """All adapters of one weight, as one pair of factors."""

    name: str
    a: ir.Value
    b: ir.Value
    scale: float
    axis: int
    """The stored weight's axis of outputs."""
    dropout: float

    def dropped(self, b: Builder, x: ir.Value) -> ir.Value:
        if not self.dropout:
            return x
        return b.Dropout(x, b.constant(self.dropout), b.constant(True))

    def factors(self, b: Builder, flipped: bool, like: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Two matrices whose product, times the scale, is the change to a matrix or to its transpose."""
        if flipped == bool(self.axis):
            return b.cast_like(self.b, like), b.cast_like(self.a, like)
        return b.cast_like(b.transpose(self.a, [1, 0]), like), b.cast_like(b.transpose(self.b, [1, 0]), like)


def add_adapters(
    model: ir.Model, lora: Lora, spared: Sequence[ir.Value] = ()
) -> dict[ir.Value, list[ir.Value]]:
    """Takes an inferred model, and leaves it inferred. Returns each chosen weight with its new tensors."""
    spared = [*spared, *_earlier_adapters(model.graph)]
    interface, modules = Interface(model), SourceModules(model)
    targets = [x for x in choose_targets(model, lora.patterns, modules) if x.layers[0].weight not in spared]
    try:
        slots = {
            x.names_of(part)[0]: modules.slots(x.layers, x.parts, part) for x in targets for part in x.adapted
        }
        note_slots(model, lora, slots)
    except UnsupportedError as reason:
        note_slots(model, lora, str(reason))
    added, merged, branches = {}, dict[str, Any](), []
    for target in targets:
        layer = target.layers[0]
        pairs = [_new_factors(interface, target, part, lora.rank) for part in target.adapted]
        added[layer.weight] = [factor for pair in pairs for factor in pair]
        a, b = _joined(interface, target, pairs)
        adapter = Adapter(
            name_of(layer.weight), a, b, float(lora.alpha / lora.rank), layer.axis, float(lora.dropout)
        )
        # Rounding a quantised weight after merging would undo the training.
        if layer.floats is layer.weight:
            merged[adapter.name] = {"scale": adapter.scale, "axis": adapter.axis}
            if target.adapted != [target.whole]:
                merged[adapter.name]["parts"] = {target.names_of(x)[0]: x.start for x in target.adapted}
        for view in dict.fromkeys(x.floats for x in target.layers if x.end is None):
            # Only when all readers are found, since a layer may read its weight twice.
            for branch in list(_adapt_readers(interface, view, adapter)):
                _add_to_result(*branch)
        branches += [(x, adapter) for x in target.layers if x.end is not None]
    for layer, adapter in branches:
        _adapt_whole_layer(model, layer, adapter)
    model.metadata_props[LORA_KEY] = json.dumps(merged)
    sort(model.graph)
    return added


def _earlier_adapters(graph: ir.Graph) -> list[ir.Value]:
    """A tuned model's own are part of the net now. They get a number, or they would pass for the new ones."""
    stored = graph.initializers
    for name in [name for name in stored if name.endswith((A_SUFFIX, B_SUFFIX))]:
        stored[name].name = next(x for n in itertools.count(1) if (x := f"{name}_{n}") not in stored)
    return [x for name, x in stored.items() if name.rpartition("_")[0].endswith((A_SUFFIX, B_SUFFIX))]


def _new_factors(interface: Interface, target: Target, part: Part, rank: int) -> list[ir.Value]:
    """A is drawn as PEFT does it, from a seed that its name gives."""
    layer, names, factors = target.layers[0], target.names_of(part), []
    inputs = [size for index, size in enumerate(layer.sizes) if index != layer.axis]
    bound = 1 / math.sqrt(max(math.prod(inputs), 1))
    a = np.random.default_rng(zlib.crc32(names[0].encode())).uniform(-bound, bound, [rank, *inputs])
    b = np.zeros([part.stop - part.start, rank, *[1] * (len(inputs) - 1)])
    for suffix, array in ((A_SUFFIX, a), (B_SUFFIX, b)):
        tensor = ir.tensor(array.astype(dtype_of(layer.floats).numpy()))
        factors.append(interface.add_initializer(names[0] + suffix, tensor))
        add_names(factors[-1], [name + suffix for name in names])
    return factors


def _joined(interface: Interface, target: Target, pairs: Sequence[Sequence[ir.Value]]) -> Sequence[ir.Value]:
    """The parts of a fused layer share two products, in which each B lies at its own outputs."""
    if target.adapted == [target.whole]:
        return pairs[0]
    b, outputs = WeightKeepingBuilder(interface.opset, f"{target.names[0]}/lora"), target.whole.stop
    blocks = [
        b.Pad(pair[1], [x.start, 0, outputs - x.stop, 0])
        for x, pair in zip(target.adapted, pairs, strict=True)
    ]
    joined = b.Concat(*(pair[0] for pair in pairs), axis=0), b.Concat(*blocks, axis=1)
    interface.graph.insert_before(interface.graph[0], b.nodes)
    return joined


def _adapt_whole_layer(model: ir.Model, layer: Layer, adapter: Adapter) -> None:
    b = WeightKeepingBuilder(model.opset_imports[""], f"{adapter.name}/lora")
    x = adapter.dropped(b, layer.floats)
    if layer.node.op_type == "ConvInteger":
        change = b.Conv(b.Mul(b.Conv(x, adapter.a, **attributes(layer.node)), adapter.scale), adapter.b)
    else:
        left, right = adapter.factors(b, False, x)
        change = b.MatMul(b.Mul(b.MatMul(x, left), adapter.scale), right)
    _add_to_result(b, opened(model, layer), change)


def _add_to_result(b: Builder, node: ir.Node, change: ir.Value) -> None:
    """The node itself becomes the Add, so that its result stays the value that callers hold."""
    (plain,) = b.copy(node, *node.inputs)
    copy = b.nodes[-1]
    copy.name, node.name = node.name, node.name and f"{node.name}/lora"
    copy.metadata_props.update(node.metadata_props)
    node.metadata_props.clear()
    b.Add(b.shaped_like(plain, node.outputs[0]), change)
    become_last(node, b)


def _adapt_readers(
    interface: Interface, weight: ir.Value, adapter: Adapter
) -> Iterator[tuple[Builder, ir.Node, ir.Value]]:
    """Yields the change to each layer's result. Other readers get the changed weight, as after merging."""
    changed: dict[ir.Value, ir.Value] = {}
    for node, index, flipped in list(readers_past_views(weight)):
        b, view = WeightKeepingBuilder(interface.opset, f"{adapter.name}/lora"), node.inputs[index]
        assert view is not None and view.graph is not None
        if (change := _change_of_result(b, node, index, adapter, flipped)) is not None:
            yield b, node, change
            continue
        if adapter.dropout:
            raise UnsupportedError(
                f"the adapter of {adapter.name!r} can have no dropout, as {describe(node)} takes the weight "
                "whole; leave out --lora-dropout, or that weight"
            )
        if view not in changed:
            changed[view] = b.Add(view, _change_of_weight(b, view, adapter, flipped))
            view.graph.extend(b.nodes)
        node.replace_input_with(index, changed[view])


def _change_of_result(
    b: Builder, node: ir.Node, index: int, adapter: Adapter, flipped: bool
) -> ir.Value | None:
    """What the adapter adds to a layer's result, by way of `rank` channels; None if there is no such way."""
    if node.domain or node.op_type not in ("Conv", "Gather", "Gemm", "MatMul") or index > 1:
        return None
    weight, x = (node.inputs[place] for place in (index, 1 - index))
    if weight is None or x is None or (stored_source(x) is not None and node.op_type != "Gather"):
        return None
    given, scale = attributes(node), adapter.scale
    if node.op_type == "Conv":
        if index != 1 or given.get("group", 1) != 1 or adapter.axis != 0:
            return None
        hidden = b.Conv(adapter.dropped(b, x), b.cast_like(adapter.a, weight), **given)
        return b.Conv(b.Mul(hidden, scale), b.cast_like(adapter.b, weight))
    if len(weight.shape or ()) != 2 or given.get("axis", 0) != 0:
        return None
    if node.op_type == "Gemm":
        scale *= given.get("alpha", 1.0)
        flipped ^= bool(given.get("transB" if index else "transA"))
        x = b.transpose(x, [1, 0]) if given.get("transA" if index else "transB") else x
    left, right = adapter.factors(b, flipped, weight)
    if node.op_type == "Gather":
        return b.MatMul(b.Mul(b.Gather(left, x), scale), right)
    x = adapter.dropped(b, x)
    if index == 1:
        return b.MatMul(b.Mul(b.MatMul(x, left), scale), right)
    return b.MatMul(left, b.Mul(b.MatMul(right, x), scale))


def _change_of_weight(b: Builder, view: ir.Value, adapter: Adapter, flipped: bool) -> ir.Value:
    (rank, *inputs), outputs = b.sizes(adapter.a), b.size(adapter.b, 0)
    change = b.MatMul(
        b.Mul(b.reshape(adapter.b, [outputs, rank]), adapter.scale), b.reshape(adapter.a, [rank, -1])
    )
    order = list(range(1, len(inputs) + 1))
    order.insert(adapter.axis, 0)
    change = b.transpose(b.reshape(change, [outputs, *inputs]), order[::-1] if flipped else order)
    return b.cast_like(change, view)
