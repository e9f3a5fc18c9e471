"""Low-rank adapters: a weight W acts as W + alpha / rank * B @ A, and only A and B are trained.

A is [rank, inputs...] and B is [outputs, rank, 1...], as in PEFT, however the weight is stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from onnx_poolgrad.arguments import is_integer
from onnx_poolgrad.errors import UsageError

LORA_KEY = "onnx_poolgrad.lora"
A_SUFFIX, B_SUFFIX = ".lora_A", ".lora_B"
DEFAULT_RANK, DEFAULT_ALPHA = 8, 16

_HIGHEST_RANK = 4096


@dataclass(frozen=True)
class Lora:
    patterns: Sequence[str] = ()
    rank: int = DEFAULT_RANK
    alpha: float = DEFAULT_ALPHA
    dropout: float = 0.0

    def __post_init__(self) -> None:
        rank, alpha, dropout = self.rank, self.alpha, self.dropout
        if not is_integer(rank) or not 1 <= rank <= _HIGHEST_RANK:
            raise UsageError(f"the LoRA rank is {rank!r}, expected an integer from 1 to {_HIGHEST_RANK}")
        if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
            raise UsageError(f"the LoRA alpha is {alpha!r}, expected a finite number above 0")
        if not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
            raise UsageError(f"the LoRA dropout is {dropout!r}, expected a number from 0 to below 1")
        if not self.patterns and (rank, alpha, dropout) != (DEFAULT_RANK, DEFAULT_ALPHA, 0):
            raise UsageError("a LoRA rank, alpha or dropout needs --lora, to name the weights")
