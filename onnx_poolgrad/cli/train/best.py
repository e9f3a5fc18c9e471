"""The held-out loss that an epoch must beat to replace the --keep-best file."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import warnings
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.cli.providers import providers_of
from onnx_poolgrad.cli.train.data import TrainingData
from onnx_poolgrad.data.images.masks import MASKS_KEY
from onnx_poolgrad.data.images.preprocessing import PREPROCESSING_KEY
from onnx_poolgrad.data.stored import digest_of
from onnx_poolgrad.data.tables.columns import COLUMNS_KEY
from onnx_poolgrad.errors import PoolGradError
from onnx_poolgrad.format.keys import CLASS_NAMES_KEY
from onnx_poolgrad.format.roles import Roles, average_name
from onnx_poolgrad.graph.nodes import tensor_of
from onnx_poolgrad.io.models import data_files_of, load_model, to_proto
from onnx_poolgrad.io.safe_writing import is_stream
from onnx_poolgrad.trainer.history import Best
from onnx_poolgrad.trainer.trainer import Trainer

_ROUNDING = 1e-6


class BestFile:
    def __init__(self, options: argparse.Namespace, trainer: Trainer, data: TrainingData) -> None:
        self._options, self._trainer, self._data = options, trainer, data
        self._path: str = options.keep_best
        self._held_out = data.held_out_digest(json.dumps(_data_settings(trainer.metadata)))

    def present_score(self, noted: Best) -> Best | None:
        """How the file fares on this run's held-out data, or None if it has no such score."""
        try:
            model, own = load_model(self._path), self._digests()
        except PoolGradError:
            return None
        if noted.epoch and noted.contest == own:
            return noted
        # Version 0.1.0 noted only names.
        is_named = noted.contest == f"{Path(self._options.held_out).name} {Path(self._path).name}"
        is_own = is_named or noted.contest.endswith(own.split()[-1])
        if self._options.overwrite and not is_own:
            return None
        if (loss := self._score(model)) is None:
            return dataclasses.replace(noted, contest=own) if is_named else None
        return Best(noted.epoch if is_own else 0, loss, own)

    def written(self, epoch: int, loss: float) -> Best:
        return Best(epoch, loss, self._digests())

    def _digests(self) -> str:
        path = Path(self._path)
        files = [] if is_stream(path) else [path, *sorted(data_files_of(path))]
        return f"{self._held_out} {digest_of(files)}"

    def _score(self, model: ir.Model) -> float | None:
        """Puts the file's weights into the step graph, if that gives the file's net."""
        options = self._options
        if _data_settings(model.metadata_props) != _data_settings(self._trainer.metadata):
            return None
        with warnings.catch_warnings(action="ignore"):  # The run itself has given them.
            step = load_model(self._trainer.step_graph())
            _take_weights(step.graph, model.graph)
            try:
                candidate = Trainer(to_proto(step), threads=options.threads, providers=providers_of(options))
                if not holds_net(self._path, load_model(candidate.inference_model())):
                    return None
            except PoolGradError:
                return None
            assert self._data.held_out is not None
            loss = candidate.evaluate(self._data.held_out).loss
        return loss if math.isfinite(loss) else None


def is_beaten(best: Best, loss: float) -> bool:
    """A tie goes to this run: it may be repeating the epoch that wrote the file before a kill."""
    if best.epoch:
        return loss < best.loss
    return loss < (best.loss + _ROUNDING * (1 + abs(best.loss)) if best.contest else math.inf)


def holds_net(path: str, model: ir.Model) -> bool:
    """Whether the file has the model's nodes and weights."""
    try:
        first, second = load_model(path).graph, model.graph
    except PoolGradError:
        return False
    return (
        _outline(first) == _outline(second)
        and first.initializers.keys() == second.initializers.keys()
        and all(
            np.array_equal(tensor_of(x).numpy(), tensor_of(second.initializers[name]).numpy())
            for name, x in first.initializers.items()
        )
    )


def _outline(graph: ir.Graph) -> list[object]:
    nodes = map(ir.serde.serialize_node, graph)
    return [(node.domain, node.op_type, node.input, node.output, node.attribute) for node in nodes]


def _take_weights(step: ir.Graph, plain: ir.Graph) -> None:
    trained = set(Roles(step).trained)
    for name, value in step.initializers.items():
        old, new = value.const_value, given.const_value if (given := plain.initializers.get(name)) else None
        if old is not None and new is not None and (old.dtype, old.shape) == (new.dtype, new.shape):
            value.const_value = new
        elif name in trained:  # An adapter, which the file has merged into its weight.
            value.const_value = ir.tensor(np.zeros_like(tensor_of(value).numpy()), name=name)
    for name in trained:
        if average := step.initializers.get(average_name(name)):  # These are what is scored.
            weight = tensor_of(step.initializers[name]).numpy().astype(tensor_of(average).dtype.numpy())
            average.const_value = ir.tensor(weight, name=average.name)


def _data_settings(metadata: dict[str, str]) -> list[str]:
    """How the data and its classes are given to the net when it is scored."""
    images = metadata.get(PREPROCESSING_KEY, "").partition(', "flip"')[0]
    others = (metadata[key] for key in (COLUMNS_KEY, MASKS_KEY) if key in metadata)
    return [metadata.get(CLASS_NAMES_KEY, ""), images, *others]
