"""Run by onnxruntime-training's own Python: takes one step of each graph, and stores the loss and gradients.

Arguments: the native library or "", then folders that each hold model.onnx and inputs.npz.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.training import api, onnxblock

onnxruntime.set_default_logger_severity(4)
library, *folders = sys.argv[1:]
for folder in map(Path, folders):
    arrays = dict(np.load(folder / "inputs.npz"))
    names = [value.name for value in onnx.load(folder / "model.onnx").graph.input]
    trained = [name for name in names if f"{name}_grad.accumulation.buffer" in names]
    frozen = [name for name in names if "running_" in name]
    tensors = [
        [onnx.numpy_helper.from_array(arrays[name], name) for name in group] for group in (trained, frozen)
    ]
    onnxblock.save_checkpoint(tensors, folder / "checkpoint")

    options = onnxruntime.SessionOptions()
    if library:
        options.register_custom_ops_library(library)
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "model.onnx", state, session_options=options)
    module.train()
    loss = module(*(arrays[name] for name in names[:2]))
    np.savez(
        folder / "outputs.npz", loss=loss, **{f"{name}_grad": state.parameters[name].grad for name in trained}
    )
