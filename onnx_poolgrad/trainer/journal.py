"""Lets `fit` go back by a step without a second copy of the state.

Steps are deterministic, so an earlier state on the disk and the steps since then stand in for that copy.
"""

from __future__ import annotations

import contextlib
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.errors import DivergenceError, warn
from onnx_poolgrad.runtime.placement import HOST
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.stepping import Step

MOST_STEPS = 100
_TIMES_ON_A_DEVICE = 20
"""There a hundred steps may take no longer than one snapshot."""
MOST_BATCH_BYTES = 2**28
"""Or twice the state's size, if that is more."""
_IN_MEMORY = 2**20

Reader = Callable[[], Arrays]
"""Gives a batch again."""


class _Snapshot:
    """A state, and the steps from there. No other process can open the file, so pickle is safe."""

    def __init__(self, state: State) -> None:
        self.file = file = tempfile.SpooledTemporaryFile(_IN_MEMORY, prefix="onnx-poolgrad-")  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        self.counters, self.steps = (state.position, state.scalars), list[tuple[Step, Reader]]()
        if state.nbytes > _IN_MEMORY:
            file.rollover()
        self.arrays = {name: self.write(state.array(name)) for name in state.saved_names()}
        self._most_steps = MOST_STEPS * (1 if state.placement.device == HOST else _TIMES_ON_A_DEVICE)
        self._limit = file.tell() + max(MOST_BATCH_BYTES, 2 * file.tell())

    def write(self, item: object) -> Callable[[], Any]:
        file, start = self.file, self.file.seek(0, 2)
        pickle.dump(item, file, protocol=5)
        return lambda: (file.seek(start), pickle.load(file))[1]

    def is_full(self) -> bool:
        return len(self.steps) >= self._most_steps or self.file.tell() > self._limit


class Journal:
    """`take` takes a step. All ranks make the same calls."""

    def __init__(self, state: State, take: Callable[[Step], float | None], ranks: Ranks) -> None:
        self._state, self._take, self._ranks = state, take, ranks
        self._snapshot: _Snapshot | None = None
        self._last_good: tuple[_Snapshot, int] | None = None
        """The steps that lead to the last state which gave a finite loss."""
        self._is_kept = True

    def step(self, step: Step, reader: Reader | None) -> float | None:
        """Only a batch without a `reader` is written down."""
        snapshot, has_failed = self._snapshot, False
        try:
            if self._is_kept and self._ranks.any(snapshot is None or snapshot.is_full()):
                snapshot = self._snapshot = _Snapshot(self._state)
            reader = snapshot.write(step.batch) if snapshot and not reader else reader
        except OSError as fault:
            has_failed = True
            warn(
                f"cannot write a temporary file ({fault.strerror}), so if training diverges it will keep "
                "the last finite weights, whose loss may not be finite"
            )
        if self._ranks.any(has_failed):
            self._is_kept, self._snapshot, self._last_good = False, None, None
        loss = self._take(step)
        if self._snapshot and reader:
            if loss is not None:
                self._last_good = self._snapshot, len(self._snapshot.steps)
            self._snapshot.steps.append((Step({}, step.settings, step.reached), reader))
        return loss

    def go_back(self) -> None:
        """Returns to the last state whose loss was finite."""
        if self._last_good is None:
            return
        (snapshot, steps), state = self._last_good, self._state
        with uninterrupted(), contextlib.suppress(DivergenceError):  # from a graph with its own generator
            for name, read in snapshot.arrays.items():
                state.put(name, read())
            state.position, state.scalars = snapshot.counters
            for step, reader in snapshot.steps[:steps]:
                with self._ranks.failing_together():
                    batch = reader()
                self._take(step._replace(batch=batch))


def _discard(file: tempfile.SpooledTemporaryFile[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing writes what is left, for which there may be no room.
        file.close()
