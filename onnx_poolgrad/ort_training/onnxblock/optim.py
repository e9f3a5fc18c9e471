"""Optimizer models, in onnxruntime-training's own form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.graphs import Parameters
from onnx_poolgrad.ort_training.onnxblock._graph_utils import add_node
from onnx_poolgrad.ort_training.onnxblock.blocks import Block
from onnx_poolgrad.ort_training.onnxblock.onnxblock import ForwardBlock

__all__ = ["SGD", "AdamW", "ClipGradNorm"]

RATE, STEP, WEIGHTS, GRADIENTS = "learning_rate", "step", "params", "gradients"
MOMENT_INPUTS = ("first_order_moments", "second_order_moments")
CLIPPER = "InplaceClipGradNorm"


class ClipGradNorm(Block):
    """Scales the gradients down, so that their norm, taken together, is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        self._max_norm = float(max_norm)

    def build(self, gradients_name: str) -> str:
        return add_node(self.base, CLIPPER, gradients_name, domain=MICROSOFT, max_norm=self._max_norm)


class _Optimizer(ForwardBlock):
    def __init__(self, clip_grad: Block | None = None) -> None:
        self._clip = clip_grad

    def _add_inputs(self, parameters: Parameters, moments: Sequence[str]) -> str:
        """Returns the gradients to step by."""
        if not parameters[0]:
            raise ApiError("there is nothing to optimize: no parameter is trained")
        inputs, dtype = self.base.graph.input, parameters[0][0].data_type
        inputs.append(onnx.helper.make_tensor_value_info(RATE, onnx.TensorProto.FLOAT, [1]))
        inputs.append(onnx.helper.make_tensor_value_info(STEP, onnx.TensorProto.INT64, [1]))
        for name in (WEIGHTS, GRADIENTS, *moments):
            inputs.append(onnx.helper.make_tensor_sequence_value_info(name, dtype, None))
        return GRADIENTS if self._clip is None else str(self._clip(GRADIENTS))

    def _add_update(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        flag = add_node(self.base, op_type, *inputs, domain=MICROSOFT, **attributes)
        self.base.graph.output.append(onnx.helper.make_tensor_value_info(flag, onnx.TensorProto.BOOL, [1]))
        return flag


class SGD(_Optimizer):
    def build(self, parameters: Parameters) -> str:
        gradients = self._add_inputs(parameters, MOMENT_INPUTS[:1])
        return self._add_update("SGDOptimizerV2", RATE, WEIGHTS, gradients)


class AdamW(_Optimizer):
    """Unlike PyTorch's, it decays after the step, and adds `eps` before the bias is corrected."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: Block | None = None,
    ) -> None:
        super().__init__(clip_grad)
        numbers = {"alpha": betas[0], "beta": betas[1], "epsilon": eps, "weight_decay": weight_decay}
        self._settings: dict[str, Any] = {name: float(value) for name, value in numbers.items()}
        self._settings |= {"correct_bias": int(bias_correction), "adam_mode": 1}

    def build(self, parameters: Parameters) -> str:
        inputs = RATE, STEP, WEIGHTS, self._add_inputs(parameters, MOMENT_INPUTS), *MOMENT_INPUTS
        return self._add_update("AdamWOptimizer", *inputs, **self._settings)
