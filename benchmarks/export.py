"""Times export beside an earlier commit's: `python -m benchmarks.export COMMIT`.

Each figure is the least CPU time of a few processes, from the forward file to the written step graph.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
import torchvision

ROOT = Path(__file__).resolve().parents[1]
NETS = {
    "MobileNetV3": torchvision.models.mobilenet_v3_large,
    "ViT-Ti": lambda: timm.create_model("vit_tiny_patch16_224"),
}
TIMED = """
import sys, time
from onnx_poolgrad import export_training_graph
began = time.process_time()
export_training_graph(sys.argv[1], optimizer="adamw").SerializeToString()
print(time.process_time() - began)
"""


def write_forward(name: str, dynamo: bool, path: Path) -> None:
    shapes = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"input": {0: "batch"}}}
    mode = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(
        NETS[name](), example, path, input_names=["input"], dynamo=dynamo, verbose=False, **shapes | mode
    )


def seconds(tree: Path, forward: Path) -> float:
    command = [sys.executable, "-W", "ignore", "-c", TIMED, str(forward)]
    return float(subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache/export", help="where the nets are kept")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    print(f"| net | exporter | now, s | {options.commit}, s | speed |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for name in NETS:
            for exporter in ("dynamo", "TorchScript"):
                if not (path := options.cache.absolute() / f"{name}-{exporter}.onnx").exists():
                    write_forward(name, exporter == "dynamo", path)
                rounds = [
                    [seconds(tree, path) for tree in (ROOT, Path(earlier))] for _ in range(options.rounds)
                ]
                now, then = map(min, zip(*rounds, strict=True))
                print(f"| {name} | {exporter} | {now:.2f} | {then:.2f} | {then / now:.2f} |", flush=True)


if __name__ == "__main__":
    main()
