"""Hands AdamW the state that a step graph has carried over from onnxruntime-training's checkpoint."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import warn
from onnx_poolgrad.export.optimizers import AdamW, Optimizer
from onnx_poolgrad.format.roles import STATE_PREFIX
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.io.checkpoints.storing import CARRIED_STEP, take_carried


def resume_optimizer(graph: ir.Graph, optimizer: Optimizer) -> None:
    """Takes a graph that has just got this optimizer."""
    if not (carried := {name: tensor.numpy() for name, tensor in take_carried(graph).items()}):
        return
    if not isinstance(optimizer, AdamW):
        warn(f"the checkpoint's optimizer state is AdamW's, so {optimizer.name} starts without it")
        return
    step = int(carried.pop(CARRIED_STEP, 0))
    for index, beta in enumerate(optimizer.betas, 1):
        carried[f"bias_correction{index}"] = np.array(1 - beta**step)
    for name, array in carried.items():
        if (value := graph.initializers.get(STATE_PREFIX + name)) is not None:
            value.const_value = ir.tensor(array.astype(dtype_of(value).numpy()), name=value.name)
