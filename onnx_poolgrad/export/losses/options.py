"""Which losses a step graph has, and on what."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.arguments import is_integer
from onnx_poolgrad.choices import LOSSES
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.graph.builder import Builder

LossFunction = Callable[[Builder, ir.Value, ir.Value], ir.Value]
"""Builds a scalar from a prediction and its target."""
Loss = str | LossFunction

DEFAULT_LOSS = "cross-entropy"
CROSS_ENTROPIES = ("cross-entropy", "next-token")
WITH_LABELS = (*CROSS_ENTROPIES, "ctc")
WITH_LOGITS = (*WITH_LABELS, "bce")

_IGNORED_BY_DEFAULT = -100
_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class LossOptions:
    """Export's keywords, as the user gave them. Each setting holds for all the losses that have it."""

    loss: Loss | Sequence[Loss] | None = DEFAULT_LOSS
    prediction: str | Sequence[str] | None = None
    loss_weights: Sequence[float] | None = None
    loss_output: str | None = None
    """The model's own loss."""
    class_weights: Sequence[float] | str | None = None
    """Numbers, or "balanced"."""
    ignore_index: int | None = None
    class_axis: int | None = None
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        self._check_types()
        self._check_losses()
        self._check_settings()

    @property
    def is_list(self) -> bool:
        return isinstance(self.loss, list | tuple)

    @property
    def losses(self) -> list[Loss]:
        """Those that export adds."""
        return [] if self.loss_output is not None else [loss for loss in self._given if loss != "none"]

    @property
    def predictions(self) -> list[str]:
        return [self.prediction] if isinstance(self.prediction, str) else list(self.prediction or ())

    @property
    def has_loss(self) -> bool:
        return bool(self.losses) or self.loss_output is not None

    @property
    def ignored(self) -> int:
        return _IGNORED_BY_DEFAULT if self.ignore_index is None else int(self.ignore_index)

    @property
    def _given(self) -> list[Loss]:
        if isinstance(self.loss, list | tuple):
            return list(self.loss)
        return ["none" if self.loss is None else self.loss]  # type: ignore[list-item]

    def _check_types(self) -> None:
        """Leaves plain lists of numbers, from whatever arrays were given."""
        is_balanced = isinstance(self.class_weights, str) and self.class_weights == "balanced"
        for field in ("loss_weights", "class_weights")[: 1 if is_balanced else 2]:
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, _numbers(given, field.replace("_", " ")))
        names = self.prediction if isinstance(self.prediction, list | tuple) else [self.prediction]
        if self.prediction is not None and not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"the prediction is {self.prediction!r}, expected a tensor's name or a list of them"
            )
        if not isinstance(self.loss_output, str | None):
            raise UsageError(f"the loss output is {self.loss_output!r}, expected a tensor's name")
        if not _is_finite(self.label_smoothing) or not 0 <= self.label_smoothing <= 1:
            raise UsageError(
                f"the label smoothing is {self.label_smoothing!r}, expected a number from 0 to 1"
            )

    def _check_losses(self) -> None:
        for loss in self._given:
            if not callable(loss) and not (isinstance(loss, str) and loss in LOSSES):
                raise UsageError(f"unknown loss {loss!r}; choose one of {', '.join(LOSSES)}")
        if self.is_list and (not self._given or "none" in self._given):
            raise UsageError("a list of losses needs at least one, and cannot hold none")
        if self.is_list and "contrastive" in self._given:
            raise UsageError(
                "the contrastive loss takes pairs of samples, so it cannot be in a list of losses"
            )
        if self.loss_output is not None and self._given not in ([DEFAULT_LOSS], ["none"]):
            raise UsageError("--loss-output names the model's own loss, so it cannot go with --loss")
        count, named = len(self.losses), len(self.predictions)
        if count and named not in (0, count):
            raise UsageError(f"each loss needs one prediction; there are {count} and {named}")
        if self.loss_weights is not None and len(self.loss_weights) != count:
            raise UsageError(f"each loss needs one weight; there are {count} and {len(self.loss_weights)}")

    def _check_settings(self) -> None:
        for is_given, need, takers in (
            (self.class_weights is not None, "class weights need", (*CROSS_ENTROPIES, "bce")),
            (self.label_smoothing != 0, "label smoothing needs", CROSS_ENTROPIES),
            (self.ignore_index is not None, "ignored labels need", WITH_LABELS),
            (self.class_axis is not None, "the class axis needs", WITH_LOGITS),
        ):
            if is_given and not any(loss in takers for loss in self.losses):
                raise UsageError(f"{need} {' or '.join(takers)}")
        if self.class_axis is not None and not is_integer(self.class_axis):
            raise UsageError(f"the class axis is {self.class_axis!r}, expected an integer")
        if self.class_weights == "balanced" and "next-token" in self.losses:
            raise UsageError("balanced classes need cross-entropy or bce")
        if isinstance(self.class_weights, list) and min(self.class_weights) < 0:
            raise UsageError("class weights must be finite and not negative")
        index = self.ignore_index
        if index is not None and not (is_integer(index) and abs(int(index)) < 2**63):
            raise UsageError(f"the ignored index is {index!r}, expected a 64-bit integer")


def _numbers(given: Any, what: str) -> list[float]:
    try:
        items = given.tolist() if hasattr(given, "tolist") else given
        numbers = [] if isinstance(items, str | bytes | Mapping | Set) else list(items)
        numbers = [x.item() if hasattr(x, "item") else x for x in numbers]
    except (TypeError, ValueError, RuntimeError):
        numbers = []
    if not numbers or not all(map(_is_finite, numbers)):
        raise UsageError(f"the {what} are {reprlib.repr(given)}, expected a list of finite numbers")
    if not any(numbers):
        raise UsageError(f"the {what} are all 0, so nothing would be learnt")
    return [float(number) for number in numbers]


def _is_finite(number: object) -> bool:
    return isinstance(number, Real) and abs(number) <= _LARGEST_FLOAT32  # type: ignore[operator]
