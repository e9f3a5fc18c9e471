"""The files that `train` writes."""

from __future__ import annotations

import argparse
import contextlib
import filecmp
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from onnx_poolgrad.cli.folders import adapter_files, is_folder
from onnx_poolgrad.cli.replacing import holds_weights, keeping_earlier
from onnx_poolgrad.cli.train.best import BestFile, holds_net, is_beaten
from onnx_poolgrad.cli.train.claims import output_files
from onnx_poolgrad.cli.train.data import TrainingData
from onnx_poolgrad.errors import FileError
from onnx_poolgrad.trainer import plotting
from onnx_poolgrad.trainer.evaluation import Scores
from onnx_poolgrad.trainer.history import HISTORY_KEY, Best, History, Line
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.trainer import Trainer, close_sessions, plain_model

_SECONDS_BETWEEN_PLOTS = 30


class Outputs:
    """Under MPI all ranks make the same calls, and rank 0 writes."""

    def __init__(self, trainer: Trainer, options: argparse.Namespace, ranks: Ranks) -> None:
        self._trainer, self._options, self._ranks = trainer, options, ranks
        self.history = History.read(trainer.metadata)
        self._keeps_history = HISTORY_KEY in trainer.metadata or any(
            (options.save_every, options.keep_best, options.log, options.plot)
        )
        self._best_file: BestFile | None = None
        self._steps, self._is_save_due = 0, False
        self._has_logged, self._drawn_at = False, time.monotonic()

    def claim_plain_models(self, data: TrainingData, claims: contextlib.ExitStack) -> None:
        """Keeps those that are there now, unless this run goes on from them or can be measured by them."""
        options, history, earlier = self._options, self.history, []
        with self._ranks.failing_together():
            if self._ranks.rank == 0 and (options.inference_output or options.keep_best):
                # A refusal must come before the training.
                start = plain_model(self._trainer, not options.no_merge)
                files = output_files(options).get("inference_output", [])
                earlier += [file for file in files if not holds_net(file, start)]
                del start
                if options.keep_best:
                    self._best_file = BestFile(options, self._trainer, data)
                    score = self._best_file.present_score(history.best)
                    history.best = score or Best()
                    earlier += [] if score else [options.keep_best]
            earlier = list(filter(holds_weights, earlier))
            if self._ranks.rank == 0 and options.adapter_output:
                earlier += self._other_adapter(options.adapter_output)
            for path in [] if options.overwrite else earlier:
                claims.enter_context(keeping_earlier(path))

    def _other_adapter(self, path: str) -> list[str]:
        """The files there, unless they hold the adapter that this run starts from."""
        with tempfile.TemporaryDirectory() as folder:
            self._trainer.save_adapter(start := str(Path(folder, "start" + Path(path).suffix)))
            pairs = zip(adapter_files(path), adapter_files(start), strict=True)
            same = {old: filecmp.cmp(old, own, shallow=False) for old, own in pairs if Path(old).is_file()}
        return [] if all(same.values()) else list(same)

    def after_epoch(self, held_out: Scores | None) -> None:
        history, line = self.history, self.history.end_epoch(held_out)
        with self._ranks.failing_together():
            if self._best_file and held_out and is_beaten(history.best, held_out.loss):
                self._trainer.save(self._options.keep_best, inference=True)
                history.best = self._best_file.written(history.epoch_loss.epoch, held_out.loss)
                self._is_save_due = True  # Or a resumed run would not know what it has to beat.
        self._is_save_due = self._ranks.any(self._is_save_due)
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
        close_sessions(self._trainer)
        try:
            self._save(options.output)
        except FileError as fault:
            raise FileError(f"{fault}. {self._rescue()}") from fault
        try:
            if path := options.inference_output:
                tokenizer = options.tokenizer if is_folder(path) else None
                self._trainer.save(path, inference=True, merge=not options.no_merge, tokenizer=tokenizer)
            if options.adapter_output:
                self._trainer.save_adapter(options.adapter_output)
            self._log([])
            self._draw()
        except FileError as fault:
            raise FileError(f"{fault}. {options.output} holds the last good state") from fault
        if is_shared:
            self._ranks.wait_for_all()

    def _rescue(self) -> str:
        """Tries the temporary directory, and tells how that went."""
        output, folder = self._options.output, None
        try:
            folder = tempfile.mkdtemp(prefix="onnx-poolgrad-")
            self._save(rescued := Path(folder, Path(output).name))
        except (FileError, OSError):
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            unchanged = f"; {output} is as it was before this save" if Path(output).is_file() else ""
            return f"The temporary directory (TMPDIR) could not take the trained state either{unchanged}"
        return f"The trained state is in {rescued} instead"

    def _save(self, path: str | Path) -> None:
        if self._keeps_history or self.history.unfinished.command:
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
        whole = None
        try:
            with Path(path).open("a" if self._has_logged else "w", encoding="utf-8") as file:
                whole = os.fstat(file.fileno()).st_size
                file.write(text)
        except OSError as fault:
            if whole is not None:
                with contextlib.suppress(OSError):  # A full disk leaves half a line.
                    os.truncate(path, whole)
            raise FileError(f"cannot write {path}: {fault.strerror or fault}") from fault
        self._has_logged = True

    def _draw(self) -> None:
        if self._options.plot and self._ranks.rank == 0:
            plotting.draw(self.history.lines, self._options.plot, self.history.best.epoch)
        self._drawn_at = time.monotonic()
