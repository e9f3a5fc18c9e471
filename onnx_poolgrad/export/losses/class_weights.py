"""The weights of a loss's classes: as given, or balanced by counts that a trainer fills in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.roles import COUNTS_PREFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Dim


def label_weights(
    b: Builder,
    interface: Interface,
    given: Sequence[float] | str,
    labels: ir.Value,
    classes: Dim,
    like: ir.Value,
) -> ir.Value:
    """For a cross-entropy. Balanced, they are scikit-learn's, and 1 for a class that has no count."""
    if not isinstance(given, str):
        return _constant(b, given, classes, [-1], like)
    counts = _counts(interface, labels, [classes])
    present = b.ReduceSum(b.Min(counts, 1), keepdims=0)
    mean = b.Div(b.ReduceSum(counts, keepdims=0), b.Max(present, 1))
    return b.cast_like(b.Where(b.Greater(counts, 0), b.Div(mean, b.Max(counts, 1)), 1), like)


def positive_weights(
    b: Builder,
    interface: Interface,
    given: Sequence[float] | str,
    target: ir.Value,
    dims: Sequence[Dim],
    like: ir.Value,
) -> ir.Value:
    """For bce, with these `dims`, of which all but the classes' are 1. Balanced, each is no / yes."""
    if not isinstance(given, str):
        classes = next((size for size in dims if size != 1), 1)
        return _constant(b, given, classes, [1 if size == 1 else -1 for size in dims], like)
    counts = _counts(interface, target, [2, *dims])
    no, yes = (b.Gather(counts, b.constant(index)) for index in (0, 1))
    has_both = b.Greater(b.Min(no, yes), 0)
    return b.cast_like(b.Where(has_both, b.Div(no, b.Where(has_both, yes, 1)), 1), like)


def _constant(
    b: Builder, weights: Sequence[float], classes: Dim, shape: Sequence[int], like: ir.Value
) -> ir.Value:
    if isinstance(classes, int) and len(weights) != classes:
        raise UsageError(f"{len(weights)} class weights were given for {classes} classes")
    return b.constant_like(np.reshape(weights, shape), like)


def _counts(interface: Interface, answers: ir.Value, dims: Sequence[Dim]) -> ir.Value:
    sizes = [size for size in dims if isinstance(size, int)]
    if len(sizes) < len(dims):
        raise UsageError("balanced classes need their number, which the model does not show; declare it")
    name, stored = COUNTS_PREFIX + name_of(answers), interface.graph.initializers
    return stored.get(name) or interface.add_stored_input(name, ir.tensor(np.zeros(sizes, np.float32)))
