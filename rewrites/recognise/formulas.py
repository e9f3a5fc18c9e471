"""Multiplies out a formula in one tensor, so that two spellings of a function can be compared by algebra.

A formula is a sum of terms. A term is a number times powers of atoms: the tensor itself, and the functions of
formulas that cannot be multiplied out. Each step keeps the value for every input, or raises Unsupported.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_MOST_TERMS = 24
_LARGEST_CANCELLED = 6
# Exporters round constants such as 1/6 and sqrt(2). No result moves by more than a millionth of the input.
_ROUNDING, _ROUNDING_IN_ATOMS = 1e-6, 4e-6


class Unsupported(ArithmeticError):
    """The step has no exact form here."""


class Atom(NamedTuple):
    function: str
    argument: Formula | None = None
    bounds: tuple[float, ...] = ()


_Powers = frozenset[tuple[Atom, int]]


@dataclass(frozen=True)
class Formula:
    terms: frozenset[tuple[_Powers, float]]

    @property
    def number(self) -> float | None:
        """Its value, if it is a constant."""
        return None if any(powers for powers, _ in self.terms) else self.offset

    @property
    def offset(self) -> float:
        return dict(self.terms).get(frozenset(), 0.0)

    def __add__(self, other: Formula | float) -> Formula:
        """Only small numbers may cancel: (x + 1e7) - 1e7 is a way to round."""
        own, added = dict(self.terms), _formula(other).terms
        for powers, factor in added:
            is_small = not powers and abs(factor) <= _LARGEST_CANCELLED
            if factor * own.get(powers, 0) < 0 and not is_small:
                raise Unsupported
        return _sum([*self.terms, *added])

    def __sub__(self, other: Formula | float) -> Formula:
        return self + _formula(other) * -1

    def __mul__(self, other: Formula | float) -> Formula:
        if not self.terms or not _formula(other).terms:
            raise Unsupported  # The other factor may be NaN.
        return _sum((_joined(a, b), f * g) for a, f in self.terms for b, g in _formula(other).terms)

    def __pow__(self, exponent: float) -> Formula:
        if (number := self.number) is not None and number > 0:
            return constant(number**exponent)
        if exponent in (1, 2, 3, 4):
            return functools.reduce(Formula.__mul__, [self] * int(exponent))
        if exponent not in (-1, -0.5, 0.5):
            raise Unsupported
        powers, factor = next(iter(self.terms), (frozenset(), 0))
        if len(self.terms) > 1:
            return _sum([(frozenset([(Atom("sqrt", self), int(2 * exponent))]), 1)])
        if factor <= 0 or any(atom.function != "sqrt" or n * exponent % 1 for atom, n in powers):
            raise Unsupported
        return _sum([(frozenset((atom, int(n * exponent)) for atom, n in powers), factor**exponent)])


def constant(number: float) -> Formula:
    return _sum([(frozenset(), number)])


def odd(function: str, argument: Formula) -> Formula:
    """A function such as erf, for which f(-x) is -f(x)."""
    sign = math.copysign(1, sum(factor for _, factor in argument.terms))
    return _of(Atom(function, argument * sign)) * sign


def sigmoid(argument: Formula) -> Formula:
    return odd("tanh", argument * 0.5) * 0.5 + 0.5


def softplus(argument: Formula) -> Formula:
    return _of(Atom("softplus", argument))


def clip(argument: Formula, low: float = -math.inf, high: float = math.inf) -> Formula:
    """With both bounds it becomes a clip to 0 and 1, so that all spellings of a ramp agree."""
    for atom in _atoms(argument):
        if atom.function == "clip" and atom.argument and argument == _of(atom):
            return clip(atom.argument, max(low, atom.bounds[0]), min(high, atom.bounds[1]))
    if not low < high:
        raise Unsupported
    if (low, high) == (0, math.inf) and matches(argument, variance()):
        return argument  # Flax guards the mean square less the squared mean against rounding.
    if math.isinf(low) or math.isinf(high):
        return _of(Atom("clip", argument, (low, high)))
    ramp = _sum([*argument.terms, (frozenset(), -low)]) * (1 / (high - low))
    return _of(Atom("clip", ramp, (0, 1))) * (high - low) + low


def mean(argument: Formula) -> Formula:
    """Along the one axis that all means of the formula share, which stays with the size 1."""
    terms = []
    for powers, factor in argument.terms:
        varying = frozenset(power for power in powers if _varies(power[0]))
        inner = Atom("mean", _sum([(varying, 1)]))
        terms.append((_joined(powers - varying, frozenset([(inner, 1)] if varying else [])), factor))
    return _sum(terms)


def variance() -> Formula:
    return mean((X - mean(X)) ** 2)


def matches(first: Formula, second: Formula, tolerance: float = _ROUNDING) -> bool:
    """Whether the two have the same terms, but for the rounding of their constants."""
    return len(first.terms) == len(second.terms) and all(
        any(math.isclose(f, g, rel_tol=tolerance) and _same_powers(a, b) for a, f in first.terms)
        for b, g in second.terms
    )


def norm_epsilon(formula: Formula, centred: Formula) -> float | None:
    """The epsilon for which the formula is centred / sqrt(mean(centred²) + epsilon)."""
    squares = mean(centred**2)
    for atom in _atoms(formula):
        if atom.function == "sqrt" and atom.argument is not None:
            gain = max(factor for powers, factor in atom.argument.terms if powers)
            if gain > 0 and (epsilon := atom.argument.offset / gain) > 0:
                expected = centred * ((squares + epsilon) * gain) ** -0.5 * math.sqrt(gain)
                return epsilon if matches(formula, expected) else None
    return None


def _same_powers(first: _Powers, second: _Powers) -> bool:
    return len(first) == len(second) and all(
        any(m == n and _same_atoms(a, b) for a, m in first) for b, n in second
    )


def _same_atoms(first: Atom, second: Atom) -> bool:
    if first.argument is None or second.argument is None:
        return first == second
    is_alike = (first.function, first.bounds) == (second.function, second.bounds)
    return is_alike and matches(first.argument, second.argument, _ROUNDING_IN_ATOMS)


def _atoms(formula: Formula) -> set[Atom]:
    return {atom for powers, _ in formula.terms for atom, _ in powers}


def _varies(atom: Atom) -> bool:
    """Along the axis of the means."""
    return atom.function != "mean" and (atom.argument is None or any(map(_varies, _atoms(atom.argument))))


def _joined(first: _Powers, second: _Powers) -> _Powers:
    """A power of 0 stays, since a root that is divided by itself may yet be NaN."""
    powers = dict(first)
    for atom, exponent in second:
        powers[atom] = powers.get(atom, 0) + exponent
    return frozenset(powers.items())


def _sum(terms: Iterable[tuple[_Powers, float]]) -> Formula:
    total: dict[_Powers, float] = {}
    for powers, factor in terms:
        total[powers] = total.get(powers, 0) + factor
    if total.get(frozenset()) == 0:
        del total[frozenset()]
    if len(total) > _MOST_TERMS or not all(map(math.isfinite, total.values())):
        raise Unsupported
    return Formula(frozenset(total.items()))


def _formula(operand: Formula | float) -> Formula:
    return operand if isinstance(operand, Formula) else constant(operand)


def _of(atom: Atom) -> Formula:
    return _sum([(frozenset([(atom, 1)]), 1)])


X = _of(Atom("x"))
