"""Says what a model does between attention's product and its softmax in the terms of our operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder, Size, product
from onnx_poolgrad.graph.facts import Dim, dims_of
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.matching import Match, match, number, op, single_number
from onnx_poolgrad.graph.nodes import rank_of
from onnx_poolgrad.graph.size_products import quotient

_FLOAT32 = np.finfo(np.float32)


def is_regrouping(reshape: ir.Node) -> bool:
    """Whether it changes only the axes before the last two."""
    before, after = dims_of(reshape.inputs[0]), dims_of(reshape.outputs[0])
    return len(before) > 1 and before[-2:] == after[-2:]


def may_stretch(sizes: Sequence[Dim], others: Sequence[Dim]) -> bool:
    """Whether a tensor of the other sizes may widen one of these."""
    pairs = zip(reversed(sizes), reversed(others), strict=False)
    return any(size == 1 and other != 1 for size, other in pairs)


_HIDING = number(lambda fill: fill <= -1e4).named("fill")
"""A score that is overwritten with one this low is taken for masked."""
_FILLED = op.Where("is_seen", "x", _HIDING) | op.Where("is_hidden", _HIDING, "x")
STEP = (
    op.Add("x", "term")
    | op.Sub("x", "penalty")
    | op.Mul("x", "factor")
    | op.Div("x", "divisor")
    | op.Tanh("x")
    | op.Reshape("x", when=is_regrouping).named("view")
    | _FILLED
)


@dataclass
class _Term:
    """A tensor that is added, or a mask with 0 where a key is seen."""

    value: ir.Value
    scores: Sequence[Dim]
    """The shape of what it meets."""
    fill: float | None = None
    """The number in a mask that overwrites."""
    is_for_bias: bool = False
    """It overwrites the term before it, and not the scores."""


class Operands(NamedTuple):
    mask: ir.Value | None
    bias: ir.Value | None
    settings: dict[str, int]


@dataclass
class Scores:
    b: Builder
    q: ir.Value
    is_trained: Callable[[ir.Value], bool]
    scale: float
    softcap: float = 0.0
    terms: list[_Term] = field(default_factory=list)
    _is_viewed: bool = False

    def take_in(self, step: Match) -> bool:
        """Returns whether the operator can do this step too."""
        scores = dims_of(step["x"])
        if "term" in step:
            self.add(step["term"], scores)
        elif "penalty" in step:
            self.add(self.b.Neg(step["penalty"]), scores)
        elif "fill" in step:
            self._overwrite(step, scores)
            return not self.is_trained(step["fill"])
        elif "view" in step:
            self._is_viewed = True
        elif "factor" in step or "divisor" in step:
            return self._scale(step["factor" if "factor" in step else "divisor"], "divisor" in step)
        elif self.terms or self.softcap:
            return False
        else:
            self.softcap = 1.0
        return True

    def add(self, term: ir.Value, scores: Sequence[Dim]) -> None:
        """A bias and a mask stay apart, as together they would have more cells."""
        if (m := match(op.Add("one", "other"), term)) and has_ranks(m):
            one, other = m["one"], m["other"]
            if dims_of(term) not in (dims_of(one), dims_of(other)) or self.is_trained(one) != self.is_trained(
                other
            ):
                self.terms += [_Term(one, scores), _Term(other, scores)]
                return
        m = match(_FILLED, term)
        m = m if m and has_ranks(m) and not self.is_trained(m["fill"]) else None
        if not m or self.terms or not fits(scores, dims_of(term)):
            self.terms.append(_Term(term, scores))
        elif not self.is_trained(m["x"]) and fill_of(m["x"]) == 0:
            self.terms.append(_Term(self._mask(m), scores))
        else:
            self.terms += [_Term(m["x"], scores), _Term(self._mask(m), scores, m.number("fill"), True)]

    def regroup(self, heads: int) -> bool:
        """Gives each term the leading axes [batch, heads], or 1 for either."""
        for term in self.terms:
            if not fits(term.scores, dims_of(term.value)) or not (value := self._regrouped(term, heads)):
                return False
            term.value, term.scores = value, [None, heads, *term.scores[-2:]]
        return True

    def operands(self, scores: Sequence[Dim]) -> Operands | None:
        """None if the operator cannot take the terms."""
        b, terms, settings = self.b, list(self.terms), {}
        if not all(fits(scores, dims_of(term.value)) for term in terms):
            return None
        if len(terms) > 2 and terms[1].is_for_bias:
            terms[:2] = [_Term(b.Where(b.Equal(terms[1].value, 0), terms[0].value, terms[1].value), scores)]
        masks = [terms.pop().value] if terms and terms[-1].fill is not None else []
        if masks:
            settings["overwrites_bias" if self.terms[-1].is_for_bias else "overwrites"] = 1
        # Any other mask is added, and only -inf hides every score in that way.
        if any(term.fill not in (None, -math.inf) for term in terms):
            return None
        added = [term.value for term in terms]
        if not masks:
            fixed = [value for value in added if not self.is_trained(value)]
            masks = fixed[1:] if len(fixed) == len(added) > 1 else fixed
            added = added[:1] if len(fixed) == len(added) > 1 else list(filter(self.is_trained, added))
        return Operands(self._sum(masks), self._sum(added), settings)

    def _sum(self, parts: Sequence[ir.Value]) -> ir.Value | None:
        return with_rank(self.b, functools.reduce(self.b.Add, parts), 4) if parts else None

    def _mask(self, filled: Match) -> ir.Value:
        b, fill = self.b, filled.number("fill")
        flags = filled["is_seen" if "is_seen" in filled else "is_hidden"]
        return b.Where(flags, *(map(b.constant, (0.0, fill) if "is_seen" in filled else (fill, 0.0))))

    def _overwrite(self, step: Match, scores: Sequence[Dim]) -> None:
        mask, fill, last = self._mask(step), step.number("fill"), self.terms[-1] if self.terms else None
        if last and last.fill == fill and not last.is_for_bias and not self._is_viewed:
            last.value = self.b.Min(last.value, mask)
        else:
            self.terms.append(_Term(mask, scores, fill))

    def _scale(self, operand: ir.Value, divides: bool) -> bool:
        b, known = self.b, None if self.is_trained(operand) else single_number(operand)
        if known is None:  # A factor for each query can go on the queries.
            if self.terms or self.softcap or self._is_viewed or dims_of(operand)[-1:] not in ([], [1]):
                return False
            self.q = b.op("Div" if divides else "Mul", self.q, operand)
            return True
        if not 0 < known < math.inf or rank_of(operand) > rank_of(self.q):
            return False
        factor = 1 / known if divides else known
        self.scale *= factor
        self.softcap *= factor
        for term in self.terms:
            term.value = b.op("Div" if divides else "Mul", term.value, known)
            term.fill = term.fill and term.fill * factor
        return all(
            float(_FLOAT32.tiny) <= abs(x) <= float(_FLOAT32.max) for x in (self.scale, self.softcap or 1)
        )

    def _regrouped(self, term: _Term, heads: int) -> ir.Value | None:
        b, lead = self.b, term.scores[:-2]
        value = with_rank(b, term.value, len(term.scores))
        own, cells = dims_of(value)[:-2], b.sizes(value)[-2:]
        if all(size == 1 for size in own):
            return b.reshape(value, [1, 1, *cells])
        if len(lead) == 1:  # It has one matrix, or one for each head of each sample.
            count = b.size(value, 0)
            own_heads = heads if quotient(own, [heads]) else b.minimum(count, heads)
            return b.reshape(value, [_divided(b, count + (heads - 1), heads), own_heads, *cells])
        if lead[-1] != heads:
            return None
        if len(lead) > 2 and any(size != 1 for size in own[:-1]):
            inner: list[Size] = []
            for axis, size in enumerate(lead[1:-1], 1):
                if not isinstance(size, int) and size != own[axis]:
                    return None
                inner.append(size if isinstance(size, int) else b.size(value, axis))
            first = _divided(b, product(b.sizes(self.q)[:-2]), product(inner) * heads)
            value = b.Expand(value, [first, *inner, 1, 1, 1])
        return (
            value
            if len(lead) == 2
            else b.reshape(value, [product(b.sizes(value)[:-3]), *b.sizes(value)[-3:]])
        )


def has_ranks(found: Match) -> bool:
    return all(x.shape is not None for x in found.values.values())


def _divided(b: Builder, size: Size, by: Size) -> Size:
    """Unlike `//`, this lets inference follow an exact quotient."""
    return b.unpack(b.Div(b.vector([size]), b.vector([by])), 1)[0]


def fits(scores: Sequence[Dim], term: Sequence[Dim]) -> bool:
    return len(term) <= len(scores) and not may_stretch(scores, term)


def with_rank(b: Builder, x: ir.Value, rank: int) -> ir.Value:
    return x if rank_of(x) == rank else b.Unsqueeze(x, list(range(rank - rank_of(x))))
