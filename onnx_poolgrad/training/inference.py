"""The plain model inside a step graph, and its scores on held-out data."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, PoolGradWarning
from onnx_poolgrad.graph.inference import infer_model
from onnx_poolgrad.graph.nodes import attributes, describe
from onnx_poolgrad.graph.parts import extract
from onnx_poolgrad.rewrites.driver import RewriteOptions, rewrite_in_place
from onnx_poolgrad.rewrites.forward_record import FORWARD_KEY, ForwardRecord, read_forward
from onnx_poolgrad.schemas import DOMAIN
from onnx_poolgrad.training.data import Arrays, DataFormat
from onnx_poolgrad.training.interface import name_of
from onnx_poolgrad.training.objective import Objective
from onnx_poolgrad.training.parallel import Ranks
from onnx_poolgrad.training.sessions import Buffers, Session

_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    """The share of labels that the highest score names. None unless the loss is a cross-entropy."""


def inference_model(step: ir.Model, engine: str = "onnxruntime", opset: int | None = None) -> ir.Model:
    """The net with the step graph's stored weights, in standard operators alone."""
    record = _forward_with_weights(step)
    results = [name_of(value) for value in record.model.graph.outputs[: len(record.outputs)]]
    model = extract(record.model, results, kept=record.inputs)
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
    for value, name in zip(model.graph.outputs, record.outputs, strict=True):
        value.name = name
    for node in model.graph.all_nodes():
        if node.op_type in _RANDOM or attributes(node).get("training_mode"):
            message = f"{describe(node)} acts in the inference model as it does in training"
            warnings.warn(message, PoolGradWarning, stacklevel=2)
    rewrite_in_place(model, RewriteOptions("standard", engine, opset))
    model.doc_string = step.doc_string
    model.metadata_props.clear()
    model.metadata_props.update({k: v for k, v in step.metadata_props.items() if not k.startswith(DOMAIN)})
    return model


def objective_of(step: ir.Model) -> Objective:
    if FORWARD_KEY not in step.metadata_props:
        return Objective.of(step.graph.outputs[0])
    forward = _forward_with_weights(step).model
    infer_model(forward)
    return Objective.of(forward.graph.outputs[-1])


class Evaluator:
    def __init__(
        self, step: ir.Model, state: list[str], objective: Objective, layout: DataFormat, threads: int | None
    ) -> None:
        forward = _forward_with_weights(step).model
        self._objective, self._layout = objective, layout
        self._loss = name_of(forward.graph.outputs[-1])
        part = extract(forward, [self._loss, *filter(None, [objective.scores])])
        rewrite_in_place(part, RewriteOptions("standard"))
        self._session = Session(part, state, threads)

    def evaluate(self, state: Buffers, data: Arrays, batch_size: int, ranks: Ranks) -> Scores:
        count, totals = self._layout.count(data), np.zeros(4)
        for start in range(0, count, batch_size)[ranks.rank :: ranks.size]:
            indices = np.arange(start, min(start + batch_size, count))
            if self._layout.fixed_batch_size and (spare := batch_size - len(indices)):
                # Fills the batch with copies of one sample, and takes away what they add.
                copies = np.zeros(batch_size, int)
                totals -= self._totals(state, data, copies) * spare / batch_size
                indices = np.concatenate([indices, copies[:spare]])
            totals += self._totals(state, data, indices)
        loss, share, right, counted = ranks.add_up(totals).tolist()
        if self._objective.is_mean:
            loss = loss / share if share else float("nan")
        return Scores(loss, round(right) / round(counted) if round(counted) else None)

    def _totals(self, state: Buffers, data: Arrays, indices: np.ndarray) -> np.ndarray:
        """The weighted loss and its weight, and the numbers of right and of counted labels."""
        objective, batch = self._objective, self._layout.take(data, indices)
        results = self._session.run(state, batch)
        share = objective.share(batch, len(indices))
        loss = results[self._loss].numpy().item() * share if share else 0
        if objective.labels is None or objective.scores is None:
            return np.array([loss, share, 0, 0], float)
        labels = batch[objective.labels]
        counted, is_right = objective.counted(labels), results[objective.scores].numpy().argmax(1) == labels
        return np.array([loss, share, (is_right & counted).sum(), counted.sum()], float)


def _forward_with_weights(step: ir.Model) -> ForwardRecord:
    record = read_forward(step)
    if record is None:
        raise ModelError(
            "the graph does not record its forward model; "
            "those from `onnx-poolgrad export` and `onnx-poolgrad rewrite --checkpoint` do"
        )
    sources = {name_of(value): value for value in step.graph.inputs} | dict(step.graph.initializers)
    for value in record.model.graph.inputs:
        if (source := sources.get(name_of(value))) is None:
            raise ModelError(
                f"the step graph has lost its input {value.name!r}, which its forward model needs"
            )
        if source.is_initializer():
            value.const_value = source.const_value
            record.model.graph.register_initializer(value)
    return record
