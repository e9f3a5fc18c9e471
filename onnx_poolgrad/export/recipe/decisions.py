"""The recipe's arithmetic on scalars. It knows nothing of the weights.

Counts are int32, and finiteness is a comparison, so that a GPU can run all of it.
Before opset 16, ONNX infers no shape for GreaterOrEqual, and an output needs one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.recipe import Schedule, Status
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.operators.updates import clipping_factor

# These are PyTorch's.
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000

_RATIO_TOLERANCE = 1e-5


def first_values(real: ir.DataType, means: int, largest_scale: float) -> dict[str, Array]:
    """The defaults of the recipe's inputs, but for the learning rate and the seed."""
    counts = (*names.COUNTS, names.STEPS, names.UPDATES, names.ACCUMULATED_STEPS)
    values = {name: np.array(name == names.ACCUMULATE, np.int32) for name in counts}
    for name, number in ((names.MAX_GRAD_NORM, 0), (names.BATCH_WEIGHT, 1), (names.ACCUMULATED_SHARE, 0)):
        values[name] = np.array(number, real.numpy())
    if means > 1:
        values[names.ACCUMULATED_RATIOS] = np.zeros(means, real.numpy())
    if largest_scale > 1:
        values[names.LOSS_SCALE] = np.array(min(_FIRST_SCALE, largest_scale), real.numpy())
        values[names.STEPS_AT_SCALE] = np.array(0, np.int32)
    return values


@dataclass(frozen=True)
class Verdict:
    """Which parts of the state take their proposed values, and what the counters become."""

    updates: ir.Value
    accumulates: ir.Value
    moves_statistics: ir.Value
    counters: dict[str, ir.Value]
    status: ir.Value


class Decisions:
    """`inputs` are the settings and counters. `divisors` is a vector of what the loss's means divided by."""

    def __init__(
        self,
        b: Builder,
        inputs: Mapping[str, ir.Value],
        divisors: ir.Value,
        is_mean: bool,
        largest_scale: float,
    ) -> None:
        self._b, self._inputs, self._largest_scale = b, inputs, largest_scale
        self._divisors = divisors
        self._share = share = _first_but_zero(b, divisors)
        earlier = inputs[names.ACCUMULATED_SHARE]
        self._total_share = total = b.Add(earlier, share)
        self.has_loss, self._has_gradient = (b.Not(b.Equal(x, 0)) for x in (share, total))
        self._divisor = b.Where(self.has_loss, share, 1)
        if is_mean:
            new, old = (b.Div(x, b.Where(self._has_gradient, total, 1)) for x in (share, earlier))
        else:
            new = b.Where(self.has_loss, inputs[names.BATCH_WEIGHT], 0)
            old = b.cast_like(b.Greater(earlier, 0), earlier)
        self.new_factor = b.Div(new, inputs[names.LOSS_SCALE]) if largest_scale > 1 else new
        self.old_factor = old
        total_updates = inputs[names.TOTAL_UPDATES]
        self._end = b.Where(b.Greater(total_updates, 0), total_updates, inputs[names.HORIZON])

    def rate(self) -> ir.Value:
        b, inputs = self._b, self._inputs
        done, warmup, end = (
            b.cast(x, ir.DataType.FLOAT) for x in (inputs[names.UPDATES], inputs[names.WARMUP], self._end)
        )
        warmth = b.Min(b.Div(b.Add(done, 1), b.Max(warmup, 1)), 1)
        left = b.Min(b.Div(b.Max(b.Sub(end, done), 0), b.Max(b.Sub(end, warmup), 1)), 1)
        # (1 + cos) / 2 would lose its digits near the end.
        wave = b.Sin(b.Mul(left, math.pi / 2))
        decay = b.Where(
            self._is(Schedule.COSINE), b.Mul(wave, wave), b.Where(self._is(Schedule.LINEAR), left, 1)
        )
        return b.Mul(b.Mul(inputs[names.LEARNING_RATE], warmth), decay)

    def clipping_factor(self, norm: ir.Value) -> ir.Value:
        b, most = self._b, self._inputs[names.MAX_GRAD_NORM]
        return b.Where(b.Greater(most, 0), clipping_factor(b, norm, most), 1)

    def verdict(self, loss: ir.Value, norm: ir.Value, statistics: ir.Value, update: ir.Value) -> Verdict:
        """`statistics` and `update` are finite if all the values that are proposed for those are."""
        b, inputs, has_loss = self._b, self._inputs, self.has_loss
        held_steps = b.Add(inputs[names.ACCUMULATED_STEPS], 1)
        is_early = b.Less(held_steps, inputs[names.ACCUMULATE])
        wants_update = b.And(b.Not(is_early), self._has_gradient)
        is_loss_finite, is_norm_finite = self._is_finite(loss), self._is_finite(norm)
        is_batch_sound = b.Or(b.Not(has_loss), b.And(is_loss_finite, self._is_finite(statistics)))
        is_update_sound = b.Or(b.Not(wants_update), self._is_finite(update))
        has_rate = b.Or(
            self._is(Schedule.CONSTANT), b.And(b.Greater(self._end, 0), b.Not(self._is(Schedule.FUNCTION)))
        )
        faults = {
            Status.NOT_FINITE: b.Not(b.And(b.And(is_batch_sound, is_norm_finite), is_update_sound)),
            Status.NO_RATE: b.And(wants_update, b.Not(has_rate)),
        }
        if names.ACCUMULATED_RATIOS in inputs:
            ratios = b.Div(self._divisors, self._divisor)
            faults[Status.OUT_OF_PROPORTION] = b.And(has_loss, self._differ(ratios))
        is_step = b.Or(b.Or(has_loss, is_early), b.Greater(held_steps, 1))
        is_taken = b.And(is_step, b.Not(functools.reduce(b.Or, faults.values())))
        updates, counts = b.And(is_taken, wants_update), b.And(is_taken, has_loss)

        def held(name: str, value: ir.Value) -> ir.Value:
            return b.Where(is_taken, b.Where(is_early, value, 0), inputs[name])

        counters = {
            names.STEPS: b.Add(inputs[names.STEPS], b.cast(is_taken, ir.DataType.INT32)),
            names.UPDATES: b.Add(inputs[names.UPDATES], b.cast(updates, ir.DataType.INT32)),
            names.ACCUMULATED_STEPS: held(names.ACCUMULATED_STEPS, held_steps),
            names.ACCUMULATED_SHARE: held(names.ACCUMULATED_SHARE, self._total_share),
        }
        if (earlier := inputs.get(names.ACCUMULATED_RATIOS)) is not None:
            counters[names.ACCUMULATED_RATIOS] = held(
                names.ACCUMULATED_RATIOS, b.Where(has_loss, ratios, earlier)
            )
        if self._largest_scale > 1:
            can_retry = b.And(is_loss_finite, b.Greater(inputs[names.LOSS_SCALE], 1))
            faults[Status.OVERFLOWED] = b.And(can_retry, b.Not(is_norm_finite))
            counters |= self._rescaled(counts, faults[Status.OVERFLOWED])
        status = b.Where(
            has_loss, *(b.constant(x, ir.DataType.INT32) for x in (Status.TAKEN, Status.NO_LOSS))
        )
        for code, is_met in faults.items():  # The last one wins.
            status = b.Where(is_met, int(code), status)
        return Verdict(updates, b.And(counts, is_early), counts, counters, status)

    def _rescaled(self, counts: ir.Value, overflows: ir.Value) -> dict[str, ir.Value]:
        b, scale = self._b, self._inputs[names.LOSS_SCALE]
        steps = b.Add(self._inputs[names.STEPS_AT_SCALE], b.cast(counts, ir.DataType.INT32))
        grows = b.Greater(steps, _GROWTH_INTERVAL - 1)
        grown = b.Where(grows, b.Min(b.Mul(scale, 2), self._largest_scale), scale)
        return {
            names.LOSS_SCALE: b.Where(overflows, b.Mul(scale, 0.5), grown),
            names.STEPS_AT_SCALE: b.Where(b.Or(overflows, grows), 0, steps),
        }

    def _differ(self, ratios: ir.Value) -> ir.Value:
        b, earlier = self._b, self._inputs[names.ACCUMULATED_RATIOS]
        excess = b.Sub(b.Abs(b.Sub(ratios, earlier)), b.Mul(b.Abs(earlier), _RATIO_TOLERANCE))
        return b.And(
            b.Greater(b.ReduceL1(earlier, keepdims=0), 0), b.Greater(b.ReduceMax(excess, keepdims=0), 0)
        )

    def _is(self, schedule: Schedule) -> ir.Value:
        return self._b.Equal(self._inputs[names.SCHEDULE], int(schedule))

    def _is_finite(self, x: ir.Value) -> ir.Value:
        return self._b.Less(self._b.Abs(x), float(np.finfo(dtype_of(x).numpy()).max))


def _first_but_zero(b: Builder, vector: ir.Value) -> ir.Value:
    assert vector.shape is not None
    items = [b.Gather(vector, b.constant(index)) for index in range(vector.shape.numpy()[0])]
    return functools.reduce(lambda first, later: b.Where(b.Equal(first, 0), later, first), items)
