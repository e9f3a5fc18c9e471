"""The step on a GPU. Contenders export and compile side by side, and all others pause while one is timed."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import torch

from benchmarks.step import files, gpu_report
from benchmarks.step.gpu_report import BFLOAT16, COMPILED, CPU, FLOAT32, MIXED, OURS_FLOAT32, Record
from benchmarks.step.nets import GPU_FOLDER, GPU_NETS
from benchmarks.step.racing import ROOT
from benchmarks.step.workers import OURS, PYTORCH, STEP, Contender

DRAIN_SECONDS = 0.03
LOG_LINES = 12
SETTINGS = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


class Processes:
    """The processes that the benchmark has started."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._paused_seconds, self._is_over = 0.0, False

    @contextlib.contextmanager
    def running(self, log: Path, *arguments: str, **settings: str) -> Iterator[subprocess.Popen[str]]:
        """Raises ChildProcessError, with the end of the log, if the module fails."""
        with self._lock, log.open("w") as errors:
            if self._is_over:
                raise ChildProcessError("out of time")
            process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=SETTINGS | dict(os.environ) | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        with contextlib.suppress(json.JSONDecodeError, BrokenPipeError), process:  # as when it ends early
            yield process
        if process.returncode:
            tail = log.read_text(errors="replace").splitlines()[-LOG_LINES:]
            lines = [f"exit status {process.returncode}; {log} ends with:", *(line[:240] for line in tail)]
            raise ChildProcessError("out of time" if self._is_over else "\n    ".join(lines))

    @contextlib.contextmanager
    def alone(self, process: subprocess.Popen[str]) -> Iterator[None]:
        """Eager PyTorch waits for the CPU as much as for the GPU, so it needs both idle."""
        with self._lock:
            began = time.monotonic()
            try:
                self._signal(psutil.Process.suspend, but=process.pid)
                time.sleep(DRAIN_SECONDS)
                yield
            finally:
                self._signal(psutil.Process.resume)
                self._paused_seconds += time.monotonic() - began

    def clock(self) -> float:
        """Stands still in the pauses."""
        with self._lock:
            return time.monotonic() - self._paused_seconds

    def end(self) -> None:
        self._is_over = True
        self._signal(psutil.Process.kill)  # The one that is being timed may hold the lock.
        with self._lock:
            self._signal(psutil.Process.kill)

    @staticmethod
    def _signal(send: Callable[[psutil.Process], None], but: int | None = None) -> None:
        for child in psutil.Process().children(recursive=True):
            if child.pid != but:
                with contextlib.suppress(psutil.NoSuchProcess):
                    send(child)


def contenders(side: str, folder: Path, options: argparse.Namespace) -> list[Contender]:
    shape = GPU_NETS[folder.name].batch_shape
    ours = Contender(OURS, str(folder), STEP, options.batch or shape[0], options.threads[-1])
    peer = replace(ours, side=PYTORCH, device=options.device, is_mixed=side != FLOAT32)
    layouts = [replace(peer, is_channels_last=x) for x in (False, True)[: 1 + (len(shape) > 3)]]
    return {
        OURS_FLOAT32: [replace(ours, provider=options.provider)],
        MIXED: [replace(ours, provider=options.provider, is_mixed=True)],
        CPU: [ours],
        FLOAT32: layouts,
        BFLOAT16: layouts,
        # The compiler chooses the convolutions' layout itself.
        COMPILED: [replace(layouts[-1], compile_mode=options.compile_mode)],
    }[side]


def export(processes: Processes, folder: Path) -> None:
    with processes.running(folder / "export.log", files.__name__, str(folder)) as process:
        process.communicate()


def variants(side: str, options: argparse.Namespace) -> dict[str, dict[str, str]]:
    """The environment variables, by the side's name in the tables."""
    given = enumerate(options.variant if side in (MIXED, OURS_FLOAT32) else (), 1)
    return {side: {}} | {f"{side}+{n}": dict(word.split("=", 1) for word in words) for n, words in given}


def measure(
    processes: Processes,
    side: str,
    settings: dict[str, str],
    contender: Contender,
    exported: Future[None] | None,
) -> Record:
    """A failure keeps what was known by then."""
    record = Record(Path(contender.folder).name, contender.batch_size, side, contender.is_channels_last)
    log = contender.path(f"{side}{'-channels-last' * contender.is_channels_last}.log")
    try:
        if exported:
            exported.result()
        began = processes.clock()
        with processes.running(
            log, "benchmarks.step.gpu_worker", contender.as_argument(), **settings
        ) as process:
            assert process.stdout is not None
            if process.stdout.readline():
                record = replace(record, first_seconds=processes.clock() - began)
            record = replace(record, **json.loads(process.stdout.readline()))
            if side != CPU:
                with processes.alone(process):
                    print(file=process.stdin, flush=True)
                    record = replace(record, **json.loads(process.stdout.readline()))
                record = replace(record, **json.loads(process.stdout.readline()))
    except ChildProcessError as error:
        return replace(record, error=str(error))
    return record


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    began, processes, printing = time.monotonic(), Processes(), threading.Lock()
    chosen = [name for name, net in GPU_NETS.items() if {name, net.kind} & set(options.nets)]
    folders = [options.cache.absolute() / GPU_FOLDER / name for name in chosen]
    if not folders:
        sys.exit("only training steps are timed on a GPU, and none was chosen")
    earlier = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    records = [Record(**json.loads(line)) for line in earlier]
    device = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    print(f"{device}, {os.cpu_count()} CPUs; PyTorch {torch.__version__}", flush=True)

    def take(side: str, settings: dict[str, str], contender: Contender) -> Record:
        exported = exports[Path(contender.folder)] if contender.side == OURS else None
        record = measure(processes, side, settings, contender, exported)
        with printing:
            records.append(record)
            if record.error != "out of time":
                print(f"[{time.monotonic() - began:3.0f} s] {record.line()}", flush=True)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(asdict(record)), file=file)
        return record

    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        files.write_batch(folder, options.batch)
    needs_export = {OURS_FLOAT32, MIXED, CPU} & set(options.sides)
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            exports = {folder: pool.submit(export, processes, folder) for folder in folders if needs_export}
            tasks = [
                pool.submit(take, name, settings, contender)
                for side in options.sides
                for name, settings in variants(side, options).items()
                for folder in folders
                for contender in contenders(side, folder, options)
            ]
            wait(tasks, options.limit)
        finally:
            processes.end()
    print("", *gpu_report.tables(records), sep="\n")
    return int(any(task.result().error for task in tasks))
