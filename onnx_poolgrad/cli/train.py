"""`onnx-poolgrad train`"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_poolgrad.cli.arguments import Commands
from onnx_poolgrad.cli.optimizer_arguments import add_optimizer_arguments, optimizer_settings
from onnx_poolgrad.cli.output import abandon_stdout, console, report, say
from onnx_poolgrad.errors import DataError, DivergenceError, FileError, PoolGradError, UsageError, plain

if TYPE_CHECKING:
    from onnx_poolgrad.training.data import Data
    from onnx_poolgrad.training.fitting import Progress
    from onnx_poolgrad.training.parallel import Ranks
    from onnx_poolgrad.training.trainer import Trainer

_SIGNALLED = 128
_STOP_SIGNALS = (
    "SIGINT",
    "SIGTERM",
    "SIGHUP",
    "SIGQUIT",
    "SIGBREAK",
    "SIGUSR1",
    "SIGUSR2",
    "SIGXCPU",
    "SIGALRM",
)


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
    from onnx_poolgrad.array_files import ArrayFile
    from onnx_poolgrad.training.trainer import Trainer

    if ranks.rank == 0:
        _check_outputs(options)
    trainer = Trainer(
        options.model,
        options.optimizer,
        learning_rate=options.lr,
        seed=options.seed,
        threads=options.threads,
        communicator=ranks.communicator,
        **optimizer_settings(options),
    )
    data = ArrayFile(options.data)
    held_out = ArrayFile(options.held_out) if options.held_out else None
    if options.inference_output:
        trainer.inference_model()  # A refusal must come before the training, not after it.
    display, has_stepped = _Display(trainer, held_out, is_shown=ranks.rank == 0), False

    kept = f"{options.output} holds the last good state"

    with _stop_signals() as received:

        def on_step(progress: Progress) -> bool:
            nonlocal has_stepped
            has_stepped = True
            display.update(progress)
            return bool(received or display.fault)

        try:
            with display:
                trainer.fit(data, options.epochs, options.batch_size, on_step=on_step)
        except BaseException as fault:
            if not has_stepped and not isinstance(fault, DivergenceError):
                raise
            _save(trainer, options, ranks, is_shared=isinstance(fault, PoolGradError))
            if isinstance(fault, PoolGradError):
                raise type(fault)(f"{fault}. {kept}") from fault
            report("note", kept)
            raise
        _save(trainer, options, ranks)
    if received:
        display.say(f"Stopped. To go on from here, train with {options.output}")
        return _SIGNALLED + received[0]
    if display.fault:
        raise FileError(f"cannot write the log: {display.fault.strerror}. {kept}")
    display.say("Wrote " + " and ".join(filter(None, [options.output, options.inference_output])))
    return 0


def _check_outputs(options: argparse.Namespace) -> None:
    from onnx_poolgrad.model_io import data_files_of
    from onnx_poolgrad.safe_writing import check_writable, refuse_overwriting

    outputs = [options.output, options.inference_output]
    if len({check_writable(path) for path in outputs if path}) < len(list(filter(None, outputs))):
        raise UsageError("-o and --inference-output name the same file")
    refuse_overwriting(outputs, {"the data": options.data, "the held-out data": options.held_out})
    refuse_overwriting(outputs[1:], {"the step graph": options.model})
    for path in data_files_of(options.model):
        refuse_overwriting(outputs, {"the step graph's weights": path})


def _save(trainer: Trainer, options: argparse.Namespace, ranks: Ranks, is_shared: bool = True) -> None:
    """If all ranks have come here, which `is_shared` says, the others wait: their exit would end the job."""
    try:
        trainer.save(options.output)
    except FileError as fault:
        rescued = Path(tempfile.mkdtemp(prefix="onnx-poolgrad-"), Path(options.output).name)
        trainer.save(rescued)
        raise FileError(f"{fault}. The trained state is in {rescued} instead") from fault
    if options.inference_output:
        trainer.save(options.inference_output, inference=True)
    if is_shared:
        ranks.wait_for_all()


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Notes the signals that would end the process, so that the step under way ends and is saved."""
    received: list[int] = []
    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)):
                # Under nohup a hang-up must go on being ignored.
                if number == signal.SIGINT or signal.getsignal(number) == signal.SIG_DFL:
                    before = signal.signal(number, lambda caught, frame: received.append(caught))
                    handlers.callback(signal.signal, number, before)
        yield received


class _Display:
    """A line for each epoch and, on a terminal, a bar for the one under way."""

    def __init__(self, trainer: Trainer, held_out: Data | None, is_shown: bool) -> None:
        from rich import progress

        self._trainer, self._held_out, self._is_shown = trainer, held_out, is_shown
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
        if self._held_out is not None:
            self.say(f"at the start  {self._scores()}")
        if not self._bar.disable:
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            with self._writing():
                self._bar.stop()

    def update(self, progress: Progress) -> None:
        text = f"epoch {progress.epoch}  loss {progress.loss:.4g}"
        self._bar.update(self._task, description=text, completed=progress.batch, total=progress.batches)
        if progress.batch == progress.batches:
            self.say(f"{text}  {self._scores()}".rstrip())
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

    def _scores(self) -> str:
        if self._held_out is None:
            return ""
        try:
            scores = self._trainer.evaluate(self._held_out)
        except DataError as fault:
            raise DataError(f"--held-out: {fault}") from fault
        accuracy = "" if scores.accuracy is None else f"  accuracy {scores.accuracy:.2%}"
        return f"held-out loss {scores.loss:.4g}{accuracy}"
