"""onnxruntime-training's optimizers, which work on sequences of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.sequences import listed_items
from onnx_poolgrad.autodiff.sums import mapped
from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Form, Replacement
from onnx_poolgrad.graph.nodes import attributes, optional_input, required_inputs
from onnx_poolgrad.operators.updates import clipping_factor

UPDATED_INPUTS = {"AdamWOptimizer": (2, 4, 5), "SGDOptimizerV2": (1,)}
"""The inputs that each optimizer changes in place; its outputs after the first are their new values."""


def _map(
    b: Builder, sequences: Sequence[ir.Value], update: Callable[..., Sequence[ir.Value]]
) -> list[ir.Value]:
    """The sequences made by `update(builder, *items)`: in a Loop, unless the graph lists the items."""
    lists = [items for sequence in sequences if (items := listed_items(sequence))]
    if len(lists) == len(sequences):
        rows = [update(b, *items) for items in zip(*lists, strict=True)]
        return [b.SequenceConstruct(*column) for column in zip(*rows, strict=True)]
    return mapped(b, update, *sequences)


def _refuse_update_signal(node: ir.Node, index: int) -> None:
    if optional_input(node, index) is not None:
        raise UnsupportedError("an update_signal input is not supported")


def sgd(b: Builder, node: ir.Node) -> Replacement:
    _refuse_update_signal(node, 3)
    listed_rate, *sequences = required_inputs(node, 3)
    rate = b.reshape(listed_rate, [])
    settings = [b.absent(rate), rate, *[b.constant_like(0, rate)] * 2]

    def update(b: Builder, *tensors: ir.Value) -> Sequence[ir.Value]:
        return b.multi("SgdUpdate", *tensors, *settings, outputs=2, domain=DOMAIN)[:1]

    return b.constant([True]), *_map(b, sequences, update)


def adamw(b: Builder, node: ir.Node) -> Replacement:
    """adam_mode 0 decays the weight before the step, as PyTorch does; mode 1 after it, and scales epsilon."""
    _refuse_update_signal(node, 6)
    listed_rate, listed_step, *sequences = required_inputs(node, 6)
    given = attributes(node)
    mode, epsilon = given.get("adam_mode", 0), given.get("epsilon", 1e-8)
    alpha, beta = given.get("alpha", 0.9), given.get("beta", 0.999)
    if mode not in (0, 1):
        raise ModelError(f"adam_mode is {mode}, expected 0 or 1")

    rate, step = b.reshape(listed_rate, []), b.cast(b.reshape(listed_step, []), ir.DataType.DOUBLE)
    corrections = [b.Sub(1, b.Pow(b.constant_like(decay, step), step)) for decay in (alpha, beta)]
    if not given.get("correct_bias", 1):
        corrections = [b.constant_like(1, step)] * 2
    root_correction = b.cast_like(b.Sqrt(corrections[1]), rate)
    stride = b.Div(b.Mul(rate, root_correction), b.cast_like(corrections[0], rate))
    eps = b.Mul(root_correction, epsilon) if mode == 0 else b.constant_like(epsilon, rate)
    retained = b.Sub(1, b.Mul(rate, given.get("weight_decay", 0.01)))
    rates = [b.constant_like(1 - decay, rate) for decay in (alpha, beta)]
    factors = [*rates, retained, stride if mode == 0 else b.Mul(stride, retained), eps]

    def update(b: Builder, *tensors: ir.Value) -> Sequence[ir.Value]:
        return b.multi("AdamWUpdate", *tensors, *factors, outputs=3, domain=DOMAIN)

    return b.constant([True]), *_map(b, sequences, update)


def clip_gradient_norm(b: Builder, gradients: ir.Value, **given: Any) -> ir.Value:
    if given.get("norm_type", "fro") != "fro":
        raise UnsupportedError("norm_type must be fro")
    (norms,) = _map(b, [gradients], lambda b, gradient: [b.L2Norm(gradient, domain=DOMAIN)])
    norm = b.Reshape(b.L2Norm(b.ConcatFromSequence(norms, axis=0), domain=DOMAIN), b.vector([]))
    factor = clipping_factor(b, norm, given.get("max_norm", 1.0))
    return _map(b, [gradients], lambda b, gradient: [b.Mul(gradient, factor)])[0]


RULES: dict[str, Form] = {
    "AdamWOptimizer": adamw,
    "InplaceClipGradNorm": clip_gradient_norm,
    "SGDOptimizerV2": sgd,
}
