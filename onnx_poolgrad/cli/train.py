"""`onnx-poolgrad train`"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_poolgrad.cli.arguments import Commands
from onnx_poolgrad.cli.optimizer_arguments import add_optimizer_arguments, optimizer_settings
from onnx_poolgrad.cli.output import console, plain
from onnx_poolgrad.errors import DataError, DivergenceError, UsageError

if TYPE_CHECKING:
    from onnx_poolgrad.training.data import Arrays
    from onnx_poolgrad.training.parallel import Ranks
    from onnx_poolgrad.training.trainer import Progress, Trainer

_SIGNALLED = 128


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "train",
        help="train with a step graph",
        description="Train with a step graph. Ctrl-C saves and stops. Under mpiexec, ranks share a batch.",
    )
    parser.add_argument(
        "model", metavar="STEP", help="from export, rewrite --checkpoint, or an earlier train"
    )
    parser.add_argument("--data", required=True, metavar="FILE.npz", help="an array for each data input")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the trained step graph")
    parser.add_argument("--epochs", type=int, default=1, metavar="N", help="how many more (default: 1)")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: as before, or 32")
    parser.add_argument("--held-out", metavar="FILE.npz", help="data to score after each epoch")
    parser.add_argument("--inference-output", metavar="FILE", help="also write the plain trained model")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="for shuffling and Dropout (default: as before, or 0)"
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="for each process (default: its share of cores)"
    )
    add_optimizer_arguments(parser, default="the graph's own, or adamw")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from onnx_poolgrad.training.parallel import Ranks, launched_communicator

    ranks = Ranks(launched_communicator())
    with ranks.ending_together():
        return _train(options, ranks)


def _train(options: argparse.Namespace, ranks: Ranks) -> int:
    from onnx_poolgrad.files import check_writable, load_arrays
    from onnx_poolgrad.training.trainer import Trainer

    if ranks.rank == 0:
        _check_outputs([check_writable(path) for path in (options.output, options.inference_output) if path])
    trainer = Trainer(
        options.model,
        options.optimizer,
        learning_rate=options.lr,
        seed=options.seed,
        threads=options.threads,
        communicator=ranks.communicator,
        **optimizer_settings(options),
    )
    data = load_arrays(options.data)
    held_out = load_arrays(options.held_out) if options.held_out else None
    display = _Display(trainer, held_out, is_shown=ranks.rank == 0)
    with _stop_signals() as received:

        def on_step(progress: Progress) -> bool:
            display.update(progress)
            return bool(received)

        try:
            with display:
                trainer.fit(data, options.epochs, options.batch_size, on_step=on_step)
        except DivergenceError as fault:
            _save(trainer, options, ranks)
            raise DivergenceError(f"{fault}. {options.output} holds the last good state") from fault
        _save(trainer, options, ranks)
    if received:
        display.say(f"Stopped. To go on from here, train with {options.output}")
        return _SIGNALLED + received[0]
    display.say("Wrote " + " and ".join(filter(None, [options.output, options.inference_output])))
    return 0


def _check_outputs(paths: list[Path]) -> None:
    if len(set(paths)) < len(paths):
        raise UsageError("-o and --inference-output name the same file")


def _save(trainer: Trainer, options: argparse.Namespace, ranks: Ranks) -> None:
    trainer.save(options.output)
    if options.inference_output:
        trainer.save(options.inference_output, inference=True)
    ranks.wait_for_all()


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and a scheduler's SIGTERM, so that the step under way ends and is saved."""
    received: list[int] = []
    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda caught, frame: received.append(caught))
                handlers.callback(signal.signal, number, before)
        yield received


class _Display:
    """A line for each epoch and, on a terminal, a bar for the one under way."""

    def __init__(self, trainer: Trainer, held_out: Arrays | None, is_shown: bool) -> None:
        from rich import progress

        self._trainer, self._held_out, self._is_shown = trainer, held_out, is_shown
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
        if self._held_out is not None:
            self.say(f"at the start  {self._scores()}")
        if not self._bar.disable:
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, progress: Progress) -> None:
        text = f"epoch {progress.epoch}  loss {progress.loss:.4g}"
        self._bar.update(self._task, description=text, completed=progress.batch, total=progress.batches)
        if progress.batch == progress.batches:
            self.say(f"{text}  {self._scores()}".rstrip())
            self._bar.reset(self._task)

    def say(self, text: str) -> None:
        if self._is_shown:
            self._bar.console.print(plain(text), soft_wrap=True)

    def _scores(self) -> str:
        if self._held_out is None:
            return ""
        try:
            scores = self._trainer.evaluate(self._held_out)
        except DataError as fault:
            raise DataError(f"--held-out: {fault}") from fault
        accuracy = "" if scores.accuracy is None else f"  accuracy {scores.accuracy:.2%}"
        return f"held-out loss {scores.loss:.4g}{accuracy}"
