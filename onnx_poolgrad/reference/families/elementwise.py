"""Our fused element-wise programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnx_poolgrad.reference.arrays import Array, like, wide
from onnx_poolgrad.reference.families.activations import activate, pass_back
from onnx_poolgrad.reference.nodes.activations import erf

_OUTPUTS = 4
_UNARY: dict[str, Callable[[Array], Array]] = {
    "Identity": np.copy,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Floor": np.floor,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Erf": erf,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


def elementwise(
    *inputs: Array,
    steps: str,
    operands: Sequence[int],
    results: Sequence[int],
    sums: int = 0,
    axes: Sequence[int] = (),
) -> tuple[Array, ...]:
    """Each step rounds to the inputs' type, as a node would."""
    values, numbers = list(inputs), iter(operands)

    def value() -> Array:
        return wide(values[next(numbers)])

    def number() -> float:
        return float(np.uint32(next(numbers)).view(np.float32))

    for name, _, function in (word.partition(":") for word in steps.split()):
        if name in _UNARY:
            result = _UNARY[name](value())
        elif name in _BINARY:
            result = _BINARY[name](value(), value())
        elif name == "Activation":
            result = activate(value(), function, number())
        elif name == "ActivationGrad":
            result = pass_back(value(), value(), function, number())
        else:
            result = np.where(value() != 0, value(), value()) if name == "Where" else np.array(number())
        values.append(like(np.asarray(result), inputs[0]))
    outputs = list(np.broadcast_arrays(*(values[index] for index in results)))
    for index in range(len(outputs) - sums, len(outputs)):
        outputs[index] = like(wide(outputs[index]).sum(tuple(axes), keepdims=True), inputs[0])
    return *outputs, *[np.zeros(0, inputs[0].dtype)] * (_OUTPUTS - len(outputs))


FUNCTIONS = {"Elementwise": elementwise}
