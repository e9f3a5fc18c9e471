"""Times one AdamW step, and other jobs, beside PyTorch at its best, and prints a Markdown table."""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.environments import AVX2_CAP
from benchmarks.step import files, gpu, gpu_report, report
from benchmarks.step.nets import CNN, KINDS, NETS, TRANSFORMER
from benchmarks.step.racing import ROOT, Worker, best_of_pytorch, first_results, has_bfloat16
from benchmarks.step.workers import COMMAND, EVALUATE, FIT, ONNXRUNTIME, OURS, PREDICT, Contender

EARLIER = "the earlier release"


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
    net, settings = NETS[folder.name], AVX2_CAP if options.avx2 else {}
    size, has_layouts = options.batch or net.batch_shape[0], len(net.batch_shape) > 3
    ours = Contender(OURS, str(folder), net.call, size, threads, epochs=net.epochs)
    variants = {
        "" if x == "float32" else f", {x}": replace(ours, is_mixed=x == "mixed") for x in options.precision
    }
    for label, contender in list(variants.items()) if options.recompute else ():
        variants[f"{label}, {files.RECOMPUTING}"] = replace(contender, graph=files.RECOMPUTING)
    mine = {label: Worker(contender, settings) for label, contender in variants.items()}
    first_results(list(mine.values()))
    is_mixed = "mixed" in options.precision
    if options.beside:
        earlier = replace(ours, folder=str(earlier_folder(folder, options.beside)))
        peers = {"": [Worker(earlier, settings, options.beside)]}
    else:
        may_mix = is_mixed and has_bfloat16(options.avx2)
        types = [ours, replace(ours, is_mixed=True)][: 1 + may_mix]
        peers = {"": [best_of_pytorch(contender, has_layouts, settings) for contender in types]}
        if net.call in (EVALUATE, PREDICT):
            peers[f", beside {ONNXRUNTIME}"] = [Worker(replace(ours, side=ONNXRUNTIME), settings)]
    workers = [*mine.values(), *itertools.chain(*peers.values())]
    # The sides draw different masks for dropout, and shuffle differently.
    is_random = net.call in (FIT, COMMAND) or any(
        node.op_type in ("Dropout", "Bernoulli") or "Random" in node.op_type for node in _nodes(folder)
    )
    results, expected = first_results(workers), peers[""][0].first_result
    tolerances = [0.15 if is_random else 2e-2 if x.contender.is_mixed else 1e-3 for x in workers]
    if not np.isclose(results, expected, rtol=np.array(tolerances)).all():
        sys.exit(f"{folder.name}: the first results disagree: {results}")
    for _ in range(options.rounds):
        for worker in workers:
            worker.take_turn()
    peaks = {worker: worker.finish() for worker in workers}
    for (our_label, own), (peer_label, rivals) in itertools.product(mine.items(), peers.items()):
        peer = min((x for x in rivals if x.contender.is_mixed <= own.contender.is_mixed), key=Worker.seconds)
        yield report.Result(
            folder.name + our_label + peer_label,
            net.kind + our_label + peer_label,
            threads=threads,
            seconds=own.seconds(),
            peer_seconds=peer.seconds(),
            floor_seconds=flops / peak_rate() / threads,
            megabytes=peaks[own],
            peer_megabytes=peaks[peer],
        )


def _nodes(folder: Path) -> list[onnx.NodeProto]:
    return list(onnx.load(folder / "forward.onnx", load_external_data=False).graph.node)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=[*NETS, *KINDS], metavar="NET_OR_KIND")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--batch", type=int, metavar="N", help="a batch size in place of each net's own")
    parser.add_argument("--avx2", action="store_true", help="cap both sides to AVX2")
    parser.add_argument("--precision", nargs="+", choices=["float32", "mixed"], default=["float32"])
    parser.add_argument("--recompute", action="store_true", help="also time the step with recompute=True")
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
    on_gpu = parser.add_argument_group("on a GPU")
    on_gpu.add_argument("--provider", default="", help="xla, or an execution provider")
    on_gpu.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="PyTorch's (default: cuda)")
    on_gpu.add_argument("--sides", nargs="+", choices=gpu_report.SIDES, default=gpu_report.TIMED_SIDES)
    on_gpu.add_argument(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="also time ours with these environment variables; repeatable",
    )
    on_gpu.add_argument("--compile-mode", default="reduce-overhead", help="(default: %(default)s)")
    on_gpu.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N", help="that prepare at once")
    on_gpu.add_argument("--limit", type=float, metavar="SECONDS", help="report what is done by then")
    on_gpu.add_argument("--results", type=Path, metavar="FILE", help="add to this file, and report all of it")
    options = parser.parse_args()
    if options.provider == "CPUExecutionProvider":
        options.provider = ""
    if not all("=" in word for words in options.variant for word in words):
        parser.error("--variant takes NAME=VALUE")
    options.nets = options.nets or ([CNN, TRANSFORMER] if options.provider else KINDS)
    if options.provider and options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--provider compares with PyTorch on the same GPU, and PyTorch finds none")
    return options


def main() -> None:
    options = parse_options()
    if options.provider:
        sys.exit(gpu.run(options))
    results, profiles, peer = [], [], EARLIER if options.beside else "PyTorch"
    print(report.HEADER.format(peer=peer) + "\n" + "|---" * (report.HEADER.count("|") - 1) + "|")
    for name in (name for name, net in NETS.items() if {name, net.kind} & set(options.nets)):
        folder = options.cache.absolute() / name
        files.write_forward(folder)
        flops = files.write_batch(folder, options.batch) * files.write_step(folder, options.recompute)
        if options.beside:
            files.write_with(options.beside, earlier_folder(folder, options.beside), options.batch)
        for threads in options.threads:
            for result in measure(folder, flops, threads, options):
                results.append(result)
                print(result.row(), flush=True)
        if options.profile:
            profiles.append(f"{name}: {report.time_by_operator(folder, options.threads[-1])}")
    print("", *report.summaries(results), *profiles, sep="\n")
    if options.chart:
        report.draw(results, options.chart)


if __name__ == "__main__":
    main()
