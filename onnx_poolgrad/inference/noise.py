"""Takes out of a net the noise that only training has, where other nodes than Dropout spell it out.

Each draw is followed as a table of its quantiles. So a layer is told by what it computes, in any spelling.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.choices import INFERENCE_NOISES
from onnx_poolgrad.errors import UnsupportedError, UsageError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.editing import builder_for, replace
from onnx_poolgrad.graph.facts import fact_of
from onnx_poolgrad.graph.fills import fill_of
from onnx_poolgrad.graph.known_values import NUMPY_FORMS, Array
from onnx_poolgrad.graph.matching import SCALED, Matcher, factor_of
from onnx_poolgrad.graph.nodes import attributes, describe, op_key, optional_input
from onnx_poolgrad.graph.pytorch_calls import is_from_pytorch
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused

_QUANTILES = 2**16
_MOVING = traits.CASTS | traits.REARRANGING | traits.REPEATING
_ITEMWISE = traits.ARITHMETIC | traits.COMPARISONS | {"Floor", "Neg", "Not", "Where"}
_LAYERS = traits.PRODUCTS | {"Concat"}


class _Noisy(NamedTuple):
    """A value that is gain * signal + offset, for each quantile of one draw."""

    draw: ir.Node
    offset: Array
    gain: Array | None = None
    signal: ir.Value | None = None


def settle_noise(model: ir.Model, choice: str | None, spared: Collection[ir.Node]) -> None:
    """A mask that keeps its signal's mean is a dropout. For PyTorch's other noise, `choice` decides."""
    if choice not in (None, *INFERENCE_NOISES):
        raise UsageError(f"inference_noise is {choice!r}; choose {' or '.join(INFERENCE_NOISES)}")

    def draws() -> list[ir.Node]:
        return [node for node in model.graph.all_nodes() if is_random(node) and node not in spared]

    if not draws():
        return
    remove_unused(model.graph)
    infer_model(model)
    opset = model.opset_imports[""]
    masking = _skip_layers(model.graph, opset, draws(), skips_any_mask=choice == "off")
    remove_unused(model.graph)
    for node in draws():
        if choice == "off" and node not in masking and node.op_type.startswith("Random"):
            replace(node, b := builder_for(node, opset), _mean(b, node))
        elif choice == "off":
            raise UnsupportedError(
                f"the noise of {describe(node)} has no neutral value; "
                "export the net with onnx_poolgrad.torch.export_module, or with that layer in eval()"
            )
        elif choice is None and is_from_pytorch(model) and not _is_sampling(node):
            raise UnsupportedError(
                f"the file does not show whether the net has the noise of {describe(node)} in eval() too; "
                "pass --inference-noise keep or off, or export it with onnx_poolgrad.torch.export_module"
            )


def _skip_layers(graph: ir.Graph, opset: int, draws: list[ir.Node], skips_any_mask: bool) -> set[ir.Node]:
    """Returns the draws that are made into masks."""
    known: dict[ir.Value | None, _Noisy] = {}
    masking = set()
    for node in list(graph.all_nodes()):
        if node in draws:
            found = _drawn(node)
        elif any(value in known for value in node.inputs):
            found = _followed(node, known)
        else:
            continue
        b = builder_for(node, opset)
        if found is None:
            if (slope := _random_slope(node, known)) is not None:
                replace(node, b, b.LeakyRelu(node.inputs[0], alpha=slope))
        elif (signal := _unmasked(found, node.outputs[0], skips_any_mask)) is not None:
            replace(node, b, signal)
        else:
            known[node.outputs[0]] = found
            if found.signal is None and np.isin(found.offset, (0, 1)).all():
                masking.add(found.draw)
    return masking


def _drawn(node: ir.Node) -> _Noisy | None:
    places, given = (np.arange(_QUANTILES) + 0.5) / _QUANTILES, attributes(node)
    if node.op_type.startswith("RandomUniform"):
        low, high = given.get("low", 0.0), given.get("high", 1.0)
        return _Noisy(node, low + (high - low) * places)
    if node.op_type == "Bernoulli" and (chance := fill_of(node.inputs[0], is_fixed=True)) is not None:
        return _Noisy(node, 1.0 * (places < chance))
    return None


def _followed(node: ir.Node, known: dict[ir.Value | None, _Noisy]) -> _Noisy | None:
    """None unless the result has one draw, and is linear in at most one signal."""
    if node.domain or len(node.outputs) != 1:
        return None
    if node.op_type in _MOVING:
        source, dtype = known.get(node.inputs[0]), node.outputs[0].dtype
        if source is None or source.signal is not None:
            return source if node.op_type == "Identity" else None
        if dtype == ir.DataType.BOOL:
            return source._replace(offset=1.0 * (source.offset != 0))
        return (
            source if dtype and dtype.is_floating_point() else source._replace(offset=np.trunc(source.offset))
        )
    if node.op_type not in _ITEMWISE:
        return None
    draws = {known[value].draw for value in node.inputs if value in known}
    draw, operands = draws.pop(), []
    for value in node.inputs:
        number = fill_of(value, is_fixed=node.outputs[0].dtype == ir.DataType.BOOL)
        plain = (
            _Noisy(draw, np.zeros(1), np.ones(1), value)
            if number is None
            else _Noisy(draw, np.array([number]))
        )
        operands.append(known.get(value, plain))
    signals = {operand.signal for operand in operands} - {None}
    places = [index for index, operand in enumerate(operands) if operand.signal is not None]
    is_linear = {
        "Add": True,
        "Sub": True,
        "Mul": len(places) < 2,
        "Div": 1 not in places,
        "Where": 0 not in places,
    }
    if draws or len(signals) > 1 or (signals and not is_linear.get(node.op_type)):
        return None

    def at(signal: int) -> Array:
        given = (item.offset + (0 if item.gain is None else item.gain * signal) for item in operands)
        with np.errstate(all="ignore"):
            return np.broadcast_to(1.0 * NUMPY_FORMS[node.op_type](*given), _QUANTILES)

    return _Noisy(draw, at(0), at(1) - at(0), signals.pop()) if signals else _Noisy(draw, at(0))


def _unmasked(noisy: _Noisy, result: ir.Value, skips_any_mask: bool) -> ir.Value | None:
    """The input of the dropout layer whose result this is, if it is one."""
    signal, gain, offset = noisy.signal, noisy.gain, noisy.offset
    if signal is None or gain is None or not np.allclose(gain[gain != 0], gain.max(), 1e-9, 0):
        return None
    before, after = fact_of(signal).dims, fact_of(result).dims
    if before is not None and after is not None and [n == 1 for n in before] != [n == 1 for n in after]:
        return None  # The mask broadcasts its signal.
    rounding = 1e-2 if signal.dtype is not None and signal.dtype.bitwidth < 32 else 1e-5
    tolerance = rounding + gain.max() / _QUANTILES
    if offset.any():  # AlphaDropout keeps a mean of 0 and a variance of 1.
        moments = offset.mean(), (gain**2 + offset**2).mean() - 1
        return signal if not gain.all() and np.allclose(moments, 0, atol=10 * tolerance) else None
    source, factor = _before_scaling(signal)
    if abs(gain.mean() - 1) <= tolerance and (gain.all() or gain.max() != 1):
        return signal
    if abs(gain.mean() * factor - 1) <= tolerance * abs(factor) and factor != 1:
        return source
    return signal if skips_any_mask and gain.max() == 1 and not _is_scaled_next(result) else None


def _before_scaling(value: ir.Value) -> tuple[ir.Value, float]:
    """What a constant factor makes the value from, and that factor."""
    found = Matcher(number=fill_of).match(SCALED.where(factor_of), value)
    return (found["x"], factor_of(found)) if found else (value, 1.0)


def _is_scaled_next(value: ir.Value) -> bool:
    return any(_before_scaling(reader.outputs[0])[1] > 1 for reader in value.consumers())


def _random_slope(node: ir.Node, known: dict[ir.Value | None, _Noisy]) -> float | None:
    """RReLU, which in inference takes its slopes' mean."""
    slope = known.get(node.inputs[1]) if op_key(node) == ("", "PRelu") else None
    return None if slope is None or slope.signal is not None else float(slope.offset.mean())


def _mean(b: Builder, node: ir.Node) -> ir.Value:
    given, like = attributes(node), optional_input(node, 0)
    middle = (given.get("low", 0.0) + given.get("high", 1.0)) / 2
    number = b.constant_like(given.get("mean", 0.0) if "Normal" in node.op_type else middle, node.outputs[0])
    return b.Expand(number, list(given["shape"]) if like is None else b.shape(like))


def _is_sampling(node: ir.Node) -> bool:
    """Whether the net draws from a distribution that it computes, or from the noise alone makes its data."""
    if not node.op_type.startswith("Random"):
        return node.op_type == "Multinomial" or _comes_from(node.inputs[0], ("Sigmoid", "Softmax"))
    return all(_samples_with(reader, node.outputs[0]) for reader in node.outputs[0].consumers())


def _samples_with(node: ir.Node, noise: ir.Value) -> bool:
    others = [value for value in node.inputs if value is not None and value is not noise]
    if node.op_type in ("Shape", *_LAYERS):
        return True
    if node.op_type in _MOVING or (node.op_type == "Mul" and others and fill_of(others[0]) is not None):
        return all(_samples_with(reader, node.outputs[0]) for reader in node.outputs[0].consumers())
    if node.op_type == "Mul":
        return any(_comes_from(value, ("Exp", "Softplus")) for value in others)
    return node.op_type in ("Less", "Greater") and any(_comes_from(value, ("Sigmoid",)) for value in others)


def _comes_from(value: ir.Value | None, op_types: Collection[str], depth: int = 6) -> bool:
    if value is None or (node := value.producer()) is None or not depth:
        return False
    is_passed = node.op_type in (*_MOVING, *_ITEMWISE, "Clip", "Pow", "Sqrt")
    sources = node.inputs[:1] if node.op_type in _MOVING else node.inputs
    return node.op_type in op_types or (
        is_passed and any(_comes_from(v, op_types, depth - 1) for v in sources)
    )
