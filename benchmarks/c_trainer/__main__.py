"""Times a step of the C trainer beside Python's, in turns. Memory is the peak of the whole process."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torchvision

import onnx_poolgrad as pg
from benchmarks.language.__main__ import SMALL, write_models
from benchmarks.step.racing import ROOT


def mobilenet(folder: Path, _: Path) -> tuple[list[object], dict[str, np.ndarray]]:
    torch.manual_seed(0)
    images, path = torch.randn(16, 3, 224, 224), folder / "forward.onnx"
    settings = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torchvision.models.mobilenet_v2(), (images,), path, input_names=["input"], **settings
        )
    return [path], {"input": images.numpy(), "labels": np.arange(len(images))}


def language(_: Path, cache: Path) -> tuple[list[object], dict[str, np.ndarray]]:
    write_models(cache / SMALL)
    tokens = np.random.default_rng(0).integers(40_000, size=(1, 512))
    flags = ["--loss", "next-token", "--lora", "*_proj*"]
    return [cache / SMALL / "int4/model.onnx", *flags], {"input_ids": tokens, "labels": tokens}


NETS = {"MobileNetV2": mobilenet, SMALL: language}


def run(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def race(commands: list[list[object]], rounds: int) -> list[tuple[float, float]]:
    """Each one's least seconds for a step, and its megabytes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(list(map(str, command)), **pipes) for command in commands]
    times: list[list[float]] = [[] for _ in workers]
    for _ in range(1 + rounds):
        losses = []
        for worker, seconds in zip(workers, times, strict=True):
            began = time.perf_counter()
            print(file=worker.stdin, flush=True)
            losses.append(float(worker.stdout.readline()))
            seconds.append(time.perf_counter() - began)
        if len(set(losses)) > 1:
            sys.exit(f"the losses disagree: {losses}")
    peaks = [Path(f"/proc/{x.pid}/status").read_text().partition("VmHWM:")[2].split()[0] for x in workers]
    for worker in workers:
        worker.communicate()
    return [(min(seconds), int(peak) / 1024) for seconds, peak in zip(times, peaks, strict=True)]


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    flags, batch = NETS[name](folder, options.cache.absolute())
    step, app, program, library = (
        folder / "step.onnx",
        folder / "app",
        folder / "steps",
        pg.get_library_path(),
    )
    run(sys.executable, "-m", "onnx_poolgrad", "export", *flags, "--optimizer", "adamw", "-o", step)
    run(sys.executable, "-m", "onnx_poolgrad", "bundle", step, "-o", app)
    linking = [library, f"-Wl,-rpath,{Path(library).parent}", "-ldl"]
    run(
        "c++",
        "-std=c++17",
        f"-I{ROOT}/custom_ops",
        Path(__file__).with_name("steps.cc"),
        "-o",
        program,
        *linking,
    )
    np.savez(folder / "batch.npz", **batch)
    for key, array in batch.items():
        (folder / key).write_bytes(np.int64([array.ndim, *array.shape]).tobytes() + array.tobytes())
    runtime = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.*"))
    for threads in options.threads:
        in_python = [sys.executable, "-m", f"{__package__}.steps", step, threads, folder / "batch.npz"]
        (seconds, peak), (usual, python) = race(
            [[program, runtime, app, threads, folder], in_python], options.rounds
        )
        print(
            f"{name}, {threads} thread(s): C {seconds:.3f} s in {peak:.0f} MB; Python {usual:.3f} s in "
            f"{python:.0f} MB; {usual / seconds:.2f} times its speed in {peak / python:.2f} of its memory",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("--rounds", type=int, default=10, help="steps for each (default: 10)")
    parser.add_argument(
        "--cache", type=Path, default=ROOT / ".cache/language", help="where the model is kept"
    )
    options = parser.parse_args()
    for name in options.nets:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
