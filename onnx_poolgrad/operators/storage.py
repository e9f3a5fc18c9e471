"""Operators by which the forward pass's tensors wait for the backward pass as bfloat16.

Narrow and Widen serve any tensor. The empty Done and the unread After only fix their places in a run.

A norm keeps its own input. KeepingNormalization also gives Kept, which is X less its mean, and the operators
that end in FromKept take that for X, and no mean. Before a ReLU, ReLU6 or leaky ReLU, each item is rounded to
the neighbour whose last bit is set where the activation cuts, so the gradient needs neither Y nor the Addend.
"""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.nodes import attributes, is_absent, required_inputs
from onnx_poolgrad.operators import normalization
from onnx_poolgrad.operators.activations import JUDGED_BY_RESULT, before_activation
from onnx_poolgrad.operators.registry import Operator

_WIDE, _NARROW = ir.DataType.FLOAT, ir.DataType.BFLOAT16
_NORM, _GRADIENT = normalization.OPERATORS
_NEAR_ZERO = 2.0**-100
"""Stands for 0, whose odd neighbour is subnormal and slow to compute with."""
_STEP = 0.625 * 2.0**-7
"""This share of any bfloat16 rounds to the distance to its neighbour."""


def is_marking(node: ir.Node) -> bool:
    return attributes(node).get("activation") in JUDGED_BY_RESULT


def _is_even(b: Builder, x: ir.Value) -> ir.Value:
    """Veltkamp's splitting leaves the first seven of a bfloat16's eight bits."""
    spread = b.Mul(x, 2.0**17 + 1)
    return b.Equal(b.Sub(spread, b.Sub(spread, x)), x)


def _keeping(b: Builder, node: ir.Node) -> Replacement:
    (x, *_, mean, inverse), given = (inputs := required_inputs(node, 6)), attributes(node)
    results = b.multi(_NORM.name, *inputs, outputs=4, domain=node.domain, **given)
    kept = normalization.less_its_mean(b, x, results[1] if is_absent(inverse) else mean, given)
    if is_marking(node):
        exact = b.Add(kept, _NEAR_ZERO)
        nearest = b.cast(b.cast(exact, _NARROW), _WIDE)
        step = b.Mul(nearest, _STEP)
        other = b.Where(b.Less(b.Abs(exact), b.Abs(nearest)), b.Sub(nearest, step), b.Add(nearest, step))
        rectifier = {"activation": "relu6" if given["activation"] == "relu6" else "relu"}
        passes = b.cast(before_activation(b, b.constant(1.0), results[0], rectifier), ir.DataType.BOOL)
        kept = b.Where(b.Xor(passes, _is_even(b, nearest)), other, nearest)
    return *results, b.cast(kept, _NARROW)


def _from_kept(b: Builder, node: ir.Node) -> Replacement:
    kept, scale, bias, addend, _, inverse = required_inputs(node, 6)
    inputs = b.cast(kept, _WIDE), scale, bias, addend, b.zeros(b.shape(inverse), inverse), inverse
    return b.multi(_NORM.name, *inputs, outputs=4, domain=node.domain, **attributes(node))


def _gradient_from_kept(b: Builder, node: ir.Node) -> Replacement:
    dy, kept, scale, bias, y, _, inverse, addend = required_inputs(node, 8)
    x = b.cast(kept, _WIDE)
    y = b.cast(_is_even(b, x), _WIDE) if is_marking(node) else y
    inputs = dy, x, scale, bias, y, b.zeros(b.shape(inverse), inverse), inverse, addend
    return b.multi(_GRADIENT.name, *inputs, outputs=4, domain=node.domain, **attributes(node))


def _like_x(node: ir.Node, dtype: ir.DataType) -> Fact:
    return Fact(dtype, input_fact(node, 0).dims)


def _reading_kept(plain: Operator, form: Rule) -> Operator:
    return replace(
        plain,
        name=plain.name + "FromKept",
        shapes=lambda node: [Fact(_WIDE, fact.dims) for fact in plain.shapes(node)],
        standard_form=form,
        has_kernel=lambda node: True,
    )


OPERATORS = [
    Operator(
        "Narrow",
        ("X",),
        ("Y", "Done"),
        (),
        lambda node: [_like_x(node, _NARROW), Fact(_WIDE, [0])],
        lambda b, node: (b.cast(x := required_inputs(node, 1)[0], _NARROW), b.absent(x)),
    ),
    Operator(
        "Widen",
        ("X", "After"),
        ("Y",),
        (),
        lambda node: [_like_x(node, _WIDE)],
        lambda b, node: b.cast(required_inputs(node, 1)[0], _WIDE),
        has_kernel=lambda node: True,
    ),
    replace(
        _NORM,
        name="KeepingNormalization",
        outputs=(*_NORM.outputs, "Kept"),
        shapes=lambda node: [*_NORM.shapes(node), _like_x(node, _NARROW)],
        standard_form=_keeping,
    ),
    _reading_kept(_NORM, _from_kept),
    _reading_kept(_GRADIENT, _gradient_from_kept),
]
