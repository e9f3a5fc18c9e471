"""Losses. Each adds an input for the right answers, unless the model has a tensor of that name."""

from __future__ import annotations

import functools

import numpy.typing as npt
import onnx

from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.onnxblock._graph_utils import (
    add_node,
    add_tensor,
    description,
    node_arg_exists,
)
from onnx_poolgrad.ort_training.onnxblock.blocks import Block, InputLike

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "MSELoss"]

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "none": None}


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in _REDUCTIONS:
            raise ApiError(f"reduction is {reduction!r}, expected mean, sum or none")
        self._reduction = reduction

    def _target(self, prediction: str, name: str) -> str:
        return name if node_arg_exists(self.base, name) else str(InputLike(prediction)(name))

    def _reduced(self, losses: str) -> str:
        op_type = _REDUCTIONS[self._reduction]
        return add_node(self.base, op_type, losses, keepdims=0) if op_type else losses


class MSELoss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        error = add_node(self.base, "Sub", loss_input_name, self._target(loss_input_name, target_name))
        return self._reduced(add_node(self.base, "Mul", error, error))


class L1Loss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        error = add_node(self.base, "Sub", loss_input_name, self._target(loss_input_name, target_name))
        return self._reduced(add_node(self.base, "Abs", error))


class BCEWithLogitsLoss(_Loss):
    """As PyTorch's: finite for logits of any size."""

    def __init__(
        self,
        weight: npt.ArrayLike | None = None,
        reduction: str = "mean",
        pos_weight: npt.ArrayLike | None = None,
    ) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        node, target = functools.partial(add_node, self.base), self._target(loss_input_name, target_name)

        def weighted(losses: str, weights: npt.ArrayLike | None) -> str:
            return losses if weights is None else node("Mul", losses, add_tensor(self.base, "bce", weights))

        missed = node("Mul", target, node("Softplus", node("Neg", loss_input_name)))
        others = node("Sub", add_tensor(self.base, "one", 1), target)
        mistaken = node("Mul", others, node("Softplus", loss_input_name))
        return self._reduced(
            weighted(node("Add", weighted(missed, self._pos_weight), mistaken), self._weight)
        )


class CrossEntropyLoss(_Loss):
    """The classes are on axis 1."""

    def __init__(
        self, weight: npt.ArrayLike | None = None, reduction: str = "mean", ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction)
        self._weight, self._ignore_index = weight, ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        if not node_arg_exists(self.base, labels_name):
            labels = description(self.base, scores_input_name)
            labels.name, labels.type.tensor_type.elem_type = labels_name, onnx.TensorProto.INT64
            if labels.type.tensor_type.HasField("shape"):
                del labels.type.tensor_type.shape.dim[1:2]
            self.base.graph.input.append(labels)
        weights = [] if self._weight is None else [add_tensor(self.base, "class_weights", self._weight)]
        return add_node(
            self.base,
            "SoftmaxCrossEntropyLoss",
            scores_input_name,
            labels_name,
            *weights,
            reduction=self._reduction,
            ignore_index=self._ignore_index,
        )
