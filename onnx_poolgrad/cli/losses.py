"""Which loss trained which output. `train` records it, since a plain model does not show what it predicts."""

from __future__ import annotations

import json
from collections.abc import Mapping, MutableMapping

from onnx_poolgrad.export.losses.class_axes import is_layer
from onnx_poolgrad.export.losses.predictions import scores_in
from onnx_poolgrad.export.losses.squashing import find_squashing
from onnx_poolgrad.format.interface import LABELS, is_answer, name_of
from onnx_poolgrad.format.loss_notes import NextTokens, Pairs, Probabilities, read_notes
from onnx_poolgrad.format.metadata import decode_model, json_entry
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.walking import upstream
from onnx_poolgrad.inference.forward_record import FORWARD_KEY, ForwardRecord

LOSSES_KEY = "trained_outputs"
NUMBERS = "numbers"
"""Stands for any loss that takes the output as it is."""


def read_losses(metadata: Mapping[str, str]) -> dict[str, str]:
    with json_entry(metadata, LOSSES_KEY) as losses:
        return {output: str(loss) for output, loss in losses.items()}


def note_losses(metadata: MutableMapping[str, str]) -> None:
    """In a step graph's metadata, from which it goes into the inference model."""
    if FORWARD_KEY in metadata:
        metadata[LOSSES_KEY] = json.dumps(_find_losses(metadata))


def _find_losses(metadata: Mapping[str, str]) -> dict[str, str]:
    with json_entry(metadata, FORWARD_KEY) as fields:
        record = ForwardRecord(decode_model(fields["model"]), fields["inputs"], fields["outputs"])
    graph, read = record.model.graph, set(upstream([record.loss]))
    depths = {}
    for name, output in zip(record.outputs, graph.outputs, strict=False):
        if (scores := scores_in(output)) is not None:
            found = find_squashing(scores)
            if scores in read or (found and read.issuperset(found.sources)):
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
