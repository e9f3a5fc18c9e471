"""Times one AdamW step beside PyTorch at its best, and prints a Markdown table."""

from __future__ import annotations

import argparse
import functools
import math
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.environments import ALLOCATOR, AVX2_CAP
from benchmarks.step import files, report
from benchmarks.step.nets import NETS
from benchmarks.step.workers import CHANNELS_FIRST, CHANNELS_LAST, OURS, RECOMPUTING

ROOT = Path(__file__).resolve().parents[2]
SPIN_DOWN_SECONDS = 0.1
EARLIER = "the earlier release"


class Worker:
    def __init__(self, contender: str, folder: Path, threads: int, options: argparse.Namespace) -> None:
        settings = (AVX2_CAP if options.avx2 else {}) | (ALLOCATOR if options.tuned_malloc else {})
        command = [sys.executable, "-m", "benchmarks.step.workers"]
        if contender == EARLIER:
            command = [options.beside, "-I", str(Path(__file__).with_name("workers.py"))]
            contender, folder = OURS, earlier_folder(folder, options.beside)
        self.process = subprocess.Popen(
            [*command, contender, str(folder), str(threads), options.provider],
            cwd=ROOT,
            env=os.environ | settings | {"OMP_NUM_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.turns: list[float] = []

    def answer(self) -> float:
        assert self.process.stdout is not None
        return float(self.process.stdout.readline() or sys.exit(f"{self.process.args!r} ended early"))

    def take_turn(self) -> None:
        time.sleep(SPIN_DOWN_SECONDS)
        print(file=self.process.stdin, flush=True)
        self.turns.append(self.answer())

    def seconds(self) -> float:
        return statistics.median(self.turns)

    def peak_megabytes(self) -> float:
        return float(self.process.communicate()[0])


def earlier_folder(folder: Path, python: str) -> Path:
    return folder.parent / f"beside-{zlib.crc32(os.fsencode(python)):08x}" / folder.name


@functools.cache
def peak_rate() -> float:
    """Operations a second in one thread's large matrix product, which no layer beats without Winograd."""
    size = 1536
    text = (
        f'<ir_version: 9, opset_import: ["": 17]> g (float[{size}, {size}] x) => (y) {{ y = MatMul(x, x) }}'
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
    feeds, best = {"x": np.ones((size, size), np.float32)}, math.inf
    for _ in range(5):
        began = time.perf_counter()
        session.run(None, feeds)
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def measure(folder: Path, flops: float, threads: int, options: argparse.Namespace) -> Iterator[report.Result]:
    net = NETS[folder.name]
    mine = [OURS, RECOMPUTING][: 1 + options.recompute]
    layouts = [CHANNELS_FIRST, CHANNELS_LAST][: 1 + (len(net.batch_shape) > 3)]
    peers = [EARLIER] if options.beside else layouts
    workers = {name: Worker(name, folder, threads, options) for name in mine + peers}
    losses = {name: worker.answer() for name, worker in workers.items()}
    # The two draw different masks for dropout.
    is_random = any(
        node.op_type in ("Dropout", "Bernoulli") or "Random" in node.op_type for node in _nodes(folder)
    )
    if not np.allclose(list(losses.values()), losses[peers[0]], rtol=0.15 if is_random else 1e-3):
        sys.exit(f"{folder.name}: the first losses disagree: {losses}")
    for name in peers:
        workers[name].take_turn()
    peer, *slower = sorted((workers[name] for name in peers), key=Worker.seconds)
    for worker in slower:
        worker.peak_megabytes()
    for _ in range(options.rounds):
        for worker in (*(workers[name] for name in mine), peer):
            worker.take_turn()
    peer_peak = peer.peak_megabytes()
    for name in mine:
        yield report.Result(
            *((folder.name, net.kind) if name == OURS else (f"{folder.name}, {name}", f"{net.kind}, {name}")),
            threads=threads,
            seconds=workers[name].seconds(),
            peer_seconds=peer.seconds(),
            floor_seconds=flops / peak_rate() / threads,
            megabytes=workers[name].peak_megabytes(),
            peer_megabytes=peer_peak,
        )


def _nodes(folder: Path) -> list[onnx.NodeProto]:
    return list(onnx.load(folder / "forward.onnx", load_external_data=False).graph.node)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS), metavar="NET")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--batch", type=int, metavar="N", help="a batch size in place of each net's own")
    parser.add_argument("--avx2", action="store_true", help="cap both sides to AVX2")
    parser.add_argument("--tuned-malloc", action="store_true", help="spare both sides their page faults")
    parser.add_argument("--recompute", action="store_true", help="also time the step with recompute=True")
    parser.add_argument("--provider", default="", help="an execution provider; PyTorch then uses CUDA")
    parser.add_argument("--profile", action="store_true", help="print our time by operator")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--chart", type=Path, metavar="FILE")
    either.add_argument(
        "--beside",
        type=os.path.abspath,
        metavar="PYTHON",
        help="compare with the release that this Python has installed",
    )
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache/step", help="where the exports are kept")
    options = parser.parse_args()
    if options.provider == "CPUExecutionProvider":
        options.provider = ""
    if options.provider and not torch.cuda.is_available():
        parser.error("--provider compares with PyTorch on the same GPU, and PyTorch finds none")
    return options


def main() -> None:
    options = parse_options()
    results, profiles, peer = [], [], EARLIER if options.beside else "PyTorch"
    print(report.HEADER.format(peer=peer) + "\n" + "|---" * (report.HEADER.count("|") - 1) + "|")
    for name in options.nets:
        folder = options.cache.absolute() / name
        files.write_forward(folder)
        flops = files.write_step(folder, options.batch, options.recompute)
        if options.beside:
            files.write_with(options.beside, earlier_folder(folder, options.beside), options.batch)
        for threads in options.threads:
            for result in measure(folder, flops, threads, options):
                results.append(result)
                print(result.row(), flush=True)
        if options.profile:
            profiles.append(f"{name}: {report.time_by_operator(folder, options.threads[-1])}")
    print("", *report.summaries(results, peer), *profiles, sep="\n")
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
