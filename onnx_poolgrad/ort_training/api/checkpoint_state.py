"""All that training changes, in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.io.checkpoints.reading import read_checkpoint
from onnx_poolgrad.io.checkpoints.schema import Checkpoint, OptimizerState, Property, Tensors
from onnx_poolgrad.io.checkpoints.writing import write_checkpoint
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.trainer.locking import Lock, locked

Item = TypeVar("Item")


class Parameter:
    """One tensor of a checkpoint. `data` and `grad` are the arrays that training updates, not copies."""

    def __init__(self, name: str, data: Array | None, requires_grad: bool) -> None:
        self._lock = Lock()
        self.name = name
        self.requires_grad = requires_grad
        self._grad: Array | None = None
        self._data = data

    @property
    def data(self) -> Array:
        if self._data is None:
            raise ApiError(
                f"the checkpoint is nominal, and has no value for {self.name!r}; "
                "call copy_buffer_to_parameters(buffer, trainable_only=False) first"
            )
        return self._data

    @data.setter
    def data(self, value: Array) -> None:
        self._overwrite(self.data, value)

    @property
    def grad(self) -> Array | None:
        """None while no Module uses the parameter, and for a frozen one."""
        return self._grad

    @grad.setter
    def grad(self, value: Array) -> None:
        if self._grad is None:
            self._grad = np.array(value)
        else:
            self._overwrite(self._grad, value)

    @locked
    def _overwrite(self, old: Array, value: Array) -> None:
        """The arrays stay the same, since sessions are bound to them."""
        new = np.asarray(value)
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ApiError(
                f"{self.name!r} is {old.dtype} {list(old.shape)}, "
                f"and cannot take {new.dtype} {list(new.shape)}"
            )
        np.copyto(old, new)

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class _ByName(Generic[Item]):
    """Looks like a dict, but iterates over pairs of a name and an item, sorted by name."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Item:
        return self._items[name]

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[tuple[str, Item]]:
        return ((name, self._items[name]) for name in sorted(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(sorted(self._items))


class Parameters(_ByName[Parameter]):
    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value


class Properties(_ByName[Property]):
    """The script's own values. Floats are kept as float32, as in the file."""

    def __setitem__(self, name: str, value: Property) -> None:
        if not isinstance(name, str) or not isinstance(value, str | Real):
            raise ApiError(f"the property {name!r} is {value!r}, expected a named int, float or str")
        if isinstance(value, Integral):
            self._items[name] = int(np.int64(int(value)))
        else:
            self._items[name] = value if isinstance(value, str) else float(np.float32(value))


class CheckpointState:
    """Comes from `load_checkpoint`."""

    def __init__(self, state: Checkpoint) -> None:
        if not isinstance(state, Checkpoint):
            raise TypeError("a CheckpointState comes from CheckpointState.load_checkpoint(path)")
        self._lock = Lock()
        """Is held by all that reads or changes several of its tensors."""
        parameters = {
            name: Parameter(name, None if state.is_nominal else np.array(x.numpy()), name in state.trained)
            for name, x in (state.trained | state.frozen).items()
        }
        for parameter in parameters.values():
            parameter._lock = self._lock
        self.parameters, self.properties = Parameters(parameters), Properties(state.properties)
        self._progress = state.optimizer or OptimizerState()
        """All its Optimizers share this."""
        for moments in self._progress.moments.values():  # The file's own are mapped, and cannot change.
            moments.update({name: ir.Tensor(np.array(x.numpy())) for name, x in moments.items()})

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: AnyPath) -> CheckpointState:
        return cls(read_checkpoint(checkpoint_uri, may_be_nominal=True))

    @classmethod
    def save_checkpoint(
        cls, state: CheckpointState, checkpoint_uri: AnyPath, include_optimizer_state: bool = False
    ) -> None:
        state._save(checkpoint_uri, include_optimizer_state)

    @locked
    def _save(self, checkpoint_uri: AnyPath, include_optimizer_state: bool) -> None:
        trained: Tensors = {name: ir.Tensor(x.data) for name, x in self.parameters if x.requires_grad}
        frozen: Tensors = {name: ir.Tensor(x.data) for name, x in self.parameters if not x.requires_grad}
        optimizer = self._progress if include_optimizer_state and self._progress.moments else None
        write_checkpoint(Checkpoint(trained, frozen, optimizer, dict(iter(self.properties))), checkpoint_uri)
