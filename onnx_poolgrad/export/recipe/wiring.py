"""Puts the recipe between a step graph's gradients and its optimizer, and before each `_next` output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, warn
from onnx_poolgrad.export.randomness import draw_from_step_count
from onnx_poolgrad.export.recipe.decisions import Decisions, first_values
from onnx_poolgrad.export.recipe.scaling import largest_scale, ones_like
from onnx_poolgrad.export.recipe.shares import add_divisors
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.roles import Roles, accumulator_name
from onnx_poolgrad.graph.bodies import as_body, control_flow, inner_builder
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import needed_for
from onnx_poolgrad.graph.facts import Fact, fact_of
from onnx_poolgrad.graph.names import give_provisional_name
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.shape_inference import assume, declare

_HALF, _FLOAT, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE
_HALF_TO_FLOAT_RANGE = 2.0**112 * 65536 / 65520
"""Times this, what would round to infinity in float16 does so in float32."""


def add_recipe(model: ir.Model) -> None:
    """Takes a sorted step graph with an optimizer. The new nodes have yet to be compiled."""
    _Wiring(model).run()


class _Wiring:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._graph = model, model.graph
        self._roles, self._interface = Roles(model.graph), Interface(model)
        self._b = Builder(self._interface.opset, "recipe")
        self._stored = {name_of(value): value for value in model.graph.inputs}
        self._results = {name_of(value): value for value in model.graph.outputs}
        is_double = any(self._stored[name].dtype == _DOUBLE for name in self._roles.trained)
        self._real = _DOUBLE if is_double else _FLOAT
        self._cast = functools.cache(self._b.cast)

    def run(self) -> None:
        b, roles, graph = self._b, self._roles, self._graph
        gradients = {name: self._results[name + GRAD_SUFFIX] for name in roles.trained}
        optimizer = self._optimizer_nodes(gradients.values())
        decisions = self._begin()
        totals = {name: self._total(name, gradient, decisions) for name, gradient in gradients.items()}
        norms = [b.cast(b.L2Norm(total, domain=DOMAIN), self._real) for total in totals.values()]
        norm = b.Reshape(b.L2Norm(b.Concat(*norms, axis=0), domain=DOMAIN), b.vector([]))
        factor = self._named(names.CLIPPING_FACTOR, decisions.clipping_factor(norm))
        statistics = self._sum_of_sizes(names.STATISTICS_SIZE, roles.statistics)
        rate = self._named(names.RATE, decisions.rate())
        _redirect(self._stored[names.LEARNING_RATE], dict.fromkeys(optimizer, rate))
        self._interface.add_nodes(b)
        graph.insert_after(graph[-1], list(optimizer))
        for name, gradient in gradients.items():
            self._clip(name, gradient, totals[name], factor, optimizer)
        update = b.Add(
            self._sum_of_sizes(names.WEIGHTS_SIZE, roles.trained),
            self._sum_of_sizes(names.MOMENTS_SIZE, roles.moments),
        )
        loss = b.reshape(b.cast(graph.outputs[0], self._real), []) if roles.has_loss else norm
        verdict = decisions.verdict(loss, norm, statistics, update)
        for name in roles.state:
            self._guard(name, verdict.moves_statistics if name in roles.statistics else verdict.updates)
        outputs = {name + NEXT_SUFFIX: value for name, value in verdict.counters.items()}
        outputs |= self._accumulated(totals, verdict.accumulates)
        self._interface.add_nodes(b)
        for name, value in (outputs | {names.GRADIENT_NORM: norm, names.STATUS: verdict.status}).items():
            self._interface.add_output(name, value)
        draw_from_step_count(self._interface, self._stored[names.STEPS])

    def _optimizer_nodes(self, gradients: Iterable[ir.Value]) -> dict[ir.Node, int]:
        """Those after the gradients, with their places in the graph."""
        roles, nodes = self._roles, list(self._graph)
        earlier = [self._results[name + NEXT_SUFFIX] for name in roles.statistics]
        backward = set(needed_for(nodes, [self._graph.outputs[0], *gradients, *earlier]))
        proposed = [self._results[name + NEXT_SUFFIX] for name in roles.trained + roles.moments]
        makers = {gradient.producer() for gradient in gradients}
        update = needed_for([node for node in nodes if node not in makers], proposed)
        if any(x is not None and x.name in roles.data for node in update for x in node.inputs):
            raise ModelError(
                "the graph's optimizer reads more of a batch than its gradients; export it again"
            )
        return {node: place for place, node in enumerate(update) if node not in backward}

    def _begin(self) -> Decisions:
        """Adds the recipe's inputs, and the loss scale to the backward pass."""
        b, graph = self._b, self._graph
        has_loss = self._roles.has_loss
        seed = self._stored.get(self._roles.loss + GRAD_SUFFIX) if has_loss else None
        if seed is not None and not seed.is_initializer():
            seed.const_value = ones_like(seed)
            graph.register_initializer(seed)
        most = largest_scale(graph, seed)
        divisors, is_mean = [b.constant(1, self._real)], False
        if has_loss:
            divisors, is_mean = add_divisors(b, self._model, self._real)
        for name, first in first_values(self._real, len(divisors), most).items():
            self._stored[name] = self._interface.add_stored_input(name, ir.tensor(first))
        if most > 1:
            self._scale(self._stored[names.LOSS_SCALE])
        listed = b.Concat(*(b.Reshape(divisor, [1]) for divisor in divisors), axis=0)
        # The weight also keeps the divisors of a fixed batch size from being folded into their readers.
        weighted = self._named(names.DIVISORS, b.Mul(listed, self._stored[names.BATCH_WEIGHT]))
        decisions = Decisions(b, self._stored, weighted, is_mean, most)
        self._named(names.NEW_FACTOR, decisions.new_factor)
        self._named(names.OLD_FACTOR, decisions.old_factor)
        return decisions

    def _scale(self, scale: ir.Value) -> None:
        """Only the optimizer's side sees the scale. The `_grad` outputs stay the true gradients."""
        b, first = self._b, Builder(self._b.opset, "loss_scale")
        for seed in filter(None, (self._stored.get(name + GRAD_SUFFIX) for name in self._results)):
            readers = seed.consumers()
            scaled = first.Mul(seed, first.cast_like(scale, seed))
            _redirect(seed, dict.fromkeys(readers, scaled))
        self._graph.insert_before(self._graph[0], first.nodes)
        for name, value in self._results.items():
            source = name.removesuffix(GRAD_SUFFIX)
            if source != name and (source in self._stored or source in self._results):
                wide = b.accumulator_type(value)
                self._replace_output(
                    value, b.cast_like(b.Div(b.cast(value, wide), b.cast(scale, wide)), value)
                )

    def _total(self, name: str, gradient: ir.Value, decisions: Decisions) -> ir.Value:
        """The accumulator has open sizes, so that it holds a single 0 until the graph accumulates."""
        b, weight = self._b, self._stored[name]
        dtype, rank = b.accumulator_type(weight), len(weight.shape or ())
        zero = ir.tensor(np.zeros([1] * rank, dtype.numpy()))
        accumulator = self._interface.add_stored_input(accumulator_name(name), zero)
        accumulator.shape = ir.Shape([None] * rank)
        self._stored[accumulator_name(name)] = accumulator
        # Widened at once, so that the narrow gradient need not be kept.
        wide = self._after(b.shaped_like(gradient, weight), lambda b: b.cast(gradient, dtype))
        fresh = self._named(names.FRESH + name, b.Where(decisions.has_loss, wide, 0))
        new = b.Mul(fresh, self._cast(decisions.new_factor, dtype))
        old = b.Mul(accumulator, self._cast(decisions.old_factor, dtype))
        return self._named(names.TOTAL + name, b.shaped_like(b.Add(new, old), weight))

    def _clip(
        self, name: str, gradient: ir.Value, total: ir.Value, factor: ir.Value, optimizer: dict[ir.Node, int]
    ) -> None:
        b = Builder(self._b.opset, "recipe")
        clipped = self._named(names.CLIPPED + name, b.Mul(total, b.cast_like(factor, total)))
        readers = sorted(filter(optimizer.__contains__, gradient.consumers()), key=optimizer.__getitem__)
        if not readers:
            warn(f"{name!r} has a constant gradient, which this file never clips or sums; export it again")
            return
        # Narrowing it for a Cast to widen would lose what loss scaling has saved.
        _redirect(
            gradient, {x: clipped if x.op_type == "Cast" else b.cast_like(clipped, gradient) for x in readers}
        )
        self._graph.insert_before(readers[0], b.nodes)

    def _sum_of_sizes(self, result: str, state: Sequence[str]) -> ir.Value:
        sizes = [
            self._named(names.SIZE + name, self._after(proposed, functools.partial(self._size, x=proposed)))
            for name in state
            if dtype_of(proposed := self._results[name + NEXT_SUFFIX]).is_floating_point()
        ]
        # The 0 keeps a sum of one size from being dropped, and its name with it.
        zero = self._b.constant(0, self._real)
        return self._named(result, self._b.Sum(zero, *sizes)) if sizes else zero

    def _size(self, b: Builder, x: ir.Value) -> ir.Value:
        wide = b.widened(x)
        if x.dtype == _HALF:  # onnxruntime may hand it on unrounded, which would hide an overflow.
            wide = b.Div(b.Mul(wide, _HALF_TO_FLOAT_RANGE), _HALF_TO_FLOAT_RANGE)
        return b.cast(b.ReduceL1(wide, keepdims=0), self._real)

    def _guard(self, name: str, is_taken: ir.Value) -> None:
        b, old, proposed = self._b, self._stored[name], self._results[name + NEXT_SUFFIX]
        dtype = _FLOAT if old.dtype == ir.DataType.BFLOAT16 else dtype_of(old)  # Where has no kernel for it.
        chosen = b.Where(is_taken, b.cast(proposed, dtype), b.cast(old, dtype))
        self._replace_output(proposed, b.cast_like(chosen, old))

    def _accumulated(self, totals: dict[str, ir.Value], accumulates: ir.Value) -> dict[str, ir.Value]:
        """An If, because Where would give every accumulator its weight's size."""
        b, olds = self._b, [self._stored[accumulator_name(name)] for name in totals]
        branches = {
            "then_branch": as_body(inner_builder(b), [], list(totals.values())),
            "else_branch": as_body(inner_builder(b), [], olds),
        }
        results = control_flow(b, "If", [accumulates], olds, **branches)
        return {name_of(old) + NEXT_SUFFIX: new for old, new in zip(olds, results, strict=True)}

    def _after(self, x: ir.Value, build: Callable[[Builder], ir.Value]) -> ir.Value:
        """Builds nodes right after the one that gives X, so that no large value waits for its reader."""
        result = build(b := Builder(self._b.opset, "recipe"))
        if b.nodes:
            self._graph.insert_after(x.producer() or self._graph[0], b.nodes)
        return result

    def _named(self, name: str, value: ir.Value) -> ir.Value:
        self._interface.claim(name, value)
        value.name = name
        return value

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        name, outputs = name_of(old), self._graph.outputs
        give_provisional_name(old, "recipe/proposed")
        assume(new, fact_of(old))
        declare(old, Fact())
        new.name, outputs[outputs.index(old)] = name, new


def _redirect(old: ir.Value, new_by_reader: dict[ir.Node, ir.Value]) -> None:
    for node, index in list(old.uses()):
        if node in new_by_reader:
            node.replace_input_with(index, new_by_reader[node])
