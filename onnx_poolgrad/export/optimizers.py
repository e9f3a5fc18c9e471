"""Adds SGD or AdamW to a step graph, with PyTorch's defaults."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.arguments import checked_number
from onnx_poolgrad.choices import OPTIMIZERS
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.recipe import LEARNING_RATE
from onnx_poolgrad.format.roles import MASTER_SUFFIX, STATE_PREFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of

OPTIMIZER_KEY = "onnx_poolgrad.optimizer"
NO_DECAY_KEY = "onnx_poolgrad.no_decay"
DEFAULT_LEARNING_RATE = 1e-3


class _State:
    """Adds the optimizer's own state to the graph."""

    def __init__(self, interface: Interface, b: Builder) -> None:
        self._interface = interface
        self._b = b
        self.updates: dict[ir.Value, ir.Value] = {}

    def add(self, name: str, first: ir.TensorProtocol) -> ir.Value:
        return self._interface.add_stored_input(STATE_PREFIX + name, first)

    def zeros(self, name: str, like: ir.Value) -> ir.Value:
        assert like.shape is not None
        dims, dtype = like.shape.numpy(), dtype_of(like)
        return self.add(
            name, ir.LazyTensor(lambda: ir.Tensor(np.zeros(dims, dtype.numpy())), dtype, ir.Shape(dims))
        )

    def decaying_sum(self, name: str, term: ir.Value, decay: float) -> ir.Value:
        """The new value of `state = decay * state + term`, which starts at 0."""
        old = self.zeros(name, term)
        self.updates[old] = self._b.Add(self._b.Mul(old, decay), term)
        return self.updates[old]


Update = Callable[[str, ir.Value, ir.Value, bool], ir.Value]
"""A weight's name, value and gradient, and whether it decays -> its new value."""


@dataclass(frozen=True)
class Sgd:
    name: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0

    def rule(self, b: Builder, state: _State, rate: ir.Value) -> Update:
        def update(name: str, weight: ir.Value, gradient: ir.Value, decays: bool) -> ir.Value:
            velocity = state.zeros(f"{name}/momentum", weight) if self.momentum else b.absent(weight)
            scalars = [
                b.cast_like(rate, weight),
                *(b.constant_like(x, weight) for x in (self.momentum, self.weight_decay * decays)),
            ]
            moved, following = b.multi(
                "SgdUpdate", weight, gradient, velocity, *scalars, outputs=2, domain=DOMAIN
            )
            if self.momentum:
                state.updates[velocity] = following
            return moved

        return update


@dataclass(frozen=True)
class AdamW:
    name: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def rule(self, b: Builder, state: _State, rate: ir.Value) -> Update:
        # 1 - beta**step, kept as a running sum: the subtraction would lose half of a float32's digits.
        mean_bias, square_bias = (
            state.decaying_sum(f"bias_correction{index}", b.constant_like(1 - beta, rate), beta)
            for index, beta in enumerate(self.betas, 1)
        )
        root = b.Sqrt(square_bias)
        retained = {True: b.Sub(1, b.Mul(rate, self.weight_decay)), False: b.constant_like(1, rate)}
        factors = (b.Div(b.Mul(rate, root), mean_bias), b.Mul(root, self.eps))

        def update(name: str, weight: ir.Value, gradient: ir.Value, decays: bool) -> ir.Value:
            rates = [b.constant_like(1 - beta, weight) for beta in self.betas]
            moments = [state.zeros(f"{name}/{moment}", weight) for moment in ("exp_avg", "exp_avg_sq")]
            scalars = [b.cast_like(factor, weight) for factor in (retained[decays], *factors)]
            moved, *following = b.multi(
                "AdamWUpdate", weight, gradient, *moments, *rates, *scalars, outputs=3, domain=DOMAIN
            )
            state.updates |= zip(moments, following, strict=True)
            return moved

        return update


Optimizer = Sgd | AdamW


def choose_optimizer(name: str | None, **settings: Any) -> Optimizer | None:
    """Settings that are None keep their defaults."""
    if name is not None:
        return make_optimizer(name, **settings)
    if given := [key for key, value in settings.items() if value is not None]:
        raise UsageError(f"{given[0]} needs an optimizer")
    return None


def make_optimizer(name: str, **settings: Any) -> Optimizer:
    if name not in OPTIMIZERS:
        raise UsageError(f"unknown optimizer {name!r}; choose one of {', '.join(OPTIMIZERS)}")
    default = Sgd() if name == "sgd" else AdamW()
    checked: dict[str, Any] = {}
    for key, value in settings.items():
        if value is None:
            continue
        if not hasattr(default, key):
            raise UsageError(f"{name} has no setting {key}")
        checked[key] = _checked_betas(value) if key == "betas" else checked_number(key, value)
    return dataclasses.replace(default, **checked)


def _checked_betas(betas: Any) -> tuple[float, ...]:
    if not isinstance(betas, Sequence | np.ndarray) or len(betas) != 2:
        raise UsageError(f"betas is {betas!r}, expected two numbers")
    return tuple(checked_number("beta", beta, below=1) for beta in betas)


def describe_optimizer(optimizer: Optimizer) -> str:
    return json.dumps(dataclasses.asdict(optimizer))


def stored_optimizer(model: ir.Model) -> Optimizer | None:
    """None for one that we did not add."""
    try:
        return make_optimizer(**json.loads(model.metadata_props[OPTIMIZER_KEY]))
    except (KeyError, ValueError, TypeError):
        return None


def exempt_from_decay(model: ir.Model, weights: Sequence[ir.Value]) -> None:
    """Leaves a note for the optimizer, which a trainer may add later."""
    if weights:
        model.metadata_props[NO_DECAY_KEY] = json.dumps(list(map(name_of, weights)))


def _exempt_from_decay(model: ir.Model) -> set[str]:
    with json_entry(model.metadata_props, NO_DECAY_KEY, "[]") as names:
        return set(names)


def add_optimizer(
    model: ir.Model, optimizer: Optimizer, gradients: Mapping[ir.Value, ir.Value], learning_rate: float | None
) -> None:
    """Adds each weight's `_next` output, computed from the graph output that holds its gradient."""
    interface = Interface(model)
    b = Builder(interface.opset, "optimizer")
    default = DEFAULT_LEARNING_RATE if learning_rate is None else checked_number(LEARNING_RATE, learning_rate)
    rate = interface.add_stored_input(LEARNING_RATE, ir.tensor(np.array(default, np.float32)))
    state = _State(interface, b)
    update = optimizer.rule(b, state, rate)
    exempt = _exempt_from_decay(model)
    weights: dict[ir.Value, ir.Value] = {}
    for weight, gradient in gradients.items():
        name, precise = name_of(weight), b.accumulator_type(weight)
        gradient = b.cast(b.shaped_like(gradient, weight), precise)
        if weight.dtype == precise:
            weights[weight] = update(name, weight, gradient, name not in exempt)
        else:
            # Small steps would round to nothing in a half type.
            master = state.add(name + MASTER_SUFFIX, _in_float32(weight))
            state.updates[master] = update(name, master, gradient, name not in exempt)
            weights[weight] = b.cast_like(state.updates[master], weight)
    interface.add_nodes(b)
    for old, new in (weights | state.updates).items():
        interface.add_output(name_of(old) + NEXT_SUFFIX, new, like=old)
    model.metadata_props[OPTIMIZER_KEY] = describe_optimizer(optimizer)


def _in_float32(weight: ir.Value) -> ir.TensorProtocol:
    half = tensor_of(weight)
    shape = ir.Shape(half.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(half.numpy().astype(np.float32)), ir.DataType.FLOAT, shape)
