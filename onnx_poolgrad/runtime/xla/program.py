"""Traces a graph node by node, as one JAX function."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, UnsupportedError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.graph import known_values, traits
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, subgraphs, tensor_of
from onnx_poolgrad.runtime.xla.lowering import REFUSAL, lower
from onnx_poolgrad.runtime.xla.ops import TABLE
from onnx_poolgrad.runtime.xla.ops.table import NARROW, Tensor, is_known, where, wide

_STAY_NARROW = traits.ARITHMETIC | {"Max", "Min", "Neg", "Relu", "Sum", "Where"}
"""On narrow values alone. Any other arithmetic gives float32, so that a loss loses no digits."""


@dataclass
class Scope:
    """The tracing of a graph, or of a body in it."""

    is_mixed: bool
    platform: str
    values: MutableMapping[ir.Value, Tensor] = field(default_factory=dict)
    fault: Tensor = field(default_factory=lambda: np.int32(0))
    """0, or the number of the first complaint that applies, from 1. A program cannot raise."""
    complaints: list[str] = field(default_factory=list)
    node: ir.Node = field(init=False)
    _notes: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def fail_if(self, is_wrong: Tensor, complaint: str, is_whole: bool = False) -> None:
        """The complaint follows the node's name, unless it `is_whole`."""
        if not is_known(is_wrong) or is_wrong:
            self.complaints.append(complaint if is_whole else f"{describe(self.node)} {complaint}")
            self.fault = where((self.fault == 0) & is_wrong, np.int32(len(self.complaints)), self.fault)

    def note(self, x: Tensor, *note: Any) -> None:
        """Leaves something for the node that reads X."""
        self._notes[id(x)] = x, *note

    def noted(self, x: Tensor) -> tuple[Any, ...] | None:
        return self._notes[id(x)][1:] if id(x) in self._notes else None

    def as_declared(self, values: Iterable[ir.Value], tensors: Iterable[Tensor]) -> list[Tensor]:
        return [_typed(x, value.dtype) for value, x in zip(values, tensors, strict=False)]

    def run_body(
        self, body: ir.Graph, inputs: Sequence[Tensor], fault: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        values = collections.ChainMap(dict(zip(body.inputs, inputs, strict=True)), self.values)
        inner = Scope(self.is_mixed, self.platform, values, fault, self.complaints)
        results = inner.run(body)
        return inner.fault, results

    def run(self, graph: ir.Graph) -> list[Tensor]:
        values = self.values
        values.update({x: tensor_of(x).numpy() for x in graph.initializers.values() if x not in values})
        for node in graph:
            self.node = node
            try:
                results = self._results([None if x is None else values[x] for x in node.inputs])
            except UnsupportedError as refusal:
                if not str(refusal).startswith(REFUSAL):  # Else a node in its body has been named.
                    refusal.args = (f"{REFUSAL} {describe(node)}: {refusal}",)
                raise
            except DataError:
                raise
            except (IndexError, TypeError, ValueError, ZeroDivisionError) as fault:
                raise DataError(f"{describe(node)}: {' '.join(str(fault).split())}") from fault
            values.update(zip(node.outputs, results, strict=False))
        return self.as_declared(graph.outputs, (values[y] for y in graph.outputs))

    def _results(self, inputs: list[Tensor]) -> list[Tensor]:
        node, op, given = self.node, TABLE[op_key(self.node)], attributes(self.node)
        is_foreseen = all(x is None or is_known(x) for x in inputs) and not subgraphs(node)
        may_fold = is_foreseen and inputs and not node.domain
        if may_fold and (result := known_values.evaluate(node.op_type, given, inputs)) is not None:
            return [result]
        call = functools.partial(
            op.function, **given, **({"scope": self} if "scope" in op.parameters else {})
        )
        taken = inputs if op.takes_halves else list(map(wide, inputs))
        results = _listed(call(*taken))
        if (
            is_foreseen
            and not all(map(is_known, results))
            and _are_small([*results, *filter(is_known, inputs)])
        ):
            with jax.ensure_compile_time_eval():  # It may yet be needed as a shape.
                results = list(map(np.asarray, _listed(call(*taken))))
        real = [x.dtype for x in inputs if x is not None and jnp.issubdtype(x.dtype, jnp.floating)]
        if node.op_type in _STAY_NARROW and set(real) == {NARROW}:
            results = [results[0].astype(NARROW)]
        return [self._settled(y, value.dtype) for y, value in zip(results, node.outputs, strict=False)]

    def _settled(self, y: Tensor, declared: ir.DataType | None) -> Tensor:
        if not (self.is_mixed and y.dtype == NARROW and declared == ir.DataType.FLOAT):
            y = _typed(y, declared)
        return y if y.size else np.zeros(y.shape, y.dtype)


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _are_small(tensors: Iterable[Tensor]) -> bool:
    return all(x.size <= known_values.LARGEST_TRACKED for x in tensors)


def _typed(x: Tensor, dtype: ir.DataType | None) -> Tensor:
    return x if dtype is None or x.dtype == dtype.numpy() else x.astype(dtype.numpy())


def new_scope(model: ir.Model, platform: str, complaints: list[str]) -> Scope:
    return Scope(precision_in(model.metadata_props) == "mixed", platform, complaints=complaints)


def trace(model: ir.Model, feeds: Mapping[str, Tensor], scope: Scope) -> dict[str, Tensor]:
    """The outputs of a lowered model. A feed may stand in for an initializer. JAX must be in 64-bit mode."""
    graph = model.graph
    given = (*graph.inputs, *graph.initializers.values())
    scope.values.update({x: feeds[x.name] for x in given if x.name in feeds})
    return dict(zip(map(name_of, graph.outputs), scope.run(graph), strict=True))


def as_function(model: ir.Model) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """Takes the model over. The function can be traced, and checks no index."""
    lower(model)

    def function(feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with jax.enable_x64(True):
            return trace(model, feeds, new_scope(model, jax.default_backend(), []))

    return function
