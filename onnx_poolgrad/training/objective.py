"""What the trainer must know of a graph's loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.contents import Array
from onnx_poolgrad.graph.nodes import attributes, optional_input
from onnx_poolgrad.graph.shape_rules import fact_of
from onnx_poolgrad.training.interface import name_of


@dataclass(frozen=True)
class Objective:
    is_mean: bool = True
    labels: str | None = None
    """The input that holds class numbers, if the loss is a cross-entropy."""
    scores: str | None = None
    classes: int | None = None
    ignore_index: int | None = None
    class_weights: Array | None = None

    @classmethod
    def of(cls, loss: ir.Value) -> Objective:
        node = _source(loss).producer()
        if node is None or node.op_type != "SoftmaxCrossEntropyLoss":
            return cls(is_mean=node is None or node.op_type != "ReduceSum")
        scores, labels, weights = (optional_input(node, index) for index in range(3))
        given, dims = attributes(node), fact_of(scores).dims
        is_mean = given.get("reduction", "mean") == "mean"
        if scores is None or labels is None or not _source(labels).is_graph_input():
            return cls(is_mean)
        classes = dims[1] if dims and len(dims) > 1 and isinstance(dims[1], int) else None
        return cls(
            is_mean,
            name_of(_source(labels)),
            name_of(scores),
            classes,
            given.get("ignore_index"),
            None if weights is None else _stored(_source(weights)),
        )

    def counted(self, labels: Array) -> Array:
        """Which labels count."""
        return np.ones(labels.shape, bool) if self.ignore_index is None else labels != self.ignore_index

    def share(self, batch: Mapping[str, Array], samples: int) -> float:
        """What a mean loss divides by, up to a factor that all batches have in common."""
        if not self.is_mean:
            return float(samples > 0)
        if self.labels is None:
            return samples
        labels = batch[self.labels][self.counted(batch[self.labels])]
        return (
            labels.size if self.class_weights is None else float(self.class_weights[labels].sum(dtype=float))
        )

    def check_labels(self, data: Mapping[str, Array]) -> None:
        """The graph itself would take -1 for the last class."""
        if self.labels is None:
            return
        labels = data[self.labels]
        classes = self.classes if self.class_weights is None else len(self.class_weights)
        wrong = labels[self.counted(labels) & ((labels < 0) | (labels >= (classes or np.inf)))]
        if wrong.size:
            expected = f"from 0 to {classes - 1}" if classes else "of at least 0"
            ignored = "" if self.ignore_index is None else f", or {self.ignore_index} to ignore one"
            raise DataError(f"{self.labels!r} holds {wrong[0]}; the graph expects labels {expected}{ignored}")


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Identity", "Cast") and (source := node.inputs[0]):
        value = source
    return value


def _stored(value: ir.Value) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
