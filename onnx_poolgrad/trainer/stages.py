"""Cuts a step graph into stages, which together give what the whole does.

Run whole, a step holds its state twice, so that it can hand back the old one. Run in stages, it decides
first and then writes in place. Gradients can be summed over parts and ranks between the two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.roles import Roles, accumulator_name
from onnx_poolgrad.graph.extraction import extract, named_values
from onnx_poolgrad.graph.facts import Fact, fact_of, static_shape
from onnx_poolgrad.graph.nodes import dtype_of, required_inputs, tensor_of

_SOURCES = (names.FRESH, names.TOTAL, names.CLIPPED)
FACTORS = (names.NEW_FACTOR, names.OLD_FACTOR, names.CLIPPING_FACTOR, names.RATE)


class Stages:
    """A `source` is the prefix of the values that a stage is given: FRESH, TOTAL or CLIPPED."""

    def __init__(self, step: ir.Model, roles: Roles) -> None:
        self._step, self._roles = step, roles
        values, stored = named_values(step.graph), step.graph.initializers
        self._names, self._updated = set(values), roles.trained + roles.moments
        cuts = [source + name for source in (names.FRESH, names.TOTAL) for name in roles.trained]
        if lacking := [x for x in (*FACTORS, names.DIVISORS, names.WEIGHTS_SIZE, *cuts) if x not in values]:
            raise ModelError(f"the graph has lost its recipe's value {lacking[0]!r}; export it again")
        self.gradients = {name: _chosen(values[names.FRESH + name]) for name in roles.trained}
        """By weight, the name under which the backward stage gives its gradient."""
        self.proposals = {name: _chosen(values[name + NEXT_SUFFIX]) for name in roles.state}
        self.sizes = [name for name in (names.WEIGHTS_SIZE, names.MOMENTS_SIZE) if name in values]
        self.statistics_size = [name for name in (names.STATISTICS_SIZE,) if name in values]
        self.blank_loss = np.zeros(static_shape(loss := values[roles.loss]) or (), dtype_of(loss).numpy())
        real = stored[names.ACCUMULATED_SHARE].dtype
        ratios = stored.get(names.ACCUMULATED_RATIOS)
        self.means = 1 if ratios is None else tensor_of(ratios).size
        scalars = (*FACTORS, names.GRADIENT_NORM, *self.sizes, *self.statistics_size)
        self.facts = dict.fromkeys(scalars, Fact(real, [])) | {
            names.RATE: fact_of(stored[names.LEARNING_RATE]),
            names.DIVISORS: Fact(real, [self.means]),
            roles.loss: fact_of(loss),
        }
        """Of the values at which the graph is cut. A file does not tell them."""
        for name in roles.trained:
            wide = Fact(stored[accumulator_name(name)].dtype, fact_of(stored[name]).dims)
            self.facts |= dict.fromkeys([self.gradients[name], *(source + name for source in _SOURCES)], wide)
        self.facts |= {self.proposals[name]: fact_of(stored[name]) for name in roles.state}

    def backward(self) -> ir.Model:
        """The loss, the gradients and their norm, and the proposed statistics and their size."""
        roles = self._roles
        tensors = [*self.gradients.values(), *(self.proposals[name] for name in roles.statistics)]
        part = self.cut([roles.loss, *tensors, names.GRADIENT_NORM, *self.statistics_size], names.TOTAL)
        values = named_values(part.graph)
        for name, gradient in self.gradients.items():
            total = values[names.TOTAL + name]
            if (maker := values[gradient].producer()) is not None:
                part.graph.insert_after(maker, total.consumers())  # while it is still in the cache
            total.replace_all_uses_with(values[gradient])
            part.graph.inputs.remove(total)
        return part

    def decision(self) -> ir.Model:
        """From scalars alone: the status, the factors on the gradients, the rate and the next counters."""
        counters = [name + NEXT_SUFFIX for name in self._roles.scalars if name in names.COUNTERS]
        measures = [self._roles.loss, names.DIVISORS, names.GRADIENT_NORM, *self.statistics_size, *self.sizes]
        return self.cut([names.STATUS, *FACTORS, *counters], None, measures)

    def norm(self, source: str) -> ir.Model:
        return self.cut([names.GRADIENT_NORM], source, FACTORS)

    def accumulation(self, source: str) -> ir.Model:
        totals = {accumulator_name(name): names.TOTAL + name for name in self._roles.trained}
        return self._advancing(totals, source)

    def update(self, source: str) -> ir.Model:
        return self._advancing({name: self.proposals[name] for name in self._updated}, source)

    def trial(self, source: str) -> ir.Model:
        """The sizes of the update's results, of which it keeps none."""
        return self.cut(self.sizes, source, FACTORS)

    def diagnosis(self, source: str) -> ir.Model:
        """A trial with a size for each tensor."""
        return self.cut([names.SIZE + name for name in self._updated], source, FACTORS)

    def _advancing(self, results: Mapping[str, str], source: str) -> ir.Model:
        part = self.cut(list(results.values()), source, FACTORS)
        for name, value in zip(results, part.graph.outputs, strict=True):
            value.name = name + NEXT_SUFFIX
        return part

    def cut(self, outputs: Sequence[str], source: str | None, scalars: Sequence[str] = ()) -> ir.Model:
        # An optimizer of format 1 may have a constant gradient built in, and so read no CLIPPED value.
        cuts = (source + name for name in self._roles.trained if source)
        given = [*scalars, *filter(self._names.__contains__, cuts)]
        part = extract(self._step, list(dict.fromkeys(outputs)), given)
        for value in (*part.graph.inputs, *part.graph.outputs):
            if (fact := self.facts.get(name_of(value))) and fact.dtype and fact.dims is not None:
                value.type, value.shape = ir.TensorType(fact.dtype), ir.Shape(fact.dims)
        if source == names.FRESH:
            _total_late(part.graph)
        return part


def _chosen(value: ir.Value) -> str:
    """What the Where that gives this value takes if its condition holds. It may work in a wider type."""
    node = value.producer()
    if node is not None and node.op_type == "Cast":
        widened = _operand(required_inputs(node, 1)[0], 1)
        return name_of(_operand(widened, 0))
    return name_of(_operand(value, 1))


def _operand(value: ir.Value, index: int) -> ir.Value:
    node = value.producer()
    if node is None or node.op_type not in ("Cast", "Where"):
        raise ModelError(f"{value.name!r} does not come from the graph's recipe; export it again")
    return required_inputs(node, index + 1)[index]


def _total_late(graph: ir.Graph) -> None:
    """The graph makes all totals for their norm. A stage that has the norm needs only one at a time."""
    for node in list(graph):
        if name_of(total := node.outputs[0]).startswith(names.TOTAL) and (readers := total.consumers()):
            products = [maker for maker in node.predecessors() if maker.op_type == "Mul"]
            graph.insert_before(readers[0], [*products, node])
