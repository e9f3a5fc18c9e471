"""Connectionist temporal classification, in standard operators.

A path through time spells the labels with blanks around them. One Scan sums the paths up to each state, and
another those after it. Together they give the loss and each state's share of it, which is the gradient, so
nothing is differentiated through the Scans.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError
from onnx_poolgrad.format.interface import Interface
from onnx_poolgrad.format.loss_notes import add_note
from onnx_poolgrad.graph.bodies import as_body, body_input, inner_builder
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Dim, Fact, dims_of, fact_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.graph.pytorch_calls import detach_note
from onnx_poolgrad.graph.shape_inference import declare

BLANK = 0
ALL_FRAMES = -1
"""The default of the lengths."""

# Stands for log(0). Differences of infinities would be NaN.
_NEVER = -1e30


def ctc_loss(b: Builder, logits: ir.Value, labels: ir.Value, frames: ir.Value, ignored: int) -> ir.Value:
    """PyTorch's mean, for logits [batch, time, classes]. Labels too long for the time give infinity."""
    is_label = b.Not(b.Equal(labels, ignored))
    lengths = b.reduce("ReduceSum", b.cast(is_label, ir.DataType.INT64), [1], keepdims=True)
    states = _with_blanks(b, labels, is_label)
    batch, time, _ = b.sizes(logits)
    each_time = b.Expand(b.Unsqueeze(states, [1]), [batch, time, b.size(states, 1)])
    emitted = b.Max(b.GatherElements(b.LogSoftmax(logits, axis=2), each_time, axis=2), _NEVER)
    emitted = _without_padding(b, emitted, states, frames)
    known = _detached(b, emitted)

    before = _other_times(b, known, states, b.Mul(lengths, 0), is_reversed=False)
    after = _other_times(b, known, states, b.Mul(lengths, 2), is_reversed=True)
    through = b.Add(b.Add(before, after), known)
    losses = b.Neg(b.reduce("ReduceLogSumExp", b.Gather(through, 0, axis=1), [1]))
    losses = b.Add(losses, b.Where(b.Greater(losses, -_NEVER / 2), b.constant_like(float("inf"), losses), 0))
    # Worth 0, and carries the gradient.
    carrier = b.reduce("ReduceSum", b.Mul(b.Softmax(through, axis=2), b.Sub(known, emitted)), [1, 2])
    counts = b.Max(b.cast_like(b.Squeeze(lengths, [1]), losses), 1)
    return b.ReduceMean(b.Div(b.Add(losses, carrier), counts), keepdims=0)


@dataclass(frozen=True)
class CtcLabels:
    KEY: ClassVar[str] = "onnx_poolgrad.ctc"

    name: str
    ignored: int
    classes: int | None
    time: int | tuple[str, int] | None
    """A number, or the name and axis of the input that has the same size."""
    lengths: str | None = None
    """The optional input that tells how many frames of each row count."""

    def check(self, data: Mapping[str, Array]) -> None:
        if (labels := data.get(self.name)) is None:
            return
        is_label, classes, time = labels != self.ignored, self.classes, self.time
        if (wrong := labels[is_label & ((labels <= BLANK) | (labels >= (classes or np.inf)))]).size:
            expected = f"from 1 to {classes - 1}" if classes else "of at least 1"
            raise DataError(
                f"{self.name!r} holds {wrong[0]}; the graph expects labels {expected}, as {BLANK} is the "
                f"blank, and {self.ignored} as padding"
            )
        if isinstance(time, Sequence):
            time = data[time[0]].shape[time[1]] if time[0] in data else None
        needed = is_label.sum(1) + (is_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(1)
        frames, giver = np.full(len(labels), np.inf if time is None else time), "the net"
        if (lengths := data.get(self.lengths or "")) is not None:
            self._check_lengths(lengths, len(labels), time)
            frames, giver = lengths, repr(self.lengths)
        if (rows := np.flatnonzero(needed > frames)).size:
            raise DataError(
                f"row {rows[0]} of {self.name!r} needs {needed[rows[0]]} steps of time, with a blank "
                f"between equal labels, and {giver} gives {frames[rows[0]]}"
            )

    def _check_lengths(self, lengths: Array, rows: int, time: int | None) -> None:
        if len(lengths) != rows:
            raise DataError(f"{self.lengths!r} has {len(lengths)} lengths for {rows} rows of {self.name!r}")
        if (wrong := lengths[(lengths < 0) | (lengths > (np.inf if time is None else time))]).size:
            most = "" if time is None else f", from 0 to {time}"
            raise DataError(
                f"{self.lengths!r} holds {wrong[0]}; it counts the frames of the net's result{most}"
            )


def add_lengths(interface: Interface, name: str) -> ir.Value:
    """An input with a default. Its size has no name, which would make a runtime expect one for each row."""
    value = interface.add_stored_input(name, ir.tensor(np.array([ALL_FRAMES], np.int64)))
    value.shape = ir.Shape([None])
    declare(value, fact_of(value))
    return value


def note_labels(model: ir.Model, name: str, lengths: str, dims: Sequence[Dim], ignored: int) -> None:
    _, time, classes = dims
    places = {size: (x.name or "", axis) for x in model.graph.inputs for axis, size in enumerate(dims_of(x))}
    known = classes if isinstance(classes, int) else None
    add_note(
        model, CtcLabels(name, ignored, known, time if isinstance(time, int) else places.get(time), lengths)
    )


def _without_padding(b: Builder, emitted: ir.Value, states: ir.Value, frames: ir.Value) -> ir.Value:
    """Padding is surely a blank, which changes no path's probability."""
    (batch, time, _), scope = b.sizes(emitted), b.scope
    frames = b.Reshape(b.Expand(frames, [batch]), [batch])
    # The Gather turns ALL_FRAMES into the time, and fails on more than that. Engines quote its name.
    b.scope = f"{scope}/lengths_exceed_the_frames_that_the_net_gives"
    frames = b.Gather(b.Range(0, time + 1, 1), frames)
    b.scope = scope
    counts = b.Unsqueeze(b.Less(b.Range(0, time, 1), b.Unsqueeze(frames, [1])), [2])
    blanks = b.Where(b.Equal(states, BLANK), b.constant_like(0, emitted), b.constant_like(_NEVER, emitted))
    return b.Where(counts, emitted, b.Unsqueeze(blanks, [1]))


def _with_blanks(b: Builder, labels: ir.Value, is_label: ir.Value) -> ir.Value:
    """[blank, first, blank, second, ..., blank], wherever the padding stood, and then more blanks."""
    batch, longest = b.sizes(labels)
    flags = b.cast(is_label, ir.DataType.INT64)
    places = b.Mul(b.Sub(b.Mul(b.CumSum(flags, 1), 2), 1), flags)
    blanks = b.Expand(b.constant(BLANK), [batch, longest * 2 + 1])
    return b.ScatterElements(blanks, places, b.Mul(labels, flags), axis=1)


def _other_times(
    b: Builder, emitted: ir.Value, states: ir.Value, start: ir.Value, is_reversed: bool
) -> ir.Value:
    """For each time and state, the log-probability of all the ways there from the state `start`."""
    never, surely = b.constant_like(_NEVER, emitted), b.constant_like(0, emitted)
    first = b.Where(b.Equal(b.Range(0, b.size(states, 1), 1), start), surely, never)
    # A path may leap over a blank, but not between two equal labels.
    leap = b.Where(b.Equal(states, shifted(b, states, 2, is_reversed, BLANK)), never, surely)
    scanned = b.multi(
        "Scan",
        first,
        leap,
        emitted,
        outputs=3,
        body=_one_time(b, dtype_of(emitted), is_reversed),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_output_axes=[1],
        scan_input_directions=[int(is_reversed)],
        scan_output_directions=[int(is_reversed)],
    )
    return b.Reshape(scanned[2], b.shape(emitted))


def _one_time(outer: Builder, dtype: ir.DataType, is_reversed: bool) -> ir.Graph:
    b = inner_builder(outer)
    last, leap, emitted = inputs = [body_input(b, Fact(dtype, [None, None])) for _ in range(3)]
    ways = [
        last,
        shifted(b, last, 1, is_reversed, _NEVER),
        b.Add(shifted(b, last, 2, is_reversed, _NEVER), leap),
    ]
    best = b.Max(*ways)
    arrived = b.Add(best, b.Log(functools.reduce(b.Add, (b.Exp(b.Sub(way, best)) for way in ways))))
    return as_body(b, inputs, [b.Add(arrived, emitted), leap, arrived])


def shifted(b: Builder, x: ir.Value, count: int, is_reversed: bool, filler: float) -> ir.Value:
    """Each item of a row gets the value of the one `count` places before it, or if reversed, after it."""
    if is_reversed:
        return b.Slice(b.Pad(x, [0, 0, 0, count], filler), [count], [2**31], [1])
    return b.Slice(b.Pad(x, [0, count, 0, 0], filler), [0], [-count], [1])


def _detached(b: Builder, x: ir.Value) -> ir.Value:
    (same,) = b.multi("Identity", x, outputs=1)
    b.nodes[-1].metadata_props.update(detach_note("ctc"))
    return same
