"""Times the pooling kernels against PyTorch, oneDNN and stock onnxruntime, and prints Markdown tables."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import onnxruntime
import torch

from benchmarks.environments import ALLOCATOR, AVX2_CAP
from benchmarks.kernels import names, report, workloads
from benchmarks.kernels.suites import Row, applies, measure
from benchmarks.kernels.timing import WrongResultError
from benchmarks.kernels.workloads import Workload

LEGEND = "Median ms ± half the interquartile range. CL: channels last."


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=names.SUITES, default=names.SUITES)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads to run (default: all)")
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=positive, default=7, help="turns for each contender (default: 7)")
    parser.add_argument("--workloads", type=Path, default=workloads.DEFAULT_FILE, metavar="FILE.json")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the backward suite (needs matplotlib)"
    )
    parser.add_argument(
        "--xla",
        nargs="?",
        const="cuda",
        choices=["cuda", "cpu"],
        help="time the backward pass on XLA instead, beside PyTorch on that device (default: cuda)",
    )
    arguments = parser.parse_args()
    if arguments.xla == "cuda" and not torch.cuda.is_available():
        parser.error("--xla compares with PyTorch on the same GPU, and PyTorch finds none")
    try:
        known = {workload.name: workload for workload in workloads.load(arguments.workloads)}
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read workloads from {arguments.workloads}: {error}")
    if unknown := [name for name in arguments.only or () if name not in known]:
        parser.error(f"no workload is named {', '.join(unknown)}; there are {', '.join(known)}")
    if arguments.chart and names.BACKWARD not in arguments.suites:
        parser.error("--chart needs the backward suite")
    return arguments, [known[name] for name in arguments.only or known]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} CPUs, "
        f"{torch.backends.cpu.get_cpu_capability()}; "
        f"onnxruntime {onnxruntime.__version__}, PyTorch {torch.__version__}"
    )


def run_suite(suite: str, chosen: list[Workload], threads: int, rounds: int) -> list[Row]:
    """Runs in a new process, as the libraries read their caps and thread counts when they load."""
    settings = {**ALLOCATOR, "OMP_NUM_THREADS": str(threads), **(AVX2_CAP if suite == names.CAPPED else {})}
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, spawn) as process:
        return [process.submit(measure, suite, workload, threads, rounds).result() for workload in chosen]


def run_on_xla(chosen: list[Workload], rounds: int, device: str) -> int:
    from benchmarks.kernels import gpu

    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU", describe_machine(), sep="; ")
    rows: list[Row] = []
    try:
        rows.extend(gpu.measure(chosen, rounds, device))
    finally:
        if rows:
            print(LEGEND, report.timings_table(rows), report.gpu_summary(rows), sep="\n\n", flush=True)
    return int(any(not {names.OURS, names.OURS_LAST} <= row.timings.keys() for row in rows))


def main() -> int:
    arguments, chosen = parse_arguments()
    if arguments.xla:
        return run_on_xla(chosen, arguments.rounds, arguments.xla)
    if arguments.chart:
        from benchmarks.kernels import chart  # before the run, in case matplotlib is missing

    print(f"{describe_machine()}\n{LEGEND}")
    rows: list[Row] = []
    for suite in arguments.suites:
        suited = [workload for workload in chosen if applies(suite, workload)]
        if not suited or (suite == names.CAPPED and platform.machine() not in ("x86_64", "AMD64")):
            continue
        for threads in arguments.threads:
            try:
                found = run_suite(suite, suited, threads, arguments.rounds)
            except WrongResultError as error:
                print(f"error: {error}", file=sys.stderr)
                return 1
            print(f"\n### {report.TITLES[suite]}, {report.thread_label(threads)}\n")
            print(report.timings_table(found), flush=True)
            rows += found
    print(f"\n### Aims\n\n{report.goals_table(rows)}")
    if arguments.chart:
        chart.draw(rows, describe_machine(), arguments.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
