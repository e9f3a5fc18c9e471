"""Gives a step graph its inputs and outputs, under the names that its format promises."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of
from onnx_poolgrad.graph.known_values import contents
from onnx_poolgrad.graph.names import is_provisional
from onnx_poolgrad.graph.nodes import all_graphs
from onnx_poolgrad.graph.shape_inference import assume, declare, declared, is_own_symbol

LOSS = "loss"
LABELS = "labels"
TARGET = "target"
PAIRED = "paired_"
"""Before the name of an input, for the second sample of each pair."""


def name_of(value: ir.Value) -> str:
    return value.name or ""


def is_answer(name: str) -> bool:
    """Whether a data input has the name of a loss's labels or target."""
    return name.rpartition("_")[2] in (LABELS, TARGET)


def public_dims(value: ir.Value) -> list[Dim] | None:
    """The inferred sizes, with the file's own symbols where inference had to make one up."""
    inferred, annotated = fact_of(value).dims, declared(value).dims
    if inferred is None:
        return None
    if annotated is None or len(annotated) != len(inferred):
        return list(inferred)
    pairs = zip(inferred, annotated, strict=True)
    return [named if is_own_symbol(dim) and isinstance(named, str) else dim for dim, named in pairs]


class Interface:
    """Adds inputs and outputs. An inner value gives way if it has a name that one of them needs."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        self.opset = model.opset_imports[""]
        self._holders: dict[str, list[ir.Value]] = {}
        for graph in all_graphs(model.graph):
            for name, value in named_values(graph).items():
                self._holders.setdefault(name, []).append(value)

    def add_input(self, name: str, dtype: ir.DataType, dims: Sequence[Dim] | None) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype))
        self.claim(name, value)
        public = None if dims is None else [None if is_own_symbol(dim) else dim for dim in dims]
        value.shape = None if public is None else ir.Shape(public)
        declare(value, Fact(dtype, public))
        assume(value, Fact(dtype, dims))
        # Data comes before the stored values, so that the file reads as the forward model did.
        first_stored = (index for index, other in enumerate(self.graph.inputs) if other.is_initializer())
        self.graph.inputs.insert(next(first_stored, len(self.graph.inputs)), value)
        return value

    def add_stored_input(self, name: str, default: ir.TensorProtocol) -> ir.Value:
        value = self.add_initializer(name, default)
        self.graph.inputs.append(value)
        return value

    def add_initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self.claim(name, value)
        self.graph.register_initializer(value)
        return value

    def add_output(self, name: str, value: ir.Value, like: ir.Value | None = None) -> ir.Value:
        """Returns the output: what reads it may be cut off there."""
        b = Builder(self.opset, name)
        # A runtime copies through an Identity, so a result of our own is renamed instead.
        is_free = is_provisional(value) and not value.is_graph_output() and contents(value) is None
        (output,) = [value] if is_free else b.multi("Identity", value, outputs=1)
        assume(output, fact_of(like or value))
        self.claim(name, output)
        output.name = name
        self.add_nodes(b)
        self.graph.outputs.append(output)
        return output

    def add_nodes(self, builder: Builder) -> None:
        self.graph.extend([node for node in builder.nodes if node.graph is None])

    def unused_name(self, base: str) -> str:
        return next(name for n in itertools.count(1) if (name := f"{base}_{n}") not in self._holders)

    def claim(self, name: str, value: ir.Value) -> None:
        for holder in self._holders.get(name, []):
            if holder.graph is self.graph and (holder.is_graph_input() or holder.is_graph_output()):
                kind = "a weight" if holder.is_initializer() else "an input or output"
                raise ModelError(
                    f"the step graph needs the name {name!r}, which {kind} of the model has; rename that"
                )
            holder.name = self.unused_name(name)
            self._holders[holder.name] = [holder]
        self._holders[name] = [value]
