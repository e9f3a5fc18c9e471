"""Traces a graph node by node, as one JAX function."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, UnsupportedError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.editing import needed_for
from onnx_poolgrad.graph.nodes import attributes, captured, describe, is_used, op_key, subgraphs, tensor_of
from onnx_poolgrad.runtime.xla.lowering import REFUSAL, form_for, lower
from onnx_poolgrad.runtime.xla.ops import TABLE
from onnx_poolgrad.runtime.xla.ops.control_flow import Tape, read_tape
from onnx_poolgrad.runtime.xla.ops.sequences import Stack, unstacked
from onnx_poolgrad.runtime.xla.ops.table import (
    NARROW,
    DependsOnData,
    Scope,
    Tensor,
    forecast,
    foreseen,
    foretell,
    is_known,
    wide,
)

_FLOAT16 = ir.DataType.FLOAT16
_STAY_NARROW = traits.ARITHMETIC | {"Max", "Min", "Neg", "Relu", "Sum", "Where"}
"""On narrow values alone. Any other arithmetic gives float32, so that a loss loses no digits."""


class Trace(Scope):
    """The tracing of a graph, or of a body in it."""

    def as_declared(self, values: Iterable[ir.Value], tensors: Iterable[Tensor]) -> list[Tensor]:
        return [_typed(x, value.dtype) for value, x in zip(values, tensors, strict=False)]

    def run_body(
        self, body: ir.Graph, inputs: Sequence[Tensor], fault: Tensor, wanted: Sequence[ir.Value] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        values = collections.ChainMap(dict(zip(body.inputs, inputs, strict=True)), self.values)
        inner = replace(self, values=values, fault=fault, _notes={})
        results = inner.run(body, wanted)
        return inner.fault, results

    def in_each_turn(self, wanted: Sequence[ir.Value | None]) -> tuple[Tensor, list[list[Tensor]]]:
        if self.counter is None:
            raise DependsOnData
        (counter, count), nodes, turns = self.counter, dict[ir.Node, None](), []

        def visit(x: ir.Value) -> None:
            if x is not counter and not forecast(self.values[x]) and (node := x.producer()) not in nodes:
                if node is None or subgraphs(node) or self.values[x].size > known_values.LARGEST_TRACKED:
                    raise DependsOnData
                for source in filter(None, node.inputs):
                    visit(source)
                nodes[node] = None

        for x in filter(None, wanted):
            visit(x)
        for number in range(count):
            values = collections.ChainMap(
                {counter: np.full(self.values[counter].shape, number, np.int64)}, self.values
            )
            replace(self, values=values, complaints=[])._run_nodes(nodes)
            turns.append([x and values[x] for x in wanted])
        return self.values[counter].reshape(()), turns

    def run(self, graph: ir.Graph, wanted: Sequence[ir.Value] = ()) -> list[Tensor]:
        values, outputs = self.values, wanted or graph.outputs
        values.update({x: tensor_of(x).numpy() for x in graph.initializers.values() if x not in values})
        self._run_nodes(needed_for(list(graph), wanted) if wanted else graph)
        return self.as_declared(outputs, (values[y] for y in outputs))

    def _run_nodes(self, nodes: Iterable[ir.Node]) -> None:
        values = self.values
        for node in nodes:
            self.node = node
            try:
                results = self._results([None if x is None else values[x] for x in node.inputs])
            except UnsupportedError as refusal:
                if not str(refusal).startswith(REFUSAL):  # Else a node in its body has been named.
                    refusal.args = (f"{REFUSAL} {describe(node)}: {refusal}",)
                raise
            except KeyError as choice:
                raise UnsupportedError(f"{REFUSAL} {describe(node)}: it has no {choice} there") from choice
            except DataError:
                raise
            except (IndexError, TypeError, ValueError, ZeroDivisionError) as fault:
                raise DataError(f"{describe(node)}: {' '.join(str(fault).split())}") from fault
            values.update(zip(node.outputs, results, strict=False))
            self._foretell(results)

    def _results(self, inputs: list[Tensor]) -> list[Tensor]:
        node, given = self.node, attributes(self.node)
        if any(isinstance(x, Tape) for x in inputs):
            return [read_tape(*inputs, scope=self)]
        if (op := TABLE.get(op_key(node))) is None:
            body, fed = form_for(node, list(map(_described, node.inputs, inputs)), self.opset)
            self.fault, results = self.run_body(body, [inputs[index] for index in fed], self.fault)
            return [results.pop(0) if is_used(y) else None for y in node.outputs]
        may_fold = inputs and not node.domain and all(x is None or is_known(x) for x in inputs)
        if may_fold and (result := known_values.evaluate(node.op_type, given, inputs)) is not None:
            return [result]
        given |= {"scope": self} if "scope" in op.parameters else {}
        taken = map(_rounded, node.inputs, inputs) if op.takes_halves else map(wide, inputs)
        results = _listed(op.function(*taken, **given))
        if node.op_type in _STAY_NARROW and {x.dtype for x in inputs if x.dtype != bool} == {NARROW}:
            results = [results[0].astype(NARROW)]
        stays_wide = not op.takes_halves and not node.domain
        return [self._settled(y, x.dtype, stays_wide) for y, x in zip(results, node.outputs, strict=False)]

    def _settled(self, y: Tensor, declared: ir.DataType | None, stays_wide: bool) -> Tensor:
        """As on the CPU, a chain of arithmetic in float16 is rounded only at its end, and cannot overflow."""
        if not _is_tensor(y):
            return y
        is_held_narrow = self.is_mixed and (y.dtype, declared) == (NARROW, ir.DataType.FLOAT)
        if not is_held_narrow and not (stays_wide and (y.dtype, declared) == (np.float32, _FLOAT16)):
            y = _typed(y, declared)
        return y if y.size else np.zeros(y.shape, y.dtype)

    def _foretell(self, results: Sequence[Tensor]) -> None:
        node, settings = self.node, (self.is_mixed, self.platform, self.opset)
        sources = {}
        for x in filter(None, (*node.inputs, *captured(node))):
            if (source := forecast(self.values[x])) is None:
                return
            sources[x] = source

        @functools.cache
        def contents() -> list[Tensor]:
            """It holds no tracer, which it would keep alive."""
            scope = Trace(*settings, {x: source() for x, source in sources.items()}, node=node)
            with jax.ensure_compile_time_eval():
                found = scope._results([x and scope.values[x] for x in node.inputs])
            return list(map(np.asarray, found))

        for index, y in enumerate(results):
            foretell(y, functools.partial(lambda index: contents()[index], index))


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _is_tensor(x: Any) -> bool:
    """Rather than a sequence, or an optional that is empty."""
    return hasattr(x, "dtype")


def _typed(x: Tensor, dtype: ir.DataType | None) -> Tensor:
    if isinstance(x, list | Stack):
        return (
            replace(x, items=_typed(x.items, dtype))
            if isinstance(x, Stack)
            else [_typed(y, dtype) for y in x]
        )
    return x if dtype is None or not _is_tensor(x) or x.dtype == dtype.numpy() else x.astype(dtype.numpy())


def _rounded(value: ir.Value | None, x: Tensor) -> Tensor:
    return _typed(x, _FLOAT16) if value is not None and value.dtype == _FLOAT16 else x


def _described(value: ir.Value | None, x: Tensor) -> ir.Value | None:
    """All that is known of an input now. Small integers may be sizes, so they are worked out."""
    if value is None or not _is_tensor(x):
        return value and ir.Value(type=value.type)
    is_small = x.size <= known_values.LARGEST_TRACKED
    x = foreseen(x) if is_small and x.dtype.kind in "bi" else x
    dtype = value.dtype or ir.DataType.from_numpy(x.dtype)
    contents = ir.Tensor(np.asarray(x, dtype.numpy())) if is_small and is_known(x) else None
    return ir.Value(type=ir.TensorType(dtype), shape=ir.Shape(x.shape), const_value=contents)


def new_scope(model: ir.Model, platform: str, complaints: list[str]) -> Trace:
    is_mixed = precision_in(model.metadata_props) == "mixed"
    return Trace(is_mixed, platform, model.opset_imports[""], complaints=complaints)


def trace(model: ir.Model, feeds: Mapping[str, Tensor], scope: Trace) -> dict[str, Tensor]:
    """The outputs of a lowered model. A feed may stand in for an initializer. JAX must be in 64-bit mode."""
    graph = model.graph
    given = (*graph.inputs, *graph.initializers.values())
    scope.values.update({x: feeds[name_of(x)] for x in given if x.name in feeds})
    for x in graph.initializers.values():
        if not x.is_graph_input():
            foretell(feeds.get(name_of(x)), tensor_of(x).numpy)
    results = dict(zip(map(name_of, graph.outputs), map(unstacked, scope.run(graph)), strict=True))
    for name in (name for name, y in results.items() if isinstance(y, Tape)):
        raise UnsupportedError(f"{REFUSAL} the Loop that gives {name!r}: {DependsOnData('its length')}")
    return results


def as_function(model: ir.Model) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """Takes the model over. The function can be traced, and checks no index."""
    lower(model)

    def function(feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with jax.enable_x64(True):
            return trace(model, feeds, new_scope(model, jax.default_backend(), []))

    return function
