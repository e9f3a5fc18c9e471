"""What each engine can run, as far as it decides the form that we write."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.graph.editing import Refusals


@dataclass(frozen=True)
class Engine:
    name: str
    max_pool_indices: bool = True
    conv_transpose_axes: int = 3
    """The most spatial axes that its ConvTranspose takes."""


ONNXRUNTIME = Engine("onnxruntime")
ENGINES = {
    engine.name: engine
    for engine in (
        ONNXRUNTIME,
        Engine("webgpu", max_pool_indices=False, conv_transpose_axes=2),
        Engine("openvino"),
    )
}


def refuse_what_it_lacks(model: ir.Model, engine: Engine, refusals: Refusals) -> None:
    pass
