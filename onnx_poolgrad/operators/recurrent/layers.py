"""ONNX's RNN, GRU and LSTM as one product over all times and one Recurrence for each direction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.shape_inference import assume
from onnx_poolgrad.operators.recurrent.cells import Values, parts
from onnx_poolgrad.operators.recurrent.curves import PARAMETERS, ROLES

LAYERS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
"""With their default activations."""

_REVERSED = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}
_RANKS = (3, 3, 3, 2, 1, 3, 3, 2)


def recurrent_layer(
    b: Builder, op_type: str, inputs: Sequence[ir.Value | None], given: Mapping[str, Any]
) -> Values:
    """Takes a stock node's inputs and attributes, and gives Y, Y_h and, for an LSTM, Y_c."""
    x, w, r, bias, lengths, h, c, peepholes = [*inputs, *[None] * 8][:8]
    if x is None or w is None or r is None:
        raise ModelError("it needs X, W and R")
    if (directions := _REVERSED.get(given.get("direction", "forward"))) is None:
        raise ModelError(f"its direction is {given['direction']!r}, expected one of {', '.join(_REVERSED)}")
    for value, rank in zip(inputs, _RANKS, strict=False):
        if value is not None:
            assume(value, Fact(None, [None] * rank))
    dtype, wide, is_batch_first = dtype_of(x), b.accumulator_type(x), int(given.get("layout", 0) != 0)

    def each(value: ir.Value | None, axis: int = 0) -> Values:
        """The directions' shares."""
        if value is None:
            return [b.constant([], wide)] * len(directions)
        value = b.cast(value, wide)
        return [b.Squeeze(part, [axis]) for part in (parts(b, value, 2, axis) if directions[1:] else [value])]

    x = b.cast(b.Transpose(x, perm=[1, 0, 2]) if is_batch_first else x, wide)
    if lengths is not None:
        lengths = b.cast(lengths, ir.DataType.INT64)
        # A NaN in the padding would otherwise reach W's gradient.
        times = b.Unsqueeze(b.arange(b.size(x, 0)), [1, 2])
        x = b.shaped_like(b.Where(b.Less(times, b.Unsqueeze(lengths, [1])), x, 0), x)

    results = []
    shares = each(w), each(r), each(bias), each(peepholes), each(h, is_batch_first), each(c, is_batch_first)
    for reverse, curves, own_w, own_r, own_bias, v, *first in zip(
        directions, _curves(op_type, given, len(directions)), *shares, strict=True
    ):
        projected = b.MatMul(x, b.Transpose(own_w, perm=[1, 0]))
        resets_late = op_type == "GRU" and given.get("linear_before_reset")
        if bias is not None:
            w_bias, r_bias = parts(b, own_bias, 2)
            projected = b.Add(projected, w_bias if resets_late else b.Add(w_bias, r_bias))
            v = r_bias if resets_late else v
        elif resets_late:
            v = b.zeros([b.size(own_r, 0)], x)
        outputs = b.multi(
            "Recurrence",
            *(projected, own_r, v, lengths or b.constant([], ir.DataType.INT64), *first),
            outputs=6,
            domain=DOMAIN,
            cell=op_type.lower(),
            reverse=reverse or None,
            clip=given.get("clip"),
            input_forget=given.get("input_forget") or None,
            **curves,
        )
        results.append(outputs[: 3 if op_type == "LSTM" else 2])

    joined = []
    for index, values in enumerate(zip(*results, strict=True)):
        axis = (index == 0) + is_batch_first
        if index == 0 and is_batch_first:
            values = tuple(b.Transpose(y, perm=[1, 0, 2]) for y in values)
        pieces = [b.Unsqueeze(value, [axis]) for value in values]
        joined.append(b.cast(b.Concat(*pieces, axis=axis) if pieces[1:] else pieces[0], dtype))
    return joined


def _curves(op_type: str, given: Mapping[str, Any], directions: int) -> list[dict[str, Any]]:
    """Each direction's activations, as Recurrence's attributes."""
    count, known = len(LAYERS[op_type]), {name.lower(): name for name in PARAMETERS}
    names = list(given.get("activations") or LAYERS[op_type] * directions)
    if op_type == "RNN" and len(names) == 2:  # ONNX's default lists two, whatever the direction.
        names = names[:directions]
    if len(names) != count * directions:
        raise ModelError(f"it has {len(names)} activations, expected {count * directions}")
    if given.get("clip", 1) <= 0:
        raise ModelError(f"its clip is {given['clip']}, expected a positive number")
    lists = {key: list(given.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    curves: list[dict[str, Any]] = [{} for _ in range(directions)]
    for index, written in enumerate(names):
        if (name := known.get(written.lower())) is None:
            raise UnsupportedError(f"its activation {written!r} is none of {', '.join(PARAMETERS)}")
        role, own = ROLES[index % count], curves[index // count]
        own[role] = name
        for (key, listed), default in zip(lists.items(), PARAMETERS[name], strict=False):
            # onnxruntime gives an RNN's parameters out by direction, and has other defaults for them.
            if op_type == "RNN":
                value = listed[index] if index < len(listed) else None
            else:
                value = listed.pop(0) if listed else default
            if value is None:
                raise UnsupportedError(
                    f"runtimes differ on its {name} unless activation_{key} has a value for it"
                )
            own[f"{role}_{key}"] = float(value)
    return curves
