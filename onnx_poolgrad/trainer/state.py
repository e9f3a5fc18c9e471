"""The tensors that training changes."""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.export.patterns import near_names
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.format.recipe import ACCUMULATED_SHARE, EMA_RATE, STEPS
from onnx_poolgrad.format.roles import MASTER_SUFFIX, STATE_PREFIX, Roles, accumulator_name, average_name
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of
from onnx_poolgrad.runtime.library import find_library
from onnx_poolgrad.runtime.opening import is_on_host, to_array
from onnx_poolgrad.runtime.placement import HOST, Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session
from onnx_poolgrad.trainer.averages import averaging_graph
from onnx_poolgrad.trainer.bounds import Bounds
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state_values import Kind, check_range, fitted, rounds_to

_CACHE_LINE = 64


class State:
    """The one copy of the weights, statistics and moments, and the counters that belong to it."""

    def __init__(self, graph: ir.Graph, placement: Placement, position: Position) -> None:
        """Takes the graph's defaults over, one at a time. From then on they show the present values."""
        roles, stored = Roles(graph), graph.initializers
        self.names, self._accumulators = list(roles.fed), roles.accumulators
        self.scalars = {name: np.array(tensor_of(stored[name]).numpy()) for name in roles.scalars}
        """The recipe's settings and counters. They are replaced, never changed."""
        self.move(position)
        self.buffers: Buffers = {}
        self.bounds = Bounds()
        self.placement = placement
        self._on_host: dict[str, Array] = {}
        self._bounded = {*roles.trained, *roles.moments}
        self._kinds = {name: _kind_of(stored[name]) for name in self.names}
        self.nbytes = sum(math.prod(dims) * dtype.bitwidth // 8 for dtype, dims in self._kinds.values())
        for name in roles.trained:
            self._kinds[accumulator_name(name)] = (
                dtype_of(stored[accumulator_name(name)]),
                self._kinds[name][1],
            )
        self._take_over(graph, self.saved_names())
        self._averaged: dict[str, str] = {}
        """By average, the weight that it stands for."""
        if roles.averages:
            self.take_averages(graph)
        self.show(graph)

    def take_averages(self, graph: ir.Graph) -> None:
        roles, stored = Roles(graph), graph.initializers
        self._averaged = {average_name(name): name for name in roles.trained}
        self._followed = {average_name(name): roles.precise(name) for name in roles.trained}
        self._kinds |= {name: _kind_of(stored[name]) for name in self._averaged}
        self.names = [*self.names, *self._averaged]
        self.scalars = self.scalars | {EMA_RATE: np.array(tensor_of(stored[EMA_RATE]).numpy())}
        self._take_over(graph, self._averaged)

    def move_averages(self) -> None:
        """After an update."""
        if self._averaged:
            results = self._averaging.advance(self.buffers, {EMA_RATE: self.scalars[EMA_RATE]}, {})
            self.take({name.removesuffix(NEXT_SUFFIX): buffer for name, buffer in results.items()})

    def for_inference(self) -> Buffers:
        """The buffers, with any averages in the places of their weights."""
        buffers = dict(self.buffers)
        for average, name in self._averaged.items():
            buffers[name] = buffers[average]
            if (dtype := self._kinds[name][0]) != self._kinds[average][0]:
                buffers[name] = self.placement.put(self.array(average).astype(dtype.numpy()))
        return buffers

    def averaging_graph(self, has_kernel: bool) -> ir.Model:
        return averaging_graph(self._followed, self._kinds, has_kernel)

    @functools.cached_property
    def _averaging(self) -> Session:
        graph = self.averaging_graph(self.placement.backend.has_kernels and bool(find_library()))
        return Session(graph, (), self.placement, [name + NEXT_SUFFIX for name in self._followed])

    def _take_over(self, graph: ir.Graph, names: Collection[str]) -> None:
        for name in names:
            value = graph.initializers[name]
            self.put(name, np.broadcast_to(tensor_of(value).numpy(), self._kinds[name][1]))
            value.const_value = self.tensor(name)

    def show(self, graph: ir.Graph) -> None:
        """Brings the defaults of the scalars and the accumulators up to date."""
        for name, array in self.scalars.items():
            graph.initializers[name].const_value = ir.tensor(array, name=name)
        for name in self._accumulators:
            dtype, dims = self._kinds[name]
            zero = ir.tensor(np.zeros([1] * len(dims), dtype.numpy()), name=name)
            graph.initializers[name].const_value = (
                self.tensor(name) if self.scalars[ACCUMULATED_SHARE] else zero
            )

    def saved_names(self) -> list[str]:
        return self.names + self._accumulators * bool(self.scalars[ACCUMULATED_SHARE])

    def array(self, name: str) -> Array:
        """On the host this is no copy, so the next step changes it."""
        return self._on_host[name] if name in self._on_host else to_array(self.buffers[name])

    def tensor(self, name: str) -> ir.TensorProtocol:
        # A graph is full of cycles, and would keep the arrays until the collector comes by.
        state, (dtype, dims) = weakref.proxy(self), self._kinds[name]
        return ir.LazyTensor(lambda: ir.Tensor(state.array(name)), dtype, ir.Shape(dims), name=name)

    def put(self, name: str, array: Array) -> None:
        if name in self._bounded:
            self.bounds = self.bounds.with_tensor(name, array)
        if self.placement.device != HOST:
            self.buffers[name] = self.placement.put(np.array(array, order="C"))
            return
        if name not in self._on_host:
            self._on_host[name] = _aligned(array)
            self.buffers[name] = self.placement.put(self._on_host[name])
        np.copyto(self._on_host[name], array)

    def take(self, results: Buffers) -> None:
        for name, buffer in results.items():
            if is_on_host(buffer):
                self.put(name, to_array(buffer))
            else:
                self.buffers[name] = buffer

    def move(self, reached: Position) -> None:
        """Takes a place in the data. The count of steps is the graph's."""
        self.position = Position(**vars(reached) | {"steps": self.scalars[STEPS].item()})

    def add_accumulators(self) -> None:
        for name in self._accumulators:
            if name not in self.buffers:
                dtype, dims = self._kinds[name]
                self.put(name, np.zeros(dims, dtype.numpy()))

    def check(
        self, values: Mapping[str, npt.ArrayLike], scalars: Arrays | None, variances: Collection[str]
    ) -> None:
        """Raises unless `load` can take these. `scalars` come with a saved state."""
        known = self.names + self._accumulators * (scalars is not None)
        if unknown := sorted(set(values) - set(known), key=str):
            nearest = near_names(str(unknown[0]), known)
            raise DataError(f"training changes no tensor called {some_names(unknown)}; {nearest}")
        needed = [] if scalars is None else known if scalars[ACCUMULATED_SHARE] else self.names
        if lacking := [name for name in needed if name not in values and name not in self._averaged]:
            raise DataError(f"the state lacks {some_names(lacking)}, so it is that of another step graph")
        for name, array in self._fitted(values, is_saved=scalars is not None):
            check_range(name, array, is_variance=name in variances and name not in self._bounded)

    def load(self, values: Mapping[str, npt.ArrayLike], is_saved: bool) -> None:
        """The average of a weight that comes without one starts again."""
        with uninterrupted():
            loaded = set()
            for name, array in self._fitted(values, is_saved):
                self.put(name, array)
                loaded.add(name)
            for average, name in self._averaged.items():
                if name in loaded and average not in loaded:
                    self.put(average, self.array(self._followed[average]))

    def checksum(self) -> int:
        arrays = (self.array(name).reshape(-1).view(np.uint8) for name in self.saved_names())
        return functools.reduce(lambda total, array: zlib.crc32(array.data, total), arrays, 0)

    def _fitted(self, values: Mapping[str, npt.ArrayLike], is_saved: bool) -> Iterator[tuple[str, Array]]:
        """Each of the values in the type of the state's tensor. A half weight and its float32 copy agree."""
        halves = {STATE_PREFIX + name + MASTER_SUFFIX: name for name in self.names}
        for name in values:
            if name in halves and halves[name] in values:
                continue
            given = values[name]
            yield name, (array := fitted(name, given, self._kinds[name], is_saved))
            if name in halves:
                yield halves[name], fitted(halves[name], given, self._kinds[halves[name]], False)
            elif (master := STATE_PREFIX + name + MASTER_SUFFIX) in self._kinds:
                precise = fitted(name, given, self._kinds[master], False)
                if master in values:
                    stated = fitted(master, values[master], self._kinds[master], is_saved)
                    precise = stated if is_saved else np.where(rounds_to(stated, array), stated, precise)
                yield master, precise


def _kind_of(value: ir.Value) -> Kind:
    return dtype_of(value), tuple(tensor_of(value).shape.numpy())


def _aligned(like: Array) -> Array:
    memory = np.empty(like.nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
