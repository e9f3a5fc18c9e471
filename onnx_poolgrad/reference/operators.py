"""The table of operators that the evaluator runs itself, as onnx `OpRun` classes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from onnx.reference.op_run import OpRun

from onnx_poolgrad.discovery import import_all
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.reference import pooling
from onnx_poolgrad.reference.nodes import aten, control_flow

Function = Callable[..., Any]

# onnx's own versions of these are slow, imprecise, or wrong at edges and in older opsets.
_STANDARD = (
    "AveragePool BatchNormalization Conv ConvTranspose Dropout Erf Flatten GRU Gelu Gemm GlobalAveragePool "
    "LSTM LayerNormalization LogSoftmax LpPool MatMul MaxPool NegativeLogLikelihoodLoss RNN ReduceMean "
    "ReduceSum Resize ScatterElements ScatterND Slice Softmax SoftmaxCrossEntropyLoss Squeeze Unsqueeze "
    "Upsample"
)
_ADDED_TO_THE_STANDARD = (
    "AveragePoolGrad MaxPoolGrad SimplifiedLayerNormalization SparseSoftmaxCrossEntropy "
    "SparseSoftmaxCrossEntropyGrad"
)
_MICROSOFT = (
    "AdamWOptimizer AveragePoolGrad BatchNormInternal BatchNormalizationGrad BatchScale BiasFastGeluGrad_dX "
    "BiasGelu BiasGeluGrad_dX BroadcastGradientArgs ConcatTraining ConvGrad ConvTransposeGrad DivGrad "
    "DropoutGrad FakeQuant FakeQuantGrad FastGelu FastGeluGrad FlattenAndUnpad FusedMatMul GRUGrad "
    "GRUTraining GatherElementsGrad GatherGrad GatherNDGrad Gelu GeluGrad InPlaceAccumulatorV2 "
    "InplaceClipGradNorm InvertibleLayerNormalizationGrad LSTMGrad LSTMTraining LayerNormalizationGrad "
    "LeakyReluGrad LogSoftmaxGrad LogSoftmaxGrad_13 MaxPoolGrad NegativeLogLikelihoodLossInternal "
    "NegativeLogLikelihoodLossInternal2 PadAndUnflatten QuickGelu QuickGeluGrad ReduceAllL2 "
    "ReduceSumTraining ReluGrad ResizeGrad SGDOptimizerV2 Scale ScaledSum ShrunkenGather SigmoidGrad "
    "SimplifiedLayerNormalizationGrad SliceGrad SoftmaxCrossEntropy SoftmaxCrossEntropyGrad "
    "SoftmaxCrossEntropyLossGrad SoftmaxCrossEntropyLossInternal SoftmaxCrossEntropyLossInternalGrad "
    "SoftmaxGrad SoftmaxGrad_13 SplitTraining TanhGrad Trilu"
)


def _operator(domain: str, op_type: str, function: Function) -> type[OpRun]:
    """Runs the function on a node's inputs, with the node's attributes as keywords."""
    parameters = inspect.signature(function).parameters

    def run(node: OpRun, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        if "opset" in parameters:
            attributes["opset"] = node.run_params["opsets"][""]
        if "output_count" in parameters:
            attributes["output_count"] = sum(1 for name in node.output if name)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        outputs = function(*inputs, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    # onnx would fill in defaults from the newest schema of that name, whatever the domain and opset.
    return type(op_type, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})


def _from_nodes(domain: str, op_types: str) -> list[type[OpRun]]:
    """Each runs the function in `nodes/` that has its name, such as `relu_grad` for ReluGrad."""
    return [_operator(domain, name, _NODES[name.replace("_", "").lower()]) for name in op_types.split()]


_NODES = {
    name.replace("_", ""): function
    for module in import_all("onnx_poolgrad.reference.nodes")
    for name, function in inspect.getmembers(module, callable)
    if not name.startswith("_")
}

FUNCTIONS: Mapping[str, Function] = {
    name: function
    for family in (pooling, *import_all("onnx_poolgrad.reference.families"))
    for name, function in family.FUNCTIONS.items()
}
"""Our operators, by name."""

OPERATORS: tuple[type[OpRun], ...] = (
    *(_operator(DOMAIN, name, function) for name, function in FUNCTIONS.items()),
    *_from_nodes("", _STANDARD),
    *_from_nodes("", _ADDED_TO_THE_STANDARD),
    *_from_nodes(MICROSOFT, _MICROSOFT),
    *_from_nodes(aten.DOMAIN, "ATen"),
    control_flow.Loop,
    control_flow.Scan,
)
