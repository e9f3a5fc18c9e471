"""What each engine can run, as far as it decides the form that we write."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

Kernels = Mapping[str, frozenset[ir.DataType]]
"""By operator, the types of data that it takes."""


@dataclass(frozen=True)
class Engine:
    name: str
    provider: str
    """onnxruntime's name for it."""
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
    has_uneven_averages: bool = True
    """Whether its AveragePool takes dilations, and other padding at the end of an axis than at its start."""
    lacking_types: frozenset[ir.DataType] = frozenset()
    kernels: Kernels | None = None
    """For an engine on a device. onnxruntime gives any other node to the CPU."""
    newest_opset: int | None = None
    """After this one, some operators' revisions have no kernel."""

    def has(self, op: str) -> bool:
        return self.kernels is None or op in self.kernels


def _table(operators: Mapping[str, str]) -> Kernels:
    return {
        op: frozenset(map(ir.DataType.from_short_name, types.split()))
        for types, ops in operators.items()
        for op in ops.split()
    }


# As the provider's release 0.4.0 lists them, less those that it has at some opsets only.
_WEBGPU_KERNELS = {
    "f32": "GRU LSTM",
    "f16 f32": """
        Abs Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Conv ConvTranspose Cos Cosh
        DFT DepthToSpace Einsum Elu Erf Exp Floor GatherElements Gelu GlobalAveragePool GlobalMaxPool
        HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Log
        LpNormalization MatMul MaxPool Neg PRelu Reciprocal Relu Sigmoid SimplifiedLayerNormalization Sin Sinh
        Slice Softplus Sqrt Tan Tanh ThresholdedRelu TopK""",
    "f16 f32 i32 u32": """
        Add ArgMax ArgMin Clip Concat CumSum Div Equal GatherND Gemm Greater GreaterOrEqual Identity Less
        LessOrEqual Max Min Mul Pad Pow ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare Resize ScatterElements ScatterND Shape Softmax Split
        Squeeze Sub Tile Transpose Trilu""",
    "f16 f32 i32 u32 b8": "Flatten Unsqueeze Where",
    "f16 f32 i32 u32 b8 u8": "Cast Expand Gather Reshape",
    "f32 i32": "Range",
    "b8": "And If Not",
    "i4 u4 i8 u8 i32": "DequantizeLinear",
}

# From onnxruntime's docs/OperatorKernels.md, for the types that steps hold. Not confirmed by a run.
_CUDA_KERNELS = {
    "f32": "GridSample QuantizeLinear",
    "f32 f64": "IsInf RoiAlign",
    "f16 f32 f64": """
        ArgMax ArgMin AveragePool BatchNormalization Ceil Conv ConvTranspose Cos DepthToSpace Einsum Elu Floor
        GRU GlobalAveragePool GlobalMaxPool HardSigmoid InstanceNormalization LRN LSTM LeakyRelu Log
        LogSoftmax MaxPool PRelu RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal
        ReduceLogSum ReduceLogSumExp ReduceSumSquare Round Selu Sin Softplus Softsign SpaceToDepth
        ThresholdedRelu""",
    "bf16 f16 f32 f64": """
        Dropout Erf Exp Gemm IsNaN LayerNormalization MatMul Relu Sigmoid SimplifiedLayerNormalization Softmax
        Sqrt Sum Tanh""",
    "f16 f32 f64 b8": "Pad",
    "f16 f32 f64 i32": "ReduceL1 ReduceL2 ReduceMean ReduceProd Resize",
    "f16 f32 f64 i64": "Clip",
    "f16 f32 f64 i32 i64": """
        Abs CumSum Greater GreaterOrEqual Less LessOrEqual Pow ReduceMax ReduceMin Shrink Sign TopK""",
    "f16 f32 f64 i32 i64 b8": "Equal",
    "bf16 f16 f32 f64 i64 b8": "GatherND",
    "bf16 f16 f32 f64 i32 i64": "Add Div Max Min Mod Mul Neg ReduceSum Sub Tile Where",
    "bf16 f16 f32 f64 i8 u8 i32 u32 i64 b8": """
        Cast Compress Concat Expand Flatten Gather GatherElements Identity Reshape ReverseSequence Scan
        ScatterElements ScatterND Shape Size Slice Split Squeeze Transpose Trilu Unsqueeze""",
    "f32 f64 i32 i64": "EyeLike Range",
    "f16 f32 i32 i64 b8": "NonZero",
    "i32 i64": "OneHot",
    "i64": "ConstantOfShape Loop",
    "b8": "And If Not Or Xor",
    "i8 u8": "DequantizeLinear",
}

ONNXRUNTIME = Engine("onnxruntime", "CPUExecutionProvider")
WEBGPU = Engine(
    "webgpu",
    "WebGpuExecutionProvider",
    index_orders=(),
    conv_transpose_axes=2,
    grouped_conv_axes=2,
    has_ceil_mode=False,
    lacking_types=frozenset([ir.DataType.DOUBLE, ir.DataType.BFLOAT16]),
    kernels=_table(_WEBGPU_KERNELS),
    newest_opset=21,
)
CUDA = Engine(
    "cuda",
    "CUDAExecutionProvider",
    # Before mid-2026 it gave cuDNN only the pads at the start, and was wrong in silence.
    has_uneven_averages=False,
    kernels=_table(_CUDA_KERNELS),
    newest_opset=18,
)
OPENVINO = Engine(
    "openvino",
    "OpenVINOExecutionProvider",
    index_orders=(0,),
    has_dynamic_filters=False,
    has_ceil_mode=False,
    # With dynamic shapes it pads the wrong end.
    has_same_lower=False,
    # It takes float64 tensors, and rounds them to float32 in silence.
    lacking_types=frozenset([ir.DataType.DOUBLE]),
)
