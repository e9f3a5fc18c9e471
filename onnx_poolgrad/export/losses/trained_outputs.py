"""Which loss trained which output. An inference model records it, since its nodes do not show that."""

from __future__ import annotations

import json
from collections.abc import Mapping

import onnx_ir as ir

from onnx_poolgrad.export.losses.class_axes import is_layer
from onnx_poolgrad.export.losses.predictions import scores_in
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.format.interface import LABELS, is_answer, name_of
from onnx_poolgrad.format.loss_notes import NextTokens, Pairs, Probabilities, read_notes
from onnx_poolgrad.format.metadata import decode_model, json_entry
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.walking import upstream
from onnx_poolgrad.inference.forward_record import FORWARD_KEY, ForwardRecord

_KEY = "trained_outputs"
"""In the graph's metadata, since the model's is the user's."""
NUMBERS = "numbers"
"""Stands for any loss that takes the output as it is."""


def read_losses(plain: ir.Model) -> dict[str, str]:
    with json_entry(plain.graph.metadata_props, _KEY) as losses:
        return {output: str(loss) for output, loss in losses.items()}


def note_losses(step: ir.Model, plain: ir.Model) -> None:
    plain.graph.metadata_props[_KEY] = json.dumps(_find_losses(step.metadata_props))


def _find_losses(metadata: Mapping[str, str]) -> dict[str, str]:
    with json_entry(metadata, FORWARD_KEY) as fields:
        record = ForwardRecord(decode_model(fields["model"]), fields["inputs"], fields["outputs"])
    graph, read = record.model.graph, set(upstream([record.loss]))
    outputs = dict(zip(record.outputs, graph.outputs, strict=False))
    if not read.issuperset(outputs.values()):
        infer_model(record.model)  # A squashing is found by its shapes.
    depths = {}
    for name, output in outputs.items():
        if (scores := scores_in(output)) is not None and (
            scores in read or ((found := find_squashing(scores)) and read.issuperset(found.sources))
        ):
            depths[name] = len(list(upstream([scores])))
    if not depths:
        return {}
    last = max(depths, key=depths.__getitem__)  # The others, such as embeddings, only lead up to it.
    for note, loss in ((NextTokens, "next-token"), (Pairs, "contrastive")):
        if note.KEY in metadata:
            return {last: loss}
    later = read.difference(upstream(graph.outputs[: len(record.outputs)]))
    if any((node := value.producer()) and is_layer(node) for value in later):
        return dict.fromkeys(depths, NUMBERS)  # The loss judges what a further layer makes of them.
    has_classes = any(node.op_type in traits.CLASS_LOSSES for node in graph)
    binary, losses = {note.name for note in read_notes(metadata, Probabilities)}, {}
    for name in filter(is_answer, map(name_of, graph.inputs)):
        judged, _, kind = name.rpartition("_")
        loss = "cross-entropy" if kind == LABELS and has_classes else "bce" if name in binary else NUMBERS
        losses[judged if judged in depths else last] = loss
    return losses
