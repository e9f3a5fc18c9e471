"""The devices that `providers=["xla"]` names, and JAX's settings for them."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
import platformdirs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from onnx_poolgrad.arguments import checked_count
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.xla.buffers import Buffer, Pack, Sent
from onnx_poolgrad.runtime.xla.lowering import XLA
from onnx_poolgrad.runtime.xla.transfers import in_pieces, is_small

_BATCH = "batch"
_CACHE_BYTES = 2**32
_ITEMS_COMPARED = 2**14


@functools.cache
def _configure() -> None:
    """Leaves alone whatever the program or its environment has set."""
    grows = os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false").lower() == "false"
    if grows and "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.97")  # JAX would stop at three quarters.
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update(
            "jax_compilation_cache_dir", str(platformdirs.user_cache_path("onnx-poolgrad") / "xla")
        )
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)


def _devices(count: int | None) -> list[Any]:
    try:
        chosen = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
        platform = chosen if isinstance(chosen, str) else chosen.platform
        present = jax.devices(platform)
    except RuntimeError as fault:
        raise UsageError(f"JAX does not start: {' '.join(str(fault).split())}") from fault
    if count is None or count == 1:
        return [jax.local_devices(backend=platform)[0] if isinstance(chosen, str) else chosen]
    if count > len(present):
        raise UsageError(f"devices is {count}, but JAX has {len(present)} of the kind {platform}")
    if len({device.process_index for device in present[:count]}) < jax.process_count():
        raise UsageError(
            f"{count} devices leave out some of the {jax.process_count()} processes; take all {len(present)}"
        )
    return list(present[:count])


class XlaPlacement(Placement):
    def __init__(
        self, threads: int | None, settings: Mapping[str, Any], compiler: Callable[..., Any]
    ) -> None:
        if unknown := sorted(settings.keys() - {"devices"}, key=str):
            raise UsageError(f"xla has no option {unknown[0]!r}; its only one is 'devices'")
        count = checked_count("devices", settings["devices"], 1) if "devices" in settings else None
        _configure()
        self.threads, self.name, self.device, self.backend, self._frozen = threads, "xla", "xla", XLA, {}
        self.compiler, self.devices = compiler, _devices(count)
        self._mesh = Mesh(np.array(self.devices), (_BATCH,))
        self.everywhere = self.split(None)
        self.packings = 0
        """Counts the times that buffers have moved."""
        self._constants: dict[int, tuple[ir.TensorProtocol, Buffer]] = {}

    def split(self, axis: int | None) -> jax.sharding.Sharding:
        if len(self.devices) == 1:
            return jax.sharding.SingleDeviceSharding(self.devices[0])
        return NamedSharding(
            self._mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _BATCH)
        )

    def put(self, array: Array) -> Any:
        return Buffer(self._upload(array))

    def passed(self, array: Array) -> Any:
        return array

    def constant(self, tensor: ir.TensorProtocol) -> Buffer:
        """One buffer for all sessions."""
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = tensor, self.put(tensor.numpy())
        return self._constants[id(tensor)][1]

    def pack(self, buffers: Sequence[Buffer]) -> None:
        first = buffers[0].pack
        if [(x.pack, x.index) for x in buffers] == [(first, index) for index in range(len(first.shapes))]:
            return
        for buffer in buffers:
            buffer.pack.array.copy_to_host_async()
        arrays = list(map(np.asarray, buffers))
        whole = np.concatenate([x.ravel() for x in arrays]) if len(arrays) > 1 else arrays[0]
        pack = Pack(self._upload(whole), [x.shape for x in arrays])
        for index, buffer in enumerate(buffers):
            buffer.pack, buffer.index = pack, index
        self.packings += 1

    def send(self, batch: Mapping[str, Array], axes: Mapping[str, int]) -> dict[str, Array]:
        sent = dict(batch)
        for name, array in batch.items():
            is_due = array.dtype.kind not in "OSU" and not self.travels_with_others(array)
            if is_due and getattr(array, "copy_on_device", None) is None:
                sent[name] = view = array.view(Sent)
                view.copy_on_device = self.on_device(array, axes.get(name))
        return sent

    def travels_with_others(self, array: Array) -> bool:
        return (
            is_small(array)
            and (len(self.devices) == 1 or not array.ndim)
            and self.everywhere.is_fully_addressable
        )

    def on_device(self, array: Array, axis: int | None) -> Any:
        """Splits it along the axis if that comes out even. Each process uploads only its devices' parts."""
        is_even = axis is not None and array.ndim > axis and array.shape[axis] % len(self.devices) == 0
        sharding, plain = self.split(axis if is_even else None), np.asarray(array)
        if ir.DataType.from_numpy(plain.dtype).bitwidth < 8:
            return plain  # Only a program's call packs such items.
        with jax.enable_x64(True):
            if len(self.devices) == 1 and plain.ndim:
                return jax.device_put(in_pieces(plain), sharding)
            if sharding.is_fully_addressable:
                return jax.device_put(plain, sharding)
            return jax.make_array_from_callback(plain.shape, sharding, plain.__getitem__)

    def digests(self, arrays: Sequence[Array]) -> Any:
        """For each device, that of its process's data. None if there is only one process."""
        if self.everywhere.is_fully_addressable:
            return None
        samples = (np.ascontiguousarray(x.reshape(-1)[:: 1 | x.size // _ITEMS_COMPARED]) for x in arrays)
        digest = functools.reduce(lambda total, x: zlib.crc32(x.view(np.uint8).data, total), samples, 0)
        return self.on_device(np.full(len(self.devices), digest, np.uint32), 0)

    def _upload(self, array: Array) -> jax.Array:
        try:
            with jax.enable_x64(True):
                return jax.device_put(np.asarray(array), self.everywhere, may_alias=False)  # type: ignore[no-any-return]
        except AssertionError:  # JAX compares what the processes have.
            raise UsageError(
                "the processes differ in their step graph or state; all must be given the same"
            ) from None
        except jax.errors.JaxRuntimeError as fault:
            raise UsageError(
                f"the device has no room for the weights: {' '.join(str(fault).split())}"
            ) from fault
