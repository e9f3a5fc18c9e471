"""What `train` shows while it runs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from rich import progress

from onnx_poolgrad.cli.output import abandon_stdout, console, say
from onnx_poolgrad.errors import plain
from onnx_poolgrad.trainer.evaluation import Scores
from onnx_poolgrad.trainer.history import EpochLoss


class Display:
    """A line for each epoch and, on a terminal, a bar for the one under way."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self.fault: OSError | None = None
        """Why the log took no more lines."""
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console(),
            transient=True,
            disable=not (is_shown and sys.stdout.isatty()),
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> None:
        if not self._bar.disable:
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with self._writing():
                self._bar.stop()

    def show_step(self, so_far: EpochLoss, batches: int | None) -> None:
        self._bar.update(self._task, description=_heading(so_far), completed=so_far.batch, total=batches)

    def show_epoch(self, so_far: EpochLoss, held_out: Scores | None) -> None:
        self.say(_heading(so_far) + (f"  {scores_text(held_out)}" if held_out else ""))
        self._bar.reset(self._task)

    def say(self, text: str) -> None:
        with self._writing():
            if not self._bar.disable:
                self._bar.console.print(plain(text), soft_wrap=True)
            elif self._is_shown:
                say(text)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as fault:
            self.fault = fault
            abandon_stdout()


def scores_text(scores: Scores) -> str:
    accuracy = "" if scores.accuracy is None else f"  accuracy {scores.accuracy:.2%}"
    mean_iou = "" if scores.mean_iou is None else f"  mean IoU {scores.mean_iou:.2%}"
    return f"held-out loss {scores.loss:.4g}{accuracy}{mean_iou}"


def _heading(so_far: EpochLoss) -> str:
    return f"epoch {so_far.epoch}  loss {so_far.loss:.4g}"
