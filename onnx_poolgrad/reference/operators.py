"""The table of operators that the evaluator runs itself, as onnx `OpRun` classes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from onnx.reference.op_run import OpRun

from onnx_poolgrad.discovery import import_all
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.reference import pooling
from onnx_poolgrad.reference.nodes import (
    activations,
    arithmetic,
    aten,
    control_flow,
    convolution,
    forward_pools,
    indexing,
    losses,
    normalization,
    pool_gradients,
    recurrent,
    resize,
    stock_recurrent,
    updates,
)

Function = Callable[..., Any]


class FunctionOp(OpRun):
    """Runs a NumPy function on a node's inputs, with the node's attributes as keywords."""

    # onnx would fill in defaults from the newest schema of that name, whatever the domain and opset.
    op_schema = None
    function: ClassVar[Function]
    parameters: ClassVar[frozenset[str]]

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        if "opset" in self.parameters:
            attributes["opset"] = self.run_params["opsets"][""]
        if "output_count" in self.parameters:
            attributes["output_count"] = sum(1 for name in self.output if name)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        outputs = type(self).function(*inputs, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def _classes(domain: str, functions: Mapping[str, Function]) -> list[type[OpRun]]:
    return [
        type(
            op_type,
            (FunctionOp,),
            {
                "op_domain": domain,
                "function": staticmethod(function),
                "parameters": frozenset(inspect.signature(function).parameters),
            },
        )
        for op_type, function in functions.items()
    ]


# onnx's own versions of these are slow, imprecise, or wrong at edges and in older opsets.
_STANDARD: Mapping[str, Function] = {
    "AveragePool": forward_pools.average_pool,
    "BatchNormalization": normalization.batch_normalization,
    "Conv": convolution.conv,
    "ConvTranspose": convolution.conv_transpose,
    "Dropout": normalization.dropout,
    "Erf": activations.erf,
    "Flatten": indexing.flatten,
    "Gelu": activations.gelu,
    "Gemm": arithmetic.gemm,
    "GlobalAveragePool": forward_pools.global_average_pool,
    "LayerNormalization": normalization.layer_normalization,
    "LogSoftmax": activations.log_softmax,
    "LpPool": forward_pools.lp_pool,
    "MatMul": arithmetic.matmul,
    "MaxPool": forward_pools.max_pool,
    "MaxUnpool": forward_pools.max_unpool,
    "NegativeLogLikelihoodLoss": losses.negative_log_likelihood_loss,
    "ReduceMean": partial(arithmetic.reduce, np.mean),
    "ReduceSum": partial(arithmetic.reduce, np.sum),
    "Resize": resize.resize,
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_nd,
    "SimplifiedLayerNormalization": normalization.simplified_layer_normalization,
    "Slice": indexing.slice_,
    "Softmax": activations.softmax,
    "SoftmaxCrossEntropyLoss": losses.softmax_cross_entropy_loss,
    "SparseSoftmaxCrossEntropy": losses.older_cross_entropy,
    "SparseSoftmaxCrossEntropyGrad": losses.older_cross_entropy_grad,
    "Squeeze": indexing.squeeze,
    "Unsqueeze": indexing.unsqueeze,
    "Upsample": resize.upsample,
    **{op_type: partial(stock_recurrent.layer, op_type.lower()) for op_type in ("GRU", "LSTM", "RNN")},
}

_POOL_GRADIENTS: Mapping[str, Function] = {
    "AveragePoolGrad": pool_gradients.average_pool_grad,
    "MaxPoolGrad": pool_gradients.max_pool_grad,
}

_MICROSOFT: Mapping[str, Function] = {
    "AdamWOptimizer": updates.adamw,
    "BatchNormInternal": normalization.batch_norm_internal,
    "BatchNormalizationGrad": normalization.batch_normalization_grad,
    "BatchScale": arithmetic.batch_scale,
    "BiasFastGeluGrad_dX": activations.fast_gelu_grad,
    "BiasGelu": activations.gelu,
    "BiasGeluGrad_dX": activations.gelu_grad,
    "BroadcastGradientArgs": arithmetic.broadcast_gradient_args,
    "ConcatTraining": indexing.concat_training,
    "ConvGrad": convolution.conv_grad,
    "ConvTransposeGrad": convolution.conv_transpose_grad,
    "DivGrad": arithmetic.div_grad,
    "DropoutGrad": normalization.dropout_grad,
    "FakeQuant": arithmetic.fake_quant,
    "FakeQuantGrad": arithmetic.fake_quant_grad,
    "FastGelu": activations.fast_gelu,
    "FastGeluGrad": activations.fast_gelu_grad,
    "FlattenAndUnpad": indexing.flatten_and_unpad,
    "FusedMatMul": arithmetic.fused_matmul,
    "GRUGrad": recurrent.gru_grad,
    "GRUTraining": recurrent.gru_training,
    "GatherElementsGrad": indexing.gather_elements_grad,
    "GatherGrad": indexing.gather_grad,
    "GatherNDGrad": indexing.gather_nd_grad,
    "Gelu": activations.gelu,
    "GeluGrad": activations.gelu_grad,
    "InPlaceAccumulatorV2": updates.accumulate,
    "InplaceClipGradNorm": updates.clip_gradient_norm,
    "InvertibleLayerNormalizationGrad": normalization.invertible_layer_normalization_grad,
    "LSTMGrad": recurrent.lstm_grad,
    "LSTMTraining": recurrent.lstm_training,
    "LayerNormalizationGrad": normalization.layer_normalization_grad,
    "LeakyReluGrad": activations.leaky_relu_grad,
    "LogSoftmaxGrad": partial(activations.log_softmax_grad, version=1),
    "LogSoftmaxGrad_13": partial(activations.log_softmax_grad, version=13),
    "NegativeLogLikelihoodLossInternal": losses.negative_log_likelihood_loss,
    "NegativeLogLikelihoodLossInternal2": losses.negative_log_likelihood_loss,
    "PadAndUnflatten": indexing.pad_and_unflatten,
    "QuickGelu": activations.quick_gelu,
    "QuickGeluGrad": activations.quick_gelu_grad,
    "ReduceAllL2": arithmetic.reduce_all_l2,
    "ReduceSumTraining": partial(arithmetic.reduce, np.sum),
    "ReluGrad": activations.relu_grad,
    "ResizeGrad": resize.resize_grad,
    "SGDOptimizerV2": updates.sgd,
    "Scale": arithmetic.scale,
    "ScaledSum": arithmetic.scaled_sum,
    "ShrunkenGather": indexing.shrunken_gather,
    "SigmoidGrad": activations.sigmoid_grad,
    "SimplifiedLayerNormalizationGrad": normalization.simplified_layer_normalization_grad,
    "SliceGrad": indexing.slice_grad,
    "SoftmaxCrossEntropy": losses.older_cross_entropy,
    "SoftmaxCrossEntropyGrad": losses.older_cross_entropy_grad,
    "SoftmaxCrossEntropyLossGrad": losses.softmax_cross_entropy_loss_grad,
    "SoftmaxCrossEntropyLossInternal": losses.softmax_cross_entropy_loss,
    "SoftmaxCrossEntropyLossInternalGrad": losses.softmax_cross_entropy_loss_grad,
    "SoftmaxGrad": partial(activations.softmax_grad, version=1),
    "SoftmaxGrad_13": partial(activations.softmax_grad, version=13),
    "SplitTraining": indexing.split_training,
    "TanhGrad": activations.tanh_grad,
    "Trilu": indexing.triangle,
}

FUNCTIONS: Mapping[str, Function] = {
    name: function
    for family in (pooling, *import_all("onnx_poolgrad.reference.families"))
    for name, function in family.FUNCTIONS.items()
}
"""Our operators, by name."""

OPERATORS: tuple[type[OpRun], ...] = (
    *_classes(DOMAIN, FUNCTIONS),
    *_classes("", {**_STANDARD, **_POOL_GRADIENTS}),
    *_classes(MICROSOFT, {**_MICROSOFT, **_POOL_GRADIENTS}),
    *_classes(aten.DOMAIN, {"ATen": aten.aten}),
    control_flow.Loop,
    control_flow.Scan,
)
