"""One time step of each cell, forwards and backwards, in standard operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.nodes import is_absent
from onnx_poolgrad.operators.recurrent.curves import ROLES, Curve

Values = list[ir.Value]


def parts(b: Builder, x: ir.Value, count: int, axis: int = -1) -> Values:
    return list(b.multi("Split", x, outputs=count, axis=axis, num_outputs=count if b.opset >= 18 else None))


class Cell:
    """The plain RNN. The constructor prepares the weights outside the loop; the steps get the body's builder.

    `forward` gives the next states, and then the sums that enter the gates and what else the cell keeps.
    `backward` gives the states' gradients, and then that of the sums and, if there is V, its terms.
    """

    def __init__(self, b: Builder, given: Mapping[str, Any], r: ir.Value, v: ir.Value) -> None:
        self.r, self.v, self.is_coupled = r, v, bool(given.get("input_forget"))
        self.f, self.g, self.h = (Curve.of(given, role) for role in ROLES)

    def forward(self, b: Builder, states: Values, x: ir.Value) -> tuple[Values, Values]:
        sums = b.Gemm(states[0], self.r, x, transB=1)
        return [self.f(b, sums)], [sums]

    def backward(self, b: Builder, gradients: Values, saved: Sequence[ir.Value]) -> tuple[Values, Values]:
        """`saved` holds the sums, the hidden state before the step, and what else the cell kept."""
        d_sums = self.f.back(b, gradients[0], saved[0], self.f(b, saved[0]))
        return [b.MatMul(d_sums, self.r)], [d_sums]


class _Lstm(Cell):
    def __init__(self, b: Builder, given: Mapping[str, Any], r: ir.Value, v: ir.Value) -> None:
        super().__init__(b, given, r, v)
        self._peepholes = [] if is_absent(v) else parts(b, v, 3)

    def _peeping(self, b: Builder, total: ir.Value, gate: int, other: ir.Value) -> ir.Value:
        return b.Add(total, b.Mul(other, self._peepholes[gate])) if self._peepholes else total

    def _gates(self, b: Builder, sums: Values, c: ir.Value) -> Values:
        """The input and forget gates, the candidate, and the next cell state."""
        admit, candidate = self.f(b, sums[0]), self.g(b, sums[3])
        forget = b.Sub(1, admit) if self.is_coupled else self.f(b, sums[2])
        return [admit, forget, candidate, b.Add(b.Mul(forget, c), b.Mul(admit, candidate))]

    def forward(self, b: Builder, states: Values, x: ir.Value) -> tuple[Values, Values]:
        h, c = states
        whole = b.Gemm(h, self.r, x, transB=1)
        sums = parts(b, whole, 4)
        sums[0], sums[2] = self._peeping(b, sums[0], 0, c), self._peeping(b, sums[2], 2, c)
        next_c = self._gates(b, sums, c)[3]
        sums[1] = self._peeping(b, sums[1], 1, next_c)
        next_h = b.Mul(self.f(b, sums[1]), self.h(b, next_c))
        return [next_h, next_c], [b.Concat(*sums, axis=1) if self._peepholes else whole, c]

    def backward(self, b: Builder, gradients: Values, saved: Sequence[ir.Value]) -> tuple[Values, Values]:
        (dh, dc), sums, c = gradients, parts(b, saved[0], 4), saved[2]
        admit, forget, candidate, next_c = self._gates(b, sums, c)
        emit, squashed = self.f(b, sums[1]), self.h(b, next_c)
        d_emit = self.f.back(b, b.Mul(dh, squashed), sums[1], emit)
        dc = self._peeping(b, b.Add(dc, self.h.back(b, b.Mul(dh, emit), next_c, squashed)), 1, d_emit)
        d_admit = self.f.back(
            b, b.Mul(dc, b.Sub(candidate, c) if self.is_coupled else candidate), sums[0], admit
        )
        d_forget = (
            b.zeros(b.shape(c), c) if self.is_coupled else self.f.back(b, b.Mul(dc, c), sums[2], forget)
        )
        d_sums = b.Concat(
            d_admit, d_emit, d_forget, self.g.back(b, b.Mul(dc, admit), sums[3], candidate), axis=1
        )
        dc = self._peeping(b, self._peeping(b, b.Mul(dc, forget), 0, d_admit), 2, d_forget)
        terms = b.Concat(b.Mul(d_admit, c), b.Mul(d_emit, next_c), b.Mul(d_forget, c), axis=1)
        return [b.MatMul(d_sums, self.r), dc], [d_sums, terms] if self._peepholes else [d_sums]


class _Gru(Cell):
    """With V the reset gate scales the candidate's product, and without it that product's factor."""

    def __init__(self, b: Builder, given: Mapping[str, Any], r: ir.Value, v: ir.Value) -> None:
        super().__init__(b, given, r, v)
        self._blocks = parts(b, r, 3, axis=0) if is_absent(v) else []

    def forward(self, b: Builder, states: Values, x: ir.Value) -> tuple[Values, Values]:
        (h,), sums = states, parts(b, x, 3)
        products = [b.Gemm(h, block, transB=1) for block in self._blocks[:2]]
        products = products or parts(b, b.Gemm(h, self.r, self.v, transB=1), 3)
        sums[:2] = map(b.Add, sums[:2], products)
        update, reset = self.f(b, sums[0]), self.f(b, sums[1])
        if self._blocks:
            kept = b.Mul(reset, h)
            sums[2] = b.Gemm(kept, self._blocks[2], sums[2], transB=1)
        else:
            kept = products[2]
            sums[2] = b.Add(sums[2], b.Mul(reset, kept))
        next_h = b.Add(b.Mul(b.Sub(1, update), self.g(b, sums[2])), b.Mul(update, h))
        return [next_h], [b.Concat(*sums, axis=1), kept]

    def backward(self, b: Builder, gradients: Values, saved: Sequence[ir.Value]) -> tuple[Values, Values]:
        (dh,), sums, (h, kept) = gradients, parts(b, saved[0], 3), saved[1:]
        update, reset, candidate = self.f(b, sums[0]), self.f(b, sums[1]), self.g(b, sums[2])
        d_update = self.f.back(b, b.Mul(dh, b.Sub(h, candidate)), sums[0], update)
        d_candidate = self.g.back(b, b.Mul(dh, b.Sub(1, update)), sums[2], candidate)
        dh = b.Mul(dh, update)
        if self._blocks:
            d_kept = b.MatMul(d_candidate, self._blocks[2])
            d_reset = self.f.back(b, b.Mul(d_kept, h), sums[1], reset)
            dh = b.Gemm(d_update, self._blocks[0], b.Add(dh, b.Mul(d_kept, reset)))
            dh, terms = b.Gemm(d_reset, self._blocks[1], dh), []
        else:
            d_reset = self.f.back(b, b.Mul(d_candidate, kept), sums[1], reset)
            terms = [b.Concat(d_update, d_reset, b.Mul(d_candidate, reset), axis=1)]
            dh = b.Gemm(terms[0], self.r, dh)
        return [dh], [b.Concat(d_update, d_reset, d_candidate, axis=1), *terms]


CELLS: Mapping[str, type[Cell]] = {"rnn": Cell, "gru": _Gru, "lstm": _Lstm}
