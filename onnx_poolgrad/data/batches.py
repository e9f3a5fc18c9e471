"""Checks data against a step graph's inputs, and cuts it into batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.errors import DataError, UsageError, warn
from onnx_poolgrad.export.batch_axes import BatchAxes, open_dims
from onnx_poolgrad.export.losses.averaging import Kind
from onnx_poolgrad.format.interface import is_answer, name_of
from onnx_poolgrad.graph.facts import fact_of, may_equal, shape_text
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.inference.forward_record import idle_inputs
from onnx_poolgrad.io.arrays import ArrayFile, outline_of

Data = Mapping[str, npt.ArrayLike]
Arrays = dict[str, Array]

DEFAULT_BATCH_SIZE = 32


class DataFormat:
    """The data that a graph takes. Each input is cut along its own batch axis, or else passed whole."""

    wants_few_shapes = False
    """Whether each new shape of batch costs a compilation."""

    def __init__(
        self,
        inputs: Sequence[ir.Value],
        objective: Objective,
        whole: Sequence[str] | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        """To predict, `inputs` are the net's alone, and `whole` names all that a batch for training has.

        Data may then have labels and targets too. It may always have what is `ignored`.
        """
        self.objective, self.whole, self._ignored = objective, whole, ignored
        self._all_types = {name_of(value): dtype_of(value).numpy() for value in inputs}
        self.optional = [name_of(value) for value in inputs if value.is_initializer()]
        """The inputs that have a default, which data may leave out."""
        self.types = {name: dtype for name, dtype in self._all_types.items() if name not in self.optional}
        """Of the inputs that all data must have."""
        self.dims = {name_of(value): open_dims(value) for value in inputs}
        self.axes = BatchAxes(inputs, self.optional, objective.model)
        self._fitting_kinds: list[Any] | None = None
        """The names, types and shapes of the last batch that fitted as it was."""
        self.fixed_batch_size = self.axes.fixed_size
        self.takes_any_batch = (
            self.fixed_batch_size is None or whole is not None or objective.averaging.kind != Kind.UNKNOWN
        )
        """A fixed batch size is run several times, if the graph shows how to add up the results."""

    @property
    def classes(self) -> int | None:
        """How many a classifier tells apart, if the graph shows it."""
        node = self.objective.class_loss
        count = None if node is None else (fact_of(node.inputs[0]).dims or (None, None))[1]
        return count if isinstance(count, int) else None

    def check(self, data: Data, whole_set: bool = False) -> Arrays:
        """One batch, or a set of any length, as arrays that fit the graph once `convert` has seen them."""
        is_plain = type(data) is dict and all(type(x) is np.ndarray for x in data.values())
        kinds = (
            is_plain
            and not whole_set
            and [(name, x.dtype, x.shape) for name, x in cast(Arrays, data).items()]
        )
        if kinds == self._fitting_kinds:
            return self.check_values(cast(Arrays, data))
        outlines = self.outline(data, whole_set)
        if kinds and kinds == [(name, x.dtype, x.shape) for name, x in outlines.items()]:
            self._fitting_kinds = kinds
        return self.check_values(self.arrays(data) if isinstance(data, ArrayFile) else outlines)

    def outline(self, data: Data, whole_set: bool) -> Arrays:
        """Checks names, types and shapes. It reads no values: a file's arrays may take long to inflate."""
        if not isinstance(data, Mapping):
            raise self.misfit(f"the data is a {type(data).__name__}, not a mapping from names to arrays")
        missing, unknown = self.types.keys() - data.keys(), self._unknown(data)
        if missing:
            raise self.misfit(
                f"the data lacks {_names(missing)}" + f" and has {_names(unknown)}" * bool(unknown)
            )
        if unknown and not whole_set:
            raise self.misfit(f"the batch also has {_names(unknown)}")
        self._leave_out(data)
        outlines = {name: self._array(name, outline_of(data, name)) for name in self._given(data)}
        axes = self.axes.of(outlines)
        is_cut = whole_set or self.fixed_batch_size not in (None, self.count(outlines))
        for name, array in outlines.items():
            self._check_shape(name, array, axes.get(name) if is_cut or name in self.optional else None)
        self._check_lengths(outlines, axes, is_cut)
        if whole_set and not self.count(outlines):
            raise DataError("the data holds no samples")
        return outlines

    def arrays(self, data: Data) -> Arrays:
        return {name: self._array(name, data[name]) for name in self._given(data)}

    def check_values(self, arrays: Arrays) -> Arrays:
        arrays = self.objective.encode_labels(arrays)
        for name, array in arrays.items():
            if array.dtype != self._all_types[name] and array.dtype.kind not in "biuf":
                raise self.misfit(f"{name!r} holds {array.dtype}, not numbers")
        arrays = {name: self._whole_numbers(name, array) for name, array in arrays.items()}
        self.objective.check_labels(arrays)
        return arrays

    def without_unknown(self, data: Data) -> Data:
        """Data that lacks something is left as it is, for `check` to tell what it has instead."""
        if self.types.keys() - data.keys():
            return data
        self._leave_out(data)
        return {name: data[name] for name in self._given(data)}

    def empty_batch(self) -> Arrays:
        return {name: np.zeros(0, dtype) for name, dtype in self.types.items()}

    def count(self, arrays: Arrays) -> int:
        return self.axes.count(arrays)

    def convert(self, arrays: Arrays) -> Arrays:
        singles = {name: x[0] for name, x in arrays.items() if self.axes.is_stacked(name, x) and len(x) == 1}
        with np.errstate(over="ignore"):
            return {
                name: np.asarray(x, self._all_types[name], order="C")
                for name, x in (arrays | singles).items()
            }

    def rows(self, arrays: Arrays, indices: Array | slice) -> Arrays:
        if (doubt := self.axes.doubt(arrays)) is not None:
            everything = np.arange(self.count(arrays))
            if np.array_equal(np.sort(everything[indices]), everything):
                return arrays  # Within a batch the order does not matter.
            raise DataError(
                f"the data cannot be cut into batches, as {doubt}; give a batch axis one name in all the "
                "model's inputs, or pass a list of batches that the graph takes as they are"
            )
        axes = self.axes.of(arrays)
        return arrays | {name: arrays[name][(*[slice(None)] * axis, indices)] for name, axis in axes.items()}

    def cut(self, batch: Arrays) -> Iterator[Arrays]:
        """Pieces of at most the graph's batch size."""
        count = self.count(batch)
        if count <= (size := self.fixed_batch_size or count):
            return iter([batch])
        return (self.convert(self.rows(batch, slice(at, at + size))) for at in range(0, count, size))

    def take(self, arrays: Arrays, indices: Array) -> Arrays:
        return self.convert(self.rows(arrays, indices))

    def filled(self, batch: Arrays) -> Arrays:
        """Repeats the samples of a batch that is short of the fixed size."""
        count, size = self.count(batch), self.fixed_batch_size or 0
        return self.take(batch, np.arange(size) % count) if 0 < count < size else batch

    def batch_size(self, wanted: int | None, usual: int = 0, ranks: int = 1) -> int:
        """The number of samples in a step, over all ranks."""
        if wanted is not None and wanted < 1:
            raise UsageError(f"the batch size is {wanted}, expected at least 1")
        if self.takes_any_batch:
            return wanted or usual or DEFAULT_BATCH_SIZE
        size = (self.fixed_batch_size or 0) * ranks
        if wanted is not None and wanted != size:
            raise self.size_refusal(wanted, ranks)
        return size

    def size_refusal(self, wanted: int, ranks: int = 1) -> UsageError:
        size = self.fixed_batch_size or 0
        return UsageError(
            f"the batch size is fixed at {size}, and the graph does not show how its loss combines samples, "
            f"so a step takes {size * ranks}, not {wanted}; --accumulate averages several such steps"
        )

    def _unknown(self, data: Data) -> set[str]:
        unknown = data.keys() - {*self._all_types, *self._ignored} - idle_inputs(self.objective.model, data)
        return unknown if self.whole is None else {name for name in unknown if not is_answer(str(name))}

    def _leave_out(self, data: Data) -> None:
        """Other arrays are harmless, unless the graph would go on with a default in their place."""
        unknown = self._unknown(data)
        absent = {name for name in self.optional if name not in data}
        if absent and (lengths := {name for name in unknown if "len" in str(name).lower()}):
            raise DataError(
                f"the graph takes no data called {_names(lengths)}; its lengths are {_names(absent)}"
            )
        if stored := unknown & self.objective.model.graph.initializers.keys():
            raise DataError(
                f"{_names(stored)} is stored in the graph, so data cannot set it; "
                "leave it out, or export a model in which that input has no default"
            )
        if unknown:
            warn(f"the graph takes no data called {_names(unknown)}, which is left out")

    def _given(self, data: Data) -> list[str]:
        return [*self.types, *(name for name in self.optional if name in data)]

    def _array(self, name: str, given: npt.ArrayLike) -> Array:
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as fault:
            raise self.misfit(f"{name!r} is no array: {fault}") from fault
        wanted, dims = self._all_types[name], self.dims[name] or []
        if is_answer(name) and array.ndim and all(size == 1 for size in dims[array.ndim :]):
            # One answer for each sample, where the net keeps axes of size 1 after it.
            array = array.reshape(*array.shape, *[1] * len(dims[array.ndim :]))
        if array.dtype == np.dtype("V2") and wanted == ml_dtypes.bfloat16:  # as numpy.savez stores it
            return array.view(wanted)
        if wanted.kind == "O" and not is_answer(name):
            if array.dtype.kind not in "OUT" or not all(isinstance(x, str) for x in array.ravel().tolist()):
                raise self.misfit(f"{name!r} holds other things than strings")
            return array.astype(object)
        if array.dtype != wanted and array.dtype.kind not in "biuf" and not is_answer(name):
            raise self.misfit(f"{name!r} holds {array.dtype}, not numbers")
        return array

    def _whole_numbers(self, name: str, array: Array) -> Array:
        wanted = self._all_types[name]
        if array.dtype == wanted or wanted.kind not in "biu":
            return array
        with np.errstate(invalid="ignore"):
            whole = array.astype(wanted)
        if (changed := array[whole != array]).size:
            raise self.misfit(f"{name!r} holds {changed[0]}, which is no {wanted}")
        return whole

    def _check_lengths(self, arrays: Arrays, axes: Mapping[str, int], is_cut: bool) -> None:
        """Within a batch, inputs whose batch axes the graph does not tie may differ, as images and boxes."""
        lengths = {name: arrays[name].shape[axis] for name, axis in axes.items()}
        symbols = {name: (self.dims[name] or [None])[axis] for name, axis in axes.items()}

        def fits(name: str) -> bool:
            others = {other: length for other, length in lengths.items() if other != name}
            tied = [
                n
                for other, n in others.items()
                if is_cut or (symbols[name] and symbols[other] == symbols[name])
            ]
            if is_answer(name) and others and not tied:
                return lengths[name] in others.values() or lengths[name] > 1
            return all(length == lengths[name] for length in tied)

        if not all(map(fits, lengths)):
            counts = ", ".join(f"{count} in {name!r}" for name, count in lengths.items())
            raise self.misfit(f"the numbers of samples differ: {counts}")

    def _check_shape(self, name: str, array: Array, free_axis: int | None) -> None:
        if (dims := self.dims[name]) is not None:
            dims = [1, *dims] if self.axes.is_stacked(name, array) else dims
            dims = [None if axis == free_axis else size for axis, size in enumerate(dims)]
        if not may_equal(dims, array.shape) or (dims is None and not array.ndim):
            raise self.misfit(f"{name!r} has the shape {list(array.shape)}")

    def misfit(self, fault: str) -> DataError:
        expected = (f"{name!r}: {dtype} {shape_text(self.dims[name])}" for name, dtype in self.types.items())
        return DataError(f"{fault}; the graph expects {', '.join(expected)}")


def non_finite(arrays: Arrays, only_nan: bool = False) -> list[str]:
    floats = {name: array for name, array in arrays.items() if array.dtype.kind in "fV" and array.size}
    # The extremes tell, and take no second copy of a large array.
    extremes = {name: np.array([array.min(), array.max()], float) for name, array in floats.items()}
    return [
        name for name, pair in extremes.items() if (np.isnan(pair) if only_nan else ~np.isfinite(pair)).any()
    ]


def _names(names: set[Any]) -> str:
    return ", ".join(sorted(map(repr, names)))
