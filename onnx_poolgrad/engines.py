"""What each engine can run, as far as it decides the form that we write. All of it comes from runs."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Engine:
    name: str
    index_orders: tuple[int, ...] = (0, 1)
    """The values of storage_order for which its MaxPool gives right Indices."""
    conv_transpose_axes: int = 3
    """The most spatial axes that its ConvTranspose takes."""
    grouped_conv_axes: int = 3
    has_dynamic_filters: bool = True
    """Whether its convolutions take weights whose shape is not static."""
    has_ceil_mode: bool = True
    """Whether its pools follow ceil_mode as onnxruntime's do."""
    has_same_lower: bool = True
    lacking_types: frozenset[ir.DataType] = frozenset()


ONNXRUNTIME = Engine("onnxruntime")
WEBGPU = Engine(
    "webgpu",
    index_orders=(),
    conv_transpose_axes=2,
    grouped_conv_axes=2,
    has_ceil_mode=False,
    lacking_types=frozenset([ir.DataType.DOUBLE, ir.DataType.BFLOAT16]),
)
OPENVINO = Engine(
    "openvino",
    index_orders=(0,),
    has_dynamic_filters=False,
    has_ceil_mode=False,
    # With dynamic shapes it pads the wrong end.
    has_same_lower=False,
    # It takes float64 tensors, and rounds them to float32 in silence.
    lacking_types=frozenset([ir.DataType.DOUBLE]),
)
ENGINES = {engine.name: engine for engine in (ONNXRUNTIME, WEBGPU, OPENVINO)}
