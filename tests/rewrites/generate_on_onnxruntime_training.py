"""Run by onnxruntime-training's Python: gives the forward model in each folder its artifacts."""

import sys
from pathlib import Path

import onnx
from onnxruntime.training import artifacts

for folder in Path(sys.argv[1]).iterdir():
    model = onnx.load(folder / "forward.onnx")
    weights = [tensor.name for tensor in model.graph.initializer if tensor.name.startswith("w")]
    try:
        artifacts.generate_artifacts(
            model, weights, loss=artifacts.LossType.MSELoss, artifact_directory=folder
        )
    except Exception as error:
        (folder / "error.txt").write_text(str(error))
