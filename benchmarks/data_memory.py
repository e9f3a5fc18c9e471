"""The peak memory of `train` on some images and on ten times as many, for each way to store them."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import onnx_poolgrad as pg

SIDE = 128
NET = f"""<ir_version: 8, opset_import: ["": 17]>
net (float[n, 3, {SIDE}, {SIDE}] input) => (float[n, 2] scores) <float[3, 2] w = {{0, 0, 0, 0, 0, 0}}> {{
    means = ReduceMean<axes = [2, 3], keepdims = 0>(input)
    scores = MatMul(means, w)
}}"""
# Linux only. A child's ru_maxrss would start from its parent's.
MEASURED = """import sys
from onnx_poolgrad.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
KINDS = {"a folder of images": "images", "a folder of .npy files": "arrays", "an .npz file": "data.npz"}


def write_data(folder: Path, count: int) -> None:
    pixels = np.random.default_rng(0).integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
    arrays = {"input": pixels.transpose(0, 3, 1, 2).astype(np.float32, "C"), "labels": np.arange(count) % 2}
    for name in ("images/0", "images/1", "arrays"):
        (folder / name).mkdir(parents=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"images/{number % 2}/{number}.jpg")
    for name, array in arrays.items():
        np.save(folder / "arrays" / name, array)
    np.savez(folder / "data.npz", **arrays)


def peak_megabytes(step: Path, data: Path) -> float:
    flags = ["train", step, "--data", data, "--held-out", "0.1", "-o", step.with_name("out.onnx")]
    done = subprocess.run([sys.executable, "-c", MEASURED, *flags], stdout=subprocess.PIPE, check=True)
    return int(done.stdout.split()[-1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=400, help="in the smaller set (default: 400)")
    counts = [parser.parse_args().images * factor for factor in (1, 10)]
    with tempfile.TemporaryDirectory() as scratch:
        step = Path(scratch, "step.onnx")
        onnx.save(pg.export_training_graph(onnx.parser.parse_model(NET)), step)
        for count in counts:
            write_data(Path(scratch, str(count)), count)
        for kind, name in KINDS.items():
            few, many = (peak_megabytes(step, Path(scratch, str(count), name)) for count in counts)
            print(
                f"{kind}: {few:.0f} MB for {counts[0]}, {many:.0f} MB for {counts[1]}, ratio {many / few:.2f}"
            )


if __name__ == "__main__":
    main()
