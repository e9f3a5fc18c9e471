"""The files that `train` writes, and the run that it finds unfinished in them."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import math
import os
import tempfile
import time
from pathlib import Path

from onnx_poolgrad.errors import FileError, PoolGradError, UsageError, warn
from onnx_poolgrad.files import as_path, reading
from onnx_poolgrad.model_io import data_files_of, load_model
from onnx_poolgrad.safe_writing import (
    check_writable,
    is_stream,
    refuse_overwriting,
)
from onnx_poolgrad.training import plotting
from onnx_poolgrad.training.evaluation import Scores
from onnx_poolgrad.training.history import HISTORY_KEY, Best, History, Line, Unfinished
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.trainer import Trainer

_OUTPUTS = {
    "output": "-o",
    "inference_output": "--inference-output",
    "keep_best": "--keep-best",
    "log": "--log",
    "plot": "--plot",
}
_NOT_SETTINGS = {*_OUTPUTS, "run", "model", "save_every", "threads", "provider"}
_SECONDS_BETWEEN_PLOTS = 30


def output_paths(options: argparse.Namespace) -> list[str]:
    return [path for name in _OUTPUTS if (path := getattr(options, name))]


def check_outputs(options: argparse.Namespace) -> None:
    flags: dict[Path, str] = {}
    for name, flag in _OUTPUTS.items():
        path = getattr(options, name)
        if path is not None and (other := flags.setdefault(check_writable(path), flag)) != flag:
            raise UsageError(f"{other} and {flag} name the same file")
    if options.save_every is not None and is_stream(Path(options.output)):
        raise UsageError(f"--save-every replaces {options.output} each time, so it must be a regular file")
    outputs = output_paths(options)
    refuse_overwriting(outputs[1:], {"the step graph": options.model})
    for path in data_files_of(options.model):
        refuse_overwriting(outputs, {"the step graph's weights": path})
    if options.plot:
        plotting.check_drawable(options.plot)


def command_digest(options: argparse.Namespace) -> str:
    """Of all that decides the result. A flag that was not given does not count, so flags can be added."""
    settings = {k: v for k, v in vars(options).items() if k not in _NOT_SETTINGS and v is not None}
    settings |= {name: os.path.normpath(settings[name]) for name in settings.keys() & {"data", "held_out"}}
    if os.path.realpath(as_path(options.model)) != os.path.realpath(options.output):
        with reading(Path(options.model)) as file:
            settings["model"] = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def find_unfinished(options: argparse.Namespace, command: str) -> Unfinished | None:
    """What an earlier run of the same command left in the output."""
    found = Unfinished()
    with contextlib.suppress(PoolGradError):
        found = History.read(load_model(options.output).metadata_props).unfinished
    if found.command == command:
        return found
    if found.command and not Path(options.output).samefile(options.model):
        warn(
            f"{options.output} holds an unfinished run of another command or step graph, and will be replaced"
        )
    return None


class Outputs:
    """Under MPI all ranks make the same calls, and rank 0 writes."""

    def __init__(self, trainer: Trainer, options: argparse.Namespace, ranks: Ranks) -> None:
        self._trainer, self._options, self._ranks = trainer, options, ranks
        self.history = history = History.read(trainer.metadata)
        self._keeps_history = HISTORY_KEY in trainer.metadata or any(
            (options.save_every, options.keep_best, options.log, options.plot)
        )
        self._contest = " ".join(Path(path or "").name for path in (options.held_out, options.keep_best))
        if options.keep_best and history.best.epoch:
            has_file = ranks.gather(Path(options.keep_best).is_file())[0]
            if history.best.contest != self._contest or not has_file:
                history.best = Best()
        self._steps, self._is_save_due = 0, False
        self._has_logged, self._drawn_at = False, time.monotonic()

    def after_epoch(self, held_out: Scores | None) -> None:
        history, options = self.history, self._options
        line, least = history.end_epoch(held_out), history.best.loss if history.best.epoch else math.inf
        with self._ranks.failing_together():
            if options.keep_best and held_out and held_out.loss < least:
                self._trainer.save(options.keep_best, inference=True)
                history.best = Best(history.tally.epoch, held_out.loss, self._contest)
                self._is_save_due = True  # Or a resumed run would not know what it has to beat.
        with self._ranks.failing_together():
            self._log([line])
            if time.monotonic() > self._drawn_at + _SECONDS_BETWEEN_PLOTS:
                self._draw()

    def after_step(self) -> None:
        self._steps += 1
        if (every := self._options.save_every) and (self._is_save_due or not self._steps % every):
            with self._ranks.failing_together():
                self._save(self._options.output)
            self._is_save_due = False

    def finish(self, is_shared: bool = True) -> None:
        """If all ranks have come here, as `is_shared` says, they wait: an exit would end the job."""
        options = self._options
        try:
            self._save(options.output)
        except FileError as fault:
            rescued = Path(tempfile.mkdtemp(prefix="onnx-poolgrad-"), Path(options.output).name)
            self._save(rescued)
            raise FileError(f"{fault}. The trained state is in {rescued} instead") from fault
        try:
            if options.inference_output:
                self._trainer.save(options.inference_output, inference=True)
            self._log([])
            self._draw()
        except FileError as fault:
            raise FileError(f"{fault}. {options.output} holds the last good state") from fault
        if is_shared:
            self._ranks.wait_for_all()

    def _save(self, path: str | Path) -> None:
        if self._keeps_history:
            self.history.write(self._trainer.metadata)
        self._trainer.save(path)

    def _log(self, lines: list[Line]) -> None:
        """Starts from the history: an old log may have epochs that a kill has undone, or half a line."""
        path = self._options.log
        if not path or self._ranks.rank:
            return
        text = "".join(
            json.dumps(line) + "\n" for line in (lines if self._has_logged else self.history.lines)
        )
        try:
            with Path(path).open("a" if self._has_logged else "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as fault:
            raise FileError(f"cannot write {path}: {fault.strerror or fault}") from fault
        self._has_logged = True

    def _draw(self) -> None:
        if self._options.plot and self._ranks.rank == 0:
            plotting.draw(self.history.lines, self._options.plot, self.history.best.epoch)
        self._drawn_at = time.monotonic()
