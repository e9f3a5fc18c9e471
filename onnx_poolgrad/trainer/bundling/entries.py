"""What the manifest says of each tensor, so that the C trainer refuses what Python would."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays, DataFormat
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.preparing import imputes
from onnx_poolgrad.errors import ModelError, UsageError, some_names
from onnx_poolgrad.export.losses.class_labels import ClassLabels
from onnx_poolgrad.export.losses.ctc import CtcLabels
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.interface import is_answer
from onnx_poolgrad.format.loss_notes import Probabilities, read_notes
from onnx_poolgrad.format.roles import Roles, accumulator_name, average_name
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, tensor_of
from onnx_poolgrad.graph.walking import uses_past
from onnx_poolgrad.io.bundle_files import Entry
from onnx_poolgrad.trainer.bundling.graphs import GraphWriter
from onnx_poolgrad.trainer.state_values import range_of, variances_of

_SOME_SIZE = 3
_KEEPING_TOKENS = traits.VIEWS | {"GatherElements", "Transpose"}


def state_entries(step: ir.Model, roles: Roles, objective: Objective) -> list[Entry]:
    """Wide types come first, which aligns all. The accumulators, which a file may lack, come last."""
    stored, variances = step.graph.initializers, variances_of(objective.model)
    if not all(tensor_of(stored[name]).numpy().any() for name in roles.class_counts):
        raise UsageError("the classes are balanced, but not yet counted; train first, with 0 epochs or more")
    words = dict.fromkeys(roles.trained, "weight") | dict.fromkeys(roles.moments, "moment")
    words |= {roles.precise(name): "weight" for name in roles.trained}

    def entry(name: str, like: str, role: str) -> Entry:
        followers = (roles.precise(name), average_name(name)) if name in roles.trained else ()
        low, high = range_of(name, name in variances and name not in words)
        return {
            "name": name,
            "type": int(dtype_of(stored[name])),
            "dims": list(tensor_of(stored[like]).shape.numpy()),
            "role": role,
            "range": _range(low, high),
            "followers": [x for x in followers if x != name and x in stored],
        }

    always = sorted([*roles.fed, *roles.averages], key=lambda name: -dtype_of(stored[name]).bitwidth)
    return [entry(name, name, words.get(name, "other")) for name in always] + [
        entry(accumulator_name(name), name, "accumulator") for name in roles.trained
    ]


def scalar_entries(scalars: Arrays) -> list[Entry]:
    lows = {names.ACCUMULATE: 1, names.LOSS_SCALE: 1}
    highs = {names.SCHEDULE: int(max(names.Schedule)), names.EMA_RATE: 1}
    return [
        {"name": name, "type": int(ir.DataType.from_numpy(array.dtype)), "dims": list(array.shape)}
        | {"role": "other", "range": _range(lows.get(name, 0), highs.get(name)), "followers": []}
        for name, array in scalars.items()
    ]


def input_entries(step: ir.Model, layout: DataFormat, writer: GraphWriter) -> list[Entry]:
    """First comes the one by which samples are counted."""
    size, lead = layout.fixed_batch_size or _SOME_SIZE, layout.axes.lead
    outlines = {
        name: np.broadcast_to(
            0, [x if isinstance(x, int) else size for x in ([None] if dims is None else dims)]
        )
        for name, dims in layout.dims.items()
    }
    axes = layout.axes.of(outlines)
    symbols = {name: (layout.dims[name] or [None])[axis] for name, axis in axes.items()}
    values = {value.name: value for value in step.graph.inputs}
    read = {value.name: value for value in layout.objective.model.graph.inputs}
    entries = []
    for name in sorted(layout.dims, key=lambda name: lead is None or name != lead[0]):
        dims, symbol = layout.dims[name], symbols.get(name)
        columns = range(dims[1]) if dims and len(dims) == 2 and isinstance(dims[1], int) else [None]
        entries.append(
            {
                "name": name,
                "type": int(dtype_of(values[name])),
                "dims": None if dims is None else [x if isinstance(x, int) else -1 for x in dims],
                "default": writer.freeze(tensor_of(values[name])) if name in layout.optional else None,
                "batch_axis": axes.get(name, -1),
                "is_tied": name in layout.optional
                or bool(symbol and lead and symbol == symbols.get(lead[0])),
                "is_answer": is_answer(name),
                "ranges": [*_input_ranges(name, step, layout.objective), *_row_ranges(read.get(name))],
                "takes_nan": name in read and any(imputes(read[name], column) for column in columns),
                "takes_minus_infinity": "mask" in name.lower(),
            }
        )
    return entries


def _input_ranges(name: str, step: ir.Model, objective: Objective) -> Iterator[Entry]:
    """As `Objective.check_labels` has them."""
    notes = step.metadata_props
    for ctc in read_notes(notes, CtcLabels):
        if name == ctc.name:
            yield _range(1, ctc.classes and ctc.classes - 1, [ctc.ignored])
        if name == ctc.lengths:
            yield _range(0, None)
    for labels in read_notes(notes, ClassLabels):
        if name == labels.name and not labels.are_strings:
            expected = f"one of the classes {some_names(labels.classes, 20)}"
            yield _range(1, 0, [*map(int, labels.classes), labels.ignored]) | {"expected": expected}
    yield from (_range(0, 1) for note in read_notes(notes, Probabilities) if note.name == name)
    for own, classes, ignored in objective.label_ranges:
        if own == name and classes == 1:
            raise ModelError("the graph has one class, so its loss is always 0; export it with --loss bce")
        if own == name:
            entry = _range(0, classes and classes - 1, [] if ignored is None else [ignored])
            yield entry | {"expected": entry["expected"].replace("values", "labels")}


def _row_ranges(value: ir.Value | None) -> Iterator[Entry]:
    """For tokens. onnxruntime's quantised table answers a row that it lacks with zeros."""
    uses = () if value is None else value.uses()
    for node, index in uses_past(uses, lambda node, index: index == 0 and node.op_type in _KEEPING_TOKENS):
        if node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            axis = attributes(node).get("axis", attributes(node).get("gather_axis", 0))
            if axis == 0 and isinstance(rows := next(iter(dims_of(node.inputs[0])), None), int):
                yield _range(-rows, rows - 1) | {"expected": f"rows of a table of {rows}"}


def _range(low: float | None, high: float | None, also: Sequence[int] = ()) -> Entry:
    span = f"values of at least {low}" if high is None else f"values from {low} to {high}"
    return {
        "low": low,
        "high": high,
        "also": list(also),
        "expected": span + "".join(f", or {x}" for x in also[:1]),
    }
