"""Writes ortmodule.onnx: the gradient graph that ORTModule builds for a small net.

Needs an environment with onnxruntime-training-cpu 1.19.2, onnx 1.16 and torch. It takes ORTModule's steps one
by one (its export rules, shape inference, its graph builder), as the class itself needs an older PyTorch
and compiled extensions.
"""

import io
from pathlib import Path

import onnx
import torch
import torch.onnx._internal
from torch.nn import functional
from torch.onnx._internal.torchscript_exporter import jit_utils

from onnxruntime.capi import _pybind_state as native
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

OPSET = 17


class Net(torch.nn.Module):
    def forward(self, x, weight):
        x = functional.conv2d(x, weight, padding=1).relu()
        x = functional.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        x = functional.avg_pool2d(x, 2, padding=1, count_include_pad=False)
        x = functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, divisor_override=5)
        return functional.adaptive_avg_pool2d(x, (3, 2))


def register_rules():
    torch.onnx._internal.jit_utils = jit_utils  # Where ORTModule looks for it.
    from onnxruntime.training.ortmodule._custom_gradient_registry import CustomGradientRegistry
    from onnxruntime.training.ortmodule._custom_op_symbolic_registry import CustomOpSymbolicRegistry

    # Its rule for convolutions only concerns bfloat16, and needs an older PyTorch.
    del CustomOpSymbolicRegistry._SYMBOLICS["::_convolution"]
    CustomOpSymbolicRegistry.register_all(OPSET)
    CustomGradientRegistry.register_all()


def export_forward():
    file = io.BytesIO()
    torch.onnx.export(
        Net(),
        (torch.randn(2, 3, 24, 21), torch.randn(4, 3, 3, 3)),
        file,
        input_names=["x", "weight"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}},
        opset_version=OPSET,
        dynamo=False,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.TRAINING,
    )
    model = onnx.load_from_string(file.getvalue())
    return SymbolicShapeInference.infer_shapes(model, auto_merge=True, guess_output_rank=True)


def build_gradient(forward):
    settings = native.OrtModuleGraphBuilderConfiguration()
    settings.input_names_require_grad = ["x", "weight"]
    settings.build_gradient_graph = True
    builder = native.OrtModuleGraphBuilder()
    builder.initialize(forward.SerializeToString(), settings)
    builder.build(native.TrainingGraphTransformerConfiguration())
    return builder.get_gradient_model()


if __name__ == "__main__":
    register_rules()
    Path(__file__).with_name("ortmodule.onnx").write_bytes(build_gradient(export_forward()))
