"""Compiles a graph for each shape of its data, and runs it on buffers that stay on the device."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import DataError, UsageError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.graph.known_values import LARGEST_TRACKED, Array
from onnx_poolgrad.graph.nodes import tensor_of
from onnx_poolgrad.runtime.idling import use_wait
from onnx_poolgrad.runtime.opening import to_array
from onnx_poolgrad.runtime.runners import Buffers, Mode
from onnx_poolgrad.runtime.xla.buffers import Buffer, Pack
from onnx_poolgrad.runtime.xla.ending import take_ending
from onnx_poolgrad.runtime.xla.lowering import RUN_NUMBER, lower
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, where
from onnx_poolgrad.runtime.xla.options import compiler_options
from onnx_poolgrad.runtime.xla.packing import Shape, joined, packs_of, parted
from onnx_poolgrad.runtime.xla.placement import XlaPlacement
from onnx_poolgrad.runtime.xla.program import new_scope, trace
from onnx_poolgrad.runtime.xla.progress import compiling
from onnx_poolgrad.runtime.xla.transfers import (
    Manifest,
    from_words,
    is_small,
    manifest_of,
    whole,
    words_on_device,
    words_on_host,
)

_FAULT = ""
"""No result has this name."""


class _Layout(NamedTuple):
    """Where the buffers lie. A program writes the first packs anew, in their own memory."""

    places: tuple[tuple[str, int, int], ...]
    """Each name's pack, and its number in that."""
    shapes: tuple[tuple[Shape, ...], ...]
    written: int


class _Program(NamedTuple):
    run: Any
    complaints: list[str]
    manifest: Manifest


class XlaRunner:
    def __init__(self, part: ir.Model, placement: XlaPlacement, kept: set[str]) -> None:
        self._ending = take_ending(part)
        lower(part)
        self._model, self._placement, self._kept, graph = part, placement, kept, part.graph
        self._outputs = list(map(name_of, graph.outputs))
        self._inputs = [name_of(x) for x in graph.inputs if not x.is_initializer()]
        self._followed = [
            name.removesuffix(NEXT_SUFFIX) for name in self._outputs if name.endswith(NEXT_SUFFIX)
        ]
        # Weights that were built into a program would be copied for each shape, and into the cache on disk.
        large = (x for x in graph.initializers.values() if x.uses() and tensor_of(x).size > LARGEST_TRACKED)
        self._constants = {name_of(x): placement.constant(tensor_of(x)) for x in large}
        self._wanted_packs = packs_of(graph)
        self._runs = itertools.count()
        self._seen: tuple[Any, ...] = ()
        self._programs: dict[_Layout, dict[Any, _Program]] = {}

    def fitted(self, data: Mapping[str, Array]) -> Mapping[str, Array]:
        return data

    def run(self, lasting: Buffers, passing: Buffers, mode: Mode) -> Buffers:
        """A run that finds a fault in its data changes no buffer."""
        if RUN_NUMBER in self._inputs[-1:]:
            passing = passing | {RUN_NUMBER: np.array(next(self._runs), np.uint32)}
        self._find(lasting, passing, mode)
        given = {name: self._fed(passing[name] if name in passing else lasting[name]) for name in self._loose}
        small = {name: x for name, x in given.items() if self._placement.travels_with_others(x)}
        data = {name: self._on_device(x) for name, x in given.items() if name not in small}
        self._manifest = manifest_of(small)
        digests = self._placement.digests([x for x in given.values() if isinstance(x, np.ndarray)])
        arrays, count = [pack.array for pack in self._packs], self._layout.written
        arguments = arrays[:count], arrays[count:], data, digests, words_on_host(small)
        key = (
            self._manifest,
            *((x.shape, x.dtype, getattr(x, "sharding", None)) for x in jax.tree.leaves(data)),
        )
        with jax.enable_x64(True):
            if (program := self._compiled.get(key)) is None:
                self._shapes = {name: x.shape for name, x in given.items()}
                program = self._compiled[key] = self._compile(arguments)
            written, kept, fetched = program.run(*arguments)
        for pack, array in zip(self._packs, written, strict=False):
            pack.array = array
        use_wait()
        words, results = jax.device_get(fetched)
        results |= from_words(words, program.manifest)
        if fault := results.pop(_FAULT):
            raise DataError(program.complaints[fault - 1])
        if mode == "fetch":
            return self._ending(jax.tree.map(np.array, results))
        return dict(results) | {name: Buffer(array) for name, array in kept.items()}

    def lowered(self, arguments: Any, platform: str | None = None) -> tuple[Any, list[str]]:
        """With the complaints that its faults stand for."""
        placement, complaints = self._placement, list[str]()
        function = functools.partial(self._trace, platform or placement.devices[0].platform, complaints)
        jitted = jax.jit(function, donate_argnums=0, out_shardings=placement.everywhere)
        return jitted.trace(*arguments).lower(
            lowering_platforms=(platform,) if platform else None
        ), complaints

    def _find(self, lasting: Buffers, passing: Buffers, mode: Mode) -> None:
        """Works out where the buffers lie, unless they are those of the last run."""
        found = list(map((lasting | passing).get, self._inputs))
        held = [x if type(x) is Buffer else None for x in found]
        if (held, mode, self._placement.packings) == self._seen:
            return
        buffers = {name: x for name, x in zip(self._inputs, held, strict=True) if x} | self._constants
        moving = {
            name: x for name in self._followed if mode == "advance" and type(x := lasting.get(name)) is Buffer
        }
        for names in self._wanted_packs if moving else ():
            if members := [moving[name] for name in names if name in moving]:
                self._placement.pack(members)
        written = list(dict.fromkeys(buffer.pack for buffer in moving.values()))
        self._packs: list[Pack] = list(
            dict.fromkeys([*written, *(buffer.pack for buffer in buffers.values())])
        )
        numbers = {pack: number for number, pack in enumerate(self._packs)}
        places = tuple((name, numbers[x.pack], x.index) for name, x in (buffers | moving).items())
        self._layout = _Layout(places, tuple(pack.shapes for pack in self._packs), len(written))
        self._loose, self._moving = [name for name in self._inputs if name not in buffers], set(moving)
        self._compiled = self._programs.setdefault(self._layout, {})
        # Gradients must not outlive their run.
        self._seen = () if Buffer in map(type, passing.values()) else (held, mode, self._placement.packings)

    def _fed(self, x: Any) -> Any:
        return x if isinstance(x, np.ndarray) else to_array(x)

    def _on_device(self, x: Array) -> Any:
        if (copy := getattr(x, "copy_on_device", None)) is not None:
            return copy
        return self._placement.on_device(x, 0)

    def _compile(self, arguments: Any) -> _Program:
        device, count = self._placement.devices[0], len(self._placement.devices)
        shapes = ", ".join(f"{name!r} {list(shape)}" for name, shape in self._shapes.items() if shape)
        with compiling(f"{f'{count} × ' * (count > 1)}{device.device_kind}{shapes and ', '}{shapes}"):  # noqa: RUF001
            lowered, complaints = self.lowered(arguments)
            compiled = lowered.compile(compiler_options(jax.local_devices(backend=device.platform)[0]))
        _refuse_beyond_room(compiled, self._placement.devices, shapes)
        return _Program(compiled, complaints, self._results)

    def _trace(
        self,
        platform: str,
        complaints: list[str],
        written: Any,
        read: Any,
        data: Any,
        digests: Tensor,
        words: Tensor,
    ) -> Any:
        layout, scope = self._layout, new_scope(self._model, platform, complaints)
        if digests is not None:
            scope.fail_if(
                (digests != digests[0]).any(),
                "the processes differ in their data or settings; each must be given the whole batch",
                is_whole=True,
            )
        parts = [
            parted(pack, shapes, scope) for pack, shapes in zip([*written, *read], layout.shapes, strict=True)
        ]
        feeds = {name: parts[pack][index] for name, pack, index in layout.places}
        results = trace(self._model, feeds | self._arrived(data, words), scope)
        following = [list(each) for each in parts[: layout.written]]
        for name, pack, index in layout.places:
            if name in self._moving:
                following[pack][index] = results.pop(name + NEXT_SUFFIX)
        packs = [
            _unless_failed(scope, joined(*each, scope=scope), old)
            for each, old in zip(following, written, strict=True)
        ]
        kept = {name: results.pop(name) for name in self._outputs if name in self._kept and name in results}
        small = {name: results.pop(name) for name in list(results) if is_small(results[name])}
        self._results = manifest_of(small := small | {_FAULT: scope.fault})
        return packs, kept, (words_on_device(small), results)

    def _arrived(self, data: Mapping[str, Tensor], words: Tensor) -> dict[str, Tensor]:
        return from_words(words, self._manifest) | {name: self._split(whole(x)) for name, x in data.items()}

    def _split(self, x: Tensor) -> Tensor:
        """A batch that does not come out even arrives whole on each device, and is split there."""
        count = len(self._placement.devices)
        is_uneven = x.ndim and x.shape[0] > 1 and x.shape[0] % count
        return jax.lax.with_sharding_constraint(x, self._placement.split(0)) if is_uneven else x


def _unless_failed(scope: Scope, new: Tensor, old: Tensor) -> Tensor:
    return where(scope.fault == 0, new, old) if scope.complaints else new


def _refuse_beyond_room(compiled: Any, devices: Sequence[Any], shapes: str) -> None:
    """Before the run, which might take the state with it."""
    device = next(device for device in devices if device.process_index == jax.process_index())
    usage, needs = device.memory_stats() or {}, compiled.memory_analysis()
    if needs is not None and "bytes_limit" in usage:
        wanted = needs.temp_size_in_bytes + needs.output_size_in_bytes - needs.alias_size_in_bytes
        if wanted > (free := usage["bytes_limit"] - usage["bytes_in_use"]):
            raise UsageError(
                f"a run on {shapes} needs {wanted / 1e9:,.1f} GB of the device's memory, and "
                f"{free / 1e9:,.1f} GB is free. To need less: use smaller batches with --accumulate; "
                "use --precision mixed; export with --recompute"
            )
