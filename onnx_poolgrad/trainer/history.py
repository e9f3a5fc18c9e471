"""What a run has scored so far. It is saved with the state, so that the two always agree."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.trainer.evaluation import Scores
from onnx_poolgrad.trainer.fitting import Progress

HISTORY_KEY = "onnx_poolgrad.history"
_EPOCH_LOSS = "tally"  # its key in the stored JSON

Line = dict[str, float | None]


@dataclass(frozen=True)
class EpochLoss:
    """The training loss of an epoch, up to a batch."""

    epoch: int = 0
    batch: int = 0
    samples: int = 0
    total: float = 0.0

    @property
    def loss(self) -> float:
        return self.total / self.samples if self.samples else math.nan


@dataclass(frozen=True)
class Best:
    epoch: int = 0
    """0 for none, or for another run's."""
    loss: float = 0.0
    contest: str = ""
    """Digests of the held-out data that gave the loss, and of the file that has the model."""


@dataclass(frozen=True)
class Unfinished:
    command: str = ""
    """A digest of its settings."""
    last_epoch: int = 0


@dataclass
class History:
    lines: list[Line] = field(default_factory=list)
    epoch_loss: EpochLoss = field(default_factory=EpochLoss)
    best: Best = field(default_factory=Best)
    unfinished: Unfinished = field(default_factory=Unfinished)

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> History:
        ended = Position.read(metadata).epochs
        with json_entry(metadata, HISTORY_KEY) as fields:
            # Divergence may have taken the state back into an epoch that had ended.
            lines = [_line(line) for line in fields.get("lines", []) if line["epoch"] <= ended]
            kinds = {_EPOCH_LOSS: EpochLoss, "best": Best, "unfinished": Unfinished}
            return cls(lines, *(_typed(kind, fields.get(key, {})) for key, kind in kinds.items()))

    def write(self, metadata: MutableMapping[str, str]) -> None:
        fields = dataclasses.asdict(self)
        fields[_EPOCH_LOSS] = fields.pop("epoch_loss")
        metadata[HISTORY_KEY] = json.dumps(fields)

    def add_step(self, progress: Progress) -> None:
        last = self.epoch_loss
        follows = (last.epoch, last.batch + 1) == (progress.epoch, progress.batch)
        samples, total = (last.samples, last.total) if follows else (0, 0.0)
        if progress.batch_loss is not None:
            samples, total = samples + progress.samples, total + progress.batch_loss * progress.samples
        self.epoch_loss = EpochLoss(progress.epoch, progress.batch, samples, total)

    def end_epoch(self, held_out: Scores | None) -> Line:
        line: Line = {"epoch": self.epoch_loss.epoch, "loss": self.epoch_loss.loss}
        if held_out is not None:
            line["held_out_loss"] = held_out.loss
            if held_out.accuracy is not None:
                line["held_out_accuracy"] = held_out.accuracy
            if held_out.mean_iou is not None:
                line["held_out_mean_iou"] = held_out.mean_iou
        self.lines.append(_line(line))
        return self.lines[-1]


def _line(numbers: Line) -> Line:
    """JSON has no NaN."""
    return {name: x if x is not None and math.isfinite(x) else None for name, x in numbers.items()}


def _typed(kind: type[Any], fields: Mapping[str, Any]) -> Any:
    if any(type(value) is not type(getattr(kind, name)) for name, value in fields.items()):
        raise TypeError(fields)
    return kind(**fields)
