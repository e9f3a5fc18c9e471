"""Low-rank adapters: a weight W acts as W + alpha / rank * B @ A, and only A and B are trained.

A is [rank, inputs...] and B is [outputs, rank, 1...], as in PEFT, however the weight is stored. Each reader
of the weight gets a branch that ends in an Add, whose first input is what there was before. The inference
model drops those branches and adds the product to the weight, unless that is quantised.
"""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.arguments import is_integer
from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.export.layers import Layer, layers_of, opened, stored_source, view_flips
from onnx_poolgrad.export.patterns import Finder
from onnx_poolgrad.export.weights.aliases import Aliases, add_names
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.editing import become_last, take_over
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs, tensor_of
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import reads_items, uses_past

LORA_KEY = "onnx_poolgrad.lora"
A_SUFFIX, B_SUFFIX = ".lora_A", ".lora_B"
DEFAULT_RANK, DEFAULT_ALPHA = 8, 16

_HIGHEST_RANK = 4096


@dataclass(frozen=True)
class Lora:
    patterns: Sequence[str] = ()
    rank: int = DEFAULT_RANK
    alpha: float = DEFAULT_ALPHA

    def __post_init__(self) -> None:
        rank, alpha = self.rank, self.alpha
        if not is_integer(rank) or not 1 <= rank <= _HIGHEST_RANK:
            raise UsageError(f"the LoRA rank is {rank!r}, expected an integer from 1 to {_HIGHEST_RANK}")
        if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
            raise UsageError(f"the LoRA alpha is {alpha!r}, expected a finite number above 0")
        if not self.patterns and (rank, alpha) != (DEFAULT_RANK, DEFAULT_ALPHA):
            raise UsageError("a LoRA rank or alpha needs --lora, to name the weights")


@dataclass(frozen=True)
class Adapter:
    a: ir.Value
    b: ir.Value
    scale: float
    axis: int
    """The stored weight's axis of outputs."""

    @classmethod
    def new(cls, interface: Interface, layer: Layer, lora: Lora) -> Adapter:
        """A is drawn as PEFT does it, from a seed that the weight's name gives."""
        name, sizes, axis, dtype = name_of(layer.weight), layer.sizes, layer.axis, dtype_of(layer.floats)
        inputs = [size for index, size in enumerate(sizes) if index != axis]
        bound = 1 / math.sqrt(max(math.prod(inputs), 1))
        a = np.random.default_rng(zlib.crc32(name.encode())).uniform(-bound, bound, [lora.rank, *inputs])
        b = np.zeros([sizes[axis], lora.rank, *[1] * (len(sizes) - 2)])
        first, second = (
            interface.add_initializer(name + suffix, ir.tensor(array.astype(dtype.numpy())))
            for suffix, array in ((A_SUFFIX, a), (B_SUFFIX, b))
        )
        return cls(first, second, float(lora.alpha / lora.rank), axis)

    def factors(self, b: Builder, flipped: bool, like: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Two matrices whose product, times the scale, is the change to a matrix or to its transpose."""
        if flipped == bool(self.axis):
            return b.cast_like(self.b, like), b.cast_like(self.a, like)
        return b.cast_like(b.transpose(self.a, [1, 0]), like), b.cast_like(b.transpose(self.b, [1, 0]), like)


def add_adapters(model: ir.Model, lora: Lora, spared: Sequence[ir.Value] = ()) -> dict[ir.Value, Adapter]:
    """Takes an inferred model, and leaves it inferred. Returns each chosen weight with its adapter."""
    interface, aliases = Interface(model), Aliases(model)
    layers = [
        each for each in _chosen_layers(model.graph, lora.patterns, aliases) if each.weight not in spared
    ]
    adapters: dict[ir.Value, Adapter] = {}
    merged = {}
    for layer in layers:
        if layer.weight not in adapters:
            new = adapters[layer.weight] = Adapter.new(interface, layer, lora)
            for factor, suffix in ((new.a, A_SUFFIX), (new.b, B_SUFFIX)):
                add_names(factor, [name + suffix for name in aliases.of(layer.weight)])
            # Rounding a quantised weight after merging would undo the training.
            if layer.floats is layer.weight:
                merged[name_of(layer.weight)] = {"scale": new.scale, "axis": new.axis}
    model.metadata_props[LORA_KEY] = json.dumps(merged)
    for view, weight in {layer.floats: layer.weight for layer in layers if layer.end is None}.items():
        # Only when all readers are found, since a layer may read its weight twice.
        for branch in list(_adapt_readers(interface, view, adapters[weight], flipped=False)):
            _add_to_result(*branch)
    for layer in (layer for layer in layers if layer.end is not None):
        adapter, x = adapters[layer.weight], layer.floats
        b = WeightKeepingBuilder(interface.opset, name_of(layer.weight) + "/lora")
        if layer.node.op_type == "ConvInteger":
            change = b.Conv(b.Mul(b.Conv(x, adapter.a, **attributes(layer.node)), adapter.scale), adapter.b)
        else:
            left, right = adapter.factors(b, False, x)
            change = b.MatMul(b.Mul(b.MatMul(x, left), adapter.scale), right)
        _add_to_result(b, opened(model, layer), change)
    return adapters


def _add_to_result(b: Builder, node: ir.Node, change: ir.Value) -> None:
    """The node itself becomes the Add, so that its result stays the value that callers hold."""
    (plain,) = b.copy(node, *node.inputs)
    copy = b.nodes[-1]
    copy.name, node.name = node.name, node.name and f"{node.name}/lora"
    copy.metadata_props.update(node.metadata_props)
    node.metadata_props.clear()
    b.Add(b.shaped_like(plain, node.outputs[0]), change)
    become_last(node, b)


def merge_adapters(forward: ir.Model, step: ir.Model) -> None:
    """Moves the adapters of a step graph's recorded net into its weights, each computed when it is read."""
    stored = forward.graph.initializers
    with json_entry(step.metadata_props, LORA_KEY) as noted:
        entries = [(name, float(entry["scale"]), int(entry["axis"])) for name, entry in noted.items()]
    for name, scale, axis in entries:
        values = [stored.get(name + suffix) for suffix in ("", A_SUFFIX, B_SUFFIX)]
        weight, a, b = (None if value is None else value.const_value for value in values)
        if weight is None or a is None or b is None:
            raise ModelError(f"the step graph has lost {name!r} or its adapter")
        for addition, _ in uses_past(stored[name + B_SUFFIX].uses(), lambda node, _: node.op_type != "Add"):
            _pass_over(addition)
        merged = functools.partial(_merged, weight, a, b, scale, axis)
        stored[name].const_value = ir.LazyTensor(
            merged, weight.dtype, ir.Shape(weight.shape.numpy()), name=name
        )
    remove_unused(forward.graph)


def _chosen_layers(graph: ir.Graph, patterns: Sequence[str], aliases: Aliases) -> list[Layer]:
    """A weight that some layer reads in floats is adapted before any quantisation."""
    layers = list(layers_of(graph))
    plain = {layer.weight for layer in layers if layer.floats is layer.weight}
    layers = [layer for layer in layers if layer.floats is layer.weight or layer.weight not in plain]
    names = {layer.weight: aliases.of(layer.weight) for layer in layers}
    # A name in full may be any stored matrix, such as an embedding.
    for weight in filter(None, map(graph.initializers.get, patterns)):
        sizes, readers = tensor_of(weight).shape.numpy(), weight.consumers()
        if weight not in names and is_float(weight) and len(sizes) >= 2 and readers:
            axis = int(any(node.op_type == "Gather" for node in readers))
            layers.append(Layer(readers[0], weight, sizes, axis, weight))
            names[weight] = [name_of(weight)]
    chosen = set(Finder(names).matching(patterns, "--lora", "MatMul, Gemm or Conv, nor the weight of one"))
    return [layer for layer in layers if layer.weight in chosen]


def _adapt_readers(
    interface: Interface, view: ir.Value, adapter: Adapter, flipped: bool
) -> Iterator[tuple[Builder, ir.Node, ir.Value]]:
    """Yields the change to each layer's result. Other readers get the changed weight, as after merging."""
    whole = None
    for node, index in list(view.uses()):
        if not reads_items(node, index):
            continue
        is_here = node.graph is interface.graph
        b = WeightKeepingBuilder(interface.opset, name_of(adapter.a).removesuffix(A_SUFFIX) + "/lora")
        if is_here and (flips := view_flips(node)) is not None:
            yield from _adapt_readers(interface, node.outputs[0], adapter, flipped != flips)
        elif is_here and (change := _change_of_result(b, node, index, adapter, flipped)) is not None:
            yield b, node, change
        else:
            if whole is None:
                whole = b.Add(view, _change_of_weight(b, view, adapter, flipped))
                if (maker := view.producer()) is None:
                    interface.graph.insert_before(interface.graph[0], b.nodes)
                else:
                    interface.graph.insert_after(maker, b.nodes)
            node.replace_input_with(index, whole)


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
        hidden = b.Conv(x, b.cast_like(adapter.a, weight), **given)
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


def _pass_over(addition: ir.Node) -> None:
    plain, (total,) = required_inputs(addition, 1)[0], addition.outputs
    if stored_source(plain) is None:
        take_over(total, plain)
    else:
        total.replace_all_uses_with(plain)


def _merged(
    weight: ir.TensorProtocol, a: ir.TensorProtocol, b: ir.TensorProtocol, scale: float, axis: int
) -> ir.TensorProtocol:
    wide = np.float64 if weight.dtype == ir.DataType.DOUBLE else np.float32
    first: Array = a.numpy().astype(wide)
    second: Array = b.numpy().astype(wide)
    total = np.moveaxis(np.tensordot(scale * second.reshape(second.shape[:2]), first, 1), 0, axis)
    total += weight.numpy().astype(wide, copy=False)
    return ir.tensor(np.ascontiguousarray(total, weight.dtype.numpy()))
