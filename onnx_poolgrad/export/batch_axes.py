"""Finds the axis along which each data input holds its samples."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_poolgrad.export.axis_tracing import AxisTrace, InputAxis
from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.shape_inference import is_own_symbol

_TIME = re.compile(r"(seq(uence)?|time|frames?|src|tgt|[st])(_?(len|length|steps?))?", re.IGNORECASE)
_SHORT_FOR_BATCH = ("b", "bs", "n")


@dataclass(frozen=True)
class _Options:
    """The axes of an input that may be the batch's. The data's sizes choose among them."""

    axes: tuple[int, ...] = ()
    is_needed: bool = False
    """The input cannot be one that all samples share."""
    is_tied: bool = False
    """The graph shows that these axes have the batch's size."""
    is_crossed: bool = False
    """The net pairs each sample with each of the input's rows."""


class BatchAxes:
    """`model` is the net with its loss. `optional` inputs have a row for each sample."""

    def __init__(self, inputs: Sequence[ir.Value], optional: Sequence[str], model: ir.Model) -> None:
        self._model = model
        given = {name_of(value): open_dims(value) for value in inputs if value.name not in optional}
        answers = [x for x in model.graph.inputs if is_answer(name_of(x)) and not x.is_initializer()]
        known = {name_of(value): open_dims(value) for value in answers} | given
        self._ranked = {name: dims for name, dims in known.items() if dims}
        self._dims = {name: dims or [None] for name, dims in known.items() if dims != []}
        self._answers = list(filter(is_answer, self._dims))
        self._trace = AxisTrace(self._ranked, None) if self._is_plain() else self._full_trace
        names = [name for name in given if name in self._dims]
        self._mains = [name for name in names if not is_answer(name)] or names
        self.lead = self._find_lead(self._mains)
        self.fixed_size = self._fixed_size()
        self._options = {name: self._options_of(name) for name in names}
        self._options |= dict.fromkeys(optional, _Options((0,), is_needed=True, is_tied=True))
        self._ranks = {name: len(dims) for name, dims in given.items() if dims is not None}

    def count(self, arrays: Mapping[str, Array]) -> int:
        if self.lead is None:
            return 1
        name, axis = self.lead
        return int(arrays[name].shape[axis]) if arrays[name].ndim > axis else 0

    def of(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        """The axis of each array that has one, even if its length is wrong."""
        found = {}
        for name, array in arrays.items():
            options = self._options.get(name, _Options())
            if self.is_stacked(name, array):
                found[name] = 0
            elif axes := self._matching(name, arrays) or options.axes[: options.is_needed]:
                found[name] = axes[0]
        return found

    def is_stacked(self, name: str, array: Array) -> bool:
        """A graph for one sample may have an input without a batch axis. Data then adds a first one."""
        has_none = not self._options.get(name, _Options()).axes
        return self.fixed_size == 1 and has_none and array.ndim - 1 == self._ranks.get(name)

    def doubt(self, arrays: Mapping[str, Array]) -> str | None:
        """Why the arrays cannot be cut or shuffled, if so."""
        count, fixed = self.count(arrays), self.fixed_size
        if self.lead is None or count < 2:
            return None
        if self._is_mixed:
            return f"the net combines the items along axis {self.lead[1]} of {self.lead[0]!r}"
        first, second = (self.lead[0], 0), (self.lead[0], 1)
        is_open = any(not isinstance(dim, int) for dim in self._dims[first[0]][1:2])
        if (
            self.lead == first
            and count == fixed
            and is_open
            and self._is_answered(second)
            and not self._trace.is_marked(second, "time")
        ):
            return f"the graph does not show whether axis 0 or 1 of {first[0]!r} is the batch's"
        for name, array in arrays.items():
            options, axes = self._options.get(name, _Options()), self._matching(name, arrays)
            # Only a size that differs from the graph's shows that it is the batch's.
            is_chance = options.is_crossed if fixed in (None, count) else False
            is_chance |= fixed == count and axes != (0,)
            if name != self.lead[0] and axes and (len(axes) > 1 if options.is_tied else is_chance):
                return f"the graph does not show whether axis {axes[-1]} of {name!r} is the batch's"
            if fixed and is_answer(name) and not options.axes and not self.is_stacked(name, array):
                return f"{name!r} has no axis of the batch's size"
        return None

    def of_output(self, name: str, shape: Sequence[int]) -> int | None:
        """For one of the model's results on a batch of the fixed size."""
        return self.likeliest(name, [axis for axis, size in enumerate(shape) if size == self.fixed_size])

    def likeliest(self, name: str, axes: list[int]) -> int | None:
        """Among the axes of one of the model's results that have the batch's size."""
        if len(axes) > 1 and self.lead is not None:
            groups, batch = self._full_trace.outputs.get(name, []), self._full_trace.group(self.lead)
            axes = [axis for axis in axes if groups[axis : axis + 1] == [batch]] or axes
            return self.lead[1] if self.lead[1] in axes else axes[0]
        return axes[0] if axes else None

    @functools.cached_property
    def _full_trace(self) -> AxisTrace:
        """The model keeps it, as the step, the loss and predictions mostly ask for the same."""
        key = f"onnx_poolgrad.axes {sorted(self._ranked.items())}"
        if key not in self._model.meta:
            self._model.meta[key] = AxisTrace(self._ranked, self._model)
        trace: AxisTrace = self._model.meta[key]
        return trace

    @functools.cached_property
    def _attended(self) -> set[Dim]:
        """The sizes of the square matrices that a Softmax takes."""
        scores = [dims_of(node.inputs[0]) for node in self._model.graph if node.op_type == "Softmax"]
        return {dims[-1] for dims in scores if len(dims) > 2 and dims[-1] == dims[-2] != 1}

    @functools.cached_property
    def _is_mixed(self) -> bool:
        assert self.lead is not None
        name, trace = self.lead[0], self._trace
        # A file may have one name for all its open sizes, and then all marks fall together.
        groups = [trace.group((name, axis)) for axis in range(len(self._dims[name]))]
        is_marked = trace.is_marked(self.lead, "time", "summed", "indexed")
        return is_marked and self.fixed_size != 1 and groups.count(trace.group(self.lead)) == 1

    def _is_plain(self) -> bool:
        """Most graphs need no tracing: all inputs begin with the batch, and nothing else could be it."""
        firsts = {dims[0] for dims in self._dims.values()}
        if len(firsts) > 1 or any(node.op_type in traits.RECURRENT for node in self._model.graph):
            return False
        others = [dims for name, dims in self._dims.items() if not is_answer(name)]
        is_alone = len(others) == 1 and len(others[0]) > 1 and isinstance(others[0][1], int)
        return is_alone or all(first == 1 or _says_batch(first) for first in firsts)

    def _find_lead(self, names: list[str]) -> InputAxis | None:
        """The batch axis of the first input that shows one."""
        bests = [max(self._candidates(name), key=self._likelihood) for name in names]
        return next(filter(self._is_answered, bests), bests[0] if bests else None)

    def _candidates(self, name: str) -> list[InputAxis]:
        dims = self._dims[name]
        may_be_second = dims[0] != 1 or self._trace.is_marked((name, 0), "time")
        return [
            (name, axis)
            for axis, dim in enumerate(dims)
            if axis == 0 or _says_batch(dim) or (axis == 1 and may_be_second)
        ]

    def _likelihood(self, place: InputAxis) -> tuple[bool, ...]:
        (name, axis), trace = place, self._trace
        dims = self._dims[name]
        # A Reshape to constants ends a trace, so a name or the size of attention's scores tells too.
        is_named = _TIME.fullmatch(str(dims[axis])) and not all(isinstance(dim, int) for dim in dims[1:2])
        is_time = bool(is_named) or (len(dims) <= 3 and dims[axis] in self._attended)
        is_answered = self._is_answered(place)
        return (
            is_answered,
            _says_batch(dims[axis]),
            (is_answered or axis == 0) and not (is_time or trace.is_marked(place, "time", "summed")),
            trace.is_marked(place, "batch"),
            is_answered and trace.group(place) in self._groups(self._answers),
            axis == 1 and isinstance(dims[0], int) and str(dims[1]).lower() in _SHORT_FOR_BATCH,
            axis == 0,
        )

    def _is_answered(self, place: InputAxis) -> bool:
        """Whether labels or a target may have an item for each along this axis."""
        (name, axis), trace = place, self._trace
        dims = self._dims[name]
        is_open = not isinstance(dims[axis], int)
        if not self._answers:
            return axis == 0 or is_open or trace.is_marked(place, "batch")
        if trace.group(place) in self._groups(self._answers) and (is_open or axis == 0 or len(dims) > 2):
            return True
        if axis == 0 and is_open and self._has_boxes(name):
            return True
        for answer in self._answers:
            sizes = self._dims[answer]
            if is_open:
                # The answer may have an open axis there that no node ties to an input's.
                at = axis if isinstance(sizes[0], int) and sizes[0] == dims[0] and len(sizes) > axis else 0
                is_loose = trace.group((answer, at)) not in self._groups(self._mains)
                is_first = axis == 0 or isinstance(dims[0], int) or trace.is_marked((name, 0), "time")
                is_fit = is_first and is_loose and not isinstance(sizes[at], int)
            else:
                is_alike = sizes[: axis + 1] == dims[: axis + 1] or dims[0] != sizes[0] == dims[axis]
                is_fit = is_alike and (axis == 0 or len(dims) > 2 or dims[axis] == 1)
            if is_fit:
                return True
        return False

    def _has_boxes(self, name: str) -> bool:
        """The first input may be images whose labels are for their boxes, of which there are more."""
        firsts = {self._trace.group((answer, 0)) for answer in self._answers}
        is_images = len(self._dims[name]) == 4 or self._trace.is_marked((name, 0), "indexed")
        return name == self._mains[0] and is_images and firsts.isdisjoint(self._groups([name]))

    def _groups(self, names: Sequence[str]) -> set[Dim]:
        return {self._trace.group((name, axis)) for name in names for axis in range(len(self._dims[name]))}

    def _fixed_size(self) -> int | None:
        """Labels may have a fixed size though the net's input has none."""
        if self.lead is None:
            return None
        usual = (0,) if self.lead[1] == 0 else ()
        places = [self.lead, *((name, axis) for name in self._answers for axis in self._tied(name) or usual)]
        return next((size for name, axis in places if isinstance(size := self._dims[name][axis], int)), None)

    def _tied(self, name: str) -> tuple[int, ...]:
        assert self.lead is not None
        batch = self._trace.group(self.lead)
        return tuple(
            axis for axis in range(len(self._dims[name])) if self._trace.group((name, axis)) == batch
        )

    def _options_of(self, name: str) -> _Options:
        assert self.lead is not None
        dims, fixed, lead, trace = self._dims[name], self.fixed_size, self.lead, self._trace
        tied = tuple(
            axis for axis in self._tied(name) if dims[axis] == fixed or not isinstance(dims[axis], int)
        )
        if name == lead[0]:
            return _Options((lead[1],), is_needed=True, is_tied=True)
        if tied and fixed != 1:
            return _Options(tied, is_needed=True, is_tied=True)
        taken = {
            trace.group((other, axis))
            for other, sizes in self._dims.items()
            for axis in range(len(sizes))
            if self._tied(other) and axis not in self._tied(other)
        }

        def may_be_batch(axis: int) -> bool:
            if isinstance(dims[axis], int):
                return dims[axis] == fixed
            is_other = trace.group((name, axis)) in taken or trace.is_marked((name, axis), "indexed")
            return axis in tied or (not is_other and (fixed is None or axis in (0, lead[1])))

        axes = tuple(sorted(filter(may_be_batch, range(len(dims))), key=lambda axis: axis != lead[1]))
        if not axes or is_answer(name):
            return _Options(axes, is_needed=True)
        is_crossed = all(trace.are_crossed((name, axis), lead) for axis in axes)
        is_needed = axes[0] in (0, lead[1]) and not isinstance(dims[axes[0]], int) and not is_crossed
        return _Options(axes, is_needed, is_crossed=is_crossed)

    def _matching(self, name: str, arrays: Mapping[str, Array]) -> tuple[int, ...]:
        count, shape = self.count(arrays), arrays[name].shape
        return tuple(x for x in self._options.get(name, _Options()).axes if shape[x : x + 1] == (count,))


def open_dims(value: ir.Value) -> list[Dim] | None:
    """Some exporters write -1 or a placeholder for a size that may be anything."""
    dims = fact_of(value).dims
    return None if dims is None else [None if _is_blank(dim) else dim for dim in dims]


def _is_blank(dim: Dim) -> bool:
    return dim < 0 if isinstance(dim, int) else not dim or dim in ("None", "-1") or is_own_symbol(dim)


def _says_batch(dim: Dim) -> bool:
    return isinstance(dim, str) and "batch" in dim.lower()


def lead_of(model: ir.Model) -> tuple[str, int] | None:
    """The data input and the axis by which an inferred model's samples are counted."""
    return BatchAxes([value for value in model.graph.inputs if not value.is_initializer()], (), model).lead


def batch_of(model: ir.Model) -> tuple[int, Dim]:
    """The batch axis of an inferred model's data, and the number or the symbol that it has there."""
    data = {name_of(value): value for value in model.graph.inputs if not value.is_initializer()}
    lead = lead_of(model)
    return (0, None) if lead is None else (lead[1], (fact_of(data[lead[0]]).dims or [None])[lead[1]])
