"""onnxruntime-training's optimizers, which work on sequences of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.editing import Replacement, Rule
from onnx_poolgrad.graph.names import name_provisionally
from onnx_poolgrad.graph.nodes import OpKey, attributes, dtype_of, optional_input, required_inputs
from onnx_poolgrad.operators.updates import adamw_update

UPDATED_INPUTS = {"AdamWOptimizer": (2, 4, 5), "SGDOptimizerV2": (1,)}
"""The inputs that each optimizer changes in place; its outputs after the first are their new values."""

_Step = Callable[[Builder, list[ir.Value], list[ir.Value]], Sequence[ir.Value]]


def _loop(
    b: Builder, sequences: Sequence[ir.Value], starts: Sequence[ir.Value], step: _Step
) -> list[ir.Value]:
    """Folds `step(builder, items, carried)` over the sequences' items."""
    inner, scalar = Builder(b.opset, f"{b.scope}/each"), ir.Shape([])
    index = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=scalar)
    going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=scalar)
    carried = [ir.Value(type=start.type) for start in starts]
    for position, value in enumerate((index, going, *carried)):
        value.name = f"{inner.scope}/input_{position}"
    results = step(inner, [inner.SequenceAt(sequence, index) for sequence in sequences], carried)
    outputs = [inner.Identity(going), *results]
    body = ir.Graph([index, going, *carried], outputs, nodes=inner.nodes, name="each")
    inputs = [b.SequenceLength(sequences[0]), b.constant(True), *starts]
    loop = ir.node("Loop", inputs, {"body": body}, num_outputs=len(starts))
    name_provisionally(loop, b.scope)
    for output, start in zip(loop.outputs, starts, strict=True):
        output.type = start.type
    b.nodes.append(loop)
    return list(loop.outputs)


def _map(
    b: Builder, sequences: Sequence[ir.Value], count: int, update: Callable[..., Sequence[ir.Value]]
) -> list[ir.Value]:
    """`count` sequences, made by `update(builder, *items)`."""

    def step(inner: Builder, items: list[ir.Value], carried: list[ir.Value]) -> list[ir.Value]:
        return [inner.SequenceInsert(*pair) for pair in zip(carried, update(inner, *items), strict=True)]

    return _loop(b, sequences, [b.SequenceEmpty(dtype=int(dtype_of(sequences[0])))] * count, step)


def _refuse_update_signal(node: ir.Node, index: int) -> None:
    if optional_input(node, index) is not None:
        raise UnsupportedError("an update_signal input is not supported")


def sgd(b: Builder, node: ir.Node) -> Replacement:
    _refuse_update_signal(node, 3)
    listed_rate, *sequences = required_inputs(node, 3)
    rate = b.reshape(listed_rate, [])
    updated = _map(b, sequences, 1, lambda b, weight, gradient: [b.Sub(weight, b.Mul(gradient, rate))])
    return b.constant([True]), *updated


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
    first_correction, root_correction = (
        b.cast_like(corrections[0], rate),
        b.cast_like(b.Sqrt(corrections[1]), rate),
    )
    stride = b.Div(b.Mul(rate, root_correction), first_correction)
    eps = b.Mul(root_correction, epsilon) if mode == 0 else b.constant_like(epsilon, rate)
    retained = b.Sub(1, b.Mul(rate, given.get("weight_decay", 0.01)))
    rates = [b.constant_like(1 - decay, rate) for decay in (alpha, beta)]
    factors = [*rates, retained, stride if mode == 0 else b.Mul(stride, retained), eps]

    def update(b: Builder, *tensors: ir.Value) -> list[ir.Value]:
        return adamw_update(b, *tensors, *factors)

    return b.constant([True]), *_map(b, sequences, 3, update)


def clip_gradient_norm(b: Builder, node: ir.Node) -> ir.Value:
    (gradients,), given = required_inputs(node, 1), attributes(node)
    if given.get("norm_type", "fro") != "fro":
        raise UnsupportedError("norm_type must be fro")

    def add_squares(b: Builder, items: list[ir.Value], totals: list[ir.Value]) -> list[ir.Value]:
        return [b.Add(totals[0], b.ReduceSumSquare(items[0], keepdims=0))]

    (squares,) = _loop(b, [gradients], [b.constant(0, dtype_of(gradients))], add_squares)
    factor = b.Min(b.Div(given.get("max_norm", 1.0), b.Add(b.Sqrt(squares), 1e-6)), 1)
    return _map(b, [gradients], 1, lambda b, gradient: [b.Mul(gradient, factor)])[0]


RULES: dict[OpKey, Rule] = {
    (MICROSOFT, "AdamWOptimizer"): adamw,
    (MICROSOFT, "InplaceClipGradNorm"): clip_gradient_norm,
    (MICROSOFT, "SGDOptimizerV2"): sgd,
}
