"""PyTorch's recurrent layers as ONNX's own, while a module is traced.

Left to itself, the exporter unrolls an RNN over the example's length, and fixes that length in what follows
an LSTM or a GRU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

# ONNX's operator, and the places that its gates have in PyTorch's weights.
_LAYERS: dict[Any, tuple[str, Sequence[int], dict[str, Any]]] = {
    torch.lstm: ("LSTM", (0, 3, 1, 2), {}),
    torch.gru: ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    torch.rnn_tanh: ("RNN", (0,), {}),
    torch.rnn_relu: ("RNN", (0,), {"activations": ["Relu"]}),
}


def as_onnx_layers(function: Any, args: Sequence[Any]) -> tuple[torch.Tensor, ...] | None:
    """The results of a call, or None if it is no recurrent layer that ONNX has."""
    # Packed sequences have another signature, and an LSTM with a projection has states of two widths.
    if function not in _LAYERS or not isinstance(args[3], bool):
        return None
    states = list(args[1]) if function is torch.lstm else [args[1]]
    return _stack(function, args[0], states, *args[2:]) if states[0].shape[2] == states[-1].shape[2] else None


def _stack(
    function: Any,
    x: torch.Tensor,
    states: list[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    op_type, order, fixed = _LAYERS[function]
    ways, hidden, kinds = 1 + is_bidirectional, int(states[0].shape[2]), 4 if has_biases else 2
    attributes = {name: value * ways if isinstance(value, list) else value for name, value in fixed.items()}
    attributes |= {"hidden_size": hidden, "direction": "bidirectional" if is_bidirectional else "forward"}

    def in_onnx_order(weight: torch.Tensor) -> torch.Tensor:
        gates = torch.split(weight, [hidden] * len(order))
        return torch.cat([gates[place] for place in order])

    x, last = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        own = weights[layer * ways * kinds : (layer + 1) * ways * kinds]
        w, r, *biases = (torch.stack([*map(in_onnx_order, own[kind::kinds])]) for kind in range(kinds))
        first = [state[layer * ways : (layer + 1) * ways] for state in states]
        if layer and dropout and is_training:
            x = torch.dropout(x, dropout, True)
        steps, *ends = torch.onnx.ops.symbolic_multi_out(
            op_type,
            [x, w, r, torch.cat(biases, 1) if biases else None, None, *first],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[[x.shape[0], ways, x.shape[1], hidden], *[[ways, x.shape[1], hidden]] * len(states)],
        )
        x = torch.cat(steps.unbind(1), 2) if is_bidirectional else steps.squeeze(1)
        last.append(ends)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*last, strict=True))
