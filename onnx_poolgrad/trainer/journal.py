"""Lets `fit` go back by a step without a second copy of the state.

Steps are deterministic, so an earlier state on the disk and the steps since then stand in for that copy.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import tempfile
from collections.abc import Callable

from onnx_poolgrad.errors import DivergenceError, warn
from onnx_poolgrad.trainer.parallel import Ranks
from onnx_poolgrad.trainer.signals import uninterrupted
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.stepping import Step

MOST_STEPS = 100
MOST_BATCH_BYTES = 2**28
"""Or twice the state's size, if that is more."""
_IN_MEMORY = 2**20


class _Snapshot:
    """A state, and the steps from there. No other process can open the file, so pickle is safe."""

    def __init__(self, state: State) -> None:
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY, prefix="onnx-poolgrad-")  # noqa: SIM115
        self.names, self.counters, self.steps = state.saved_names(), (state.position, state.scalars), 0
        if state.nbytes > _IN_MEMORY:
            self.file.rollover()
        for name in self.names:
            self.write(state.array(name))
        self._limit = self.file.tell() + max(MOST_BATCH_BYTES, 2 * self.file.tell())

    def write(self, item: object) -> None:
        pickle.dump(item, self.file, protocol=5)

    def is_full(self) -> bool:
        return self.steps >= MOST_STEPS or self.file.tell() > self._limit


class Journal:
    """`take` takes a step. All ranks make the same calls."""

    def __init__(self, state: State, take: Callable[[Step], float | None], ranks: Ranks) -> None:
        self._state, self._take, self._ranks = state, take, ranks
        self._snapshot: _Snapshot | None = None
        self._last_good: tuple[_Snapshot, int] | None = None
        """The steps that lead to the last state which gave a finite loss."""
        self._is_kept = True

    def step(self, step: Step) -> float | None:
        if self._is_kept and self._ranks.any(self._snapshot is None or self._snapshot.is_full()):
            self._writing(self._take_snapshot)
        if self._snapshot is not None:
            self._writing(functools.partial(self._snapshot.write, step))
        loss = self._take(step)
        if (snapshot := self._snapshot) is not None:
            if loss is not None:
                self._set_last_good((snapshot, snapshot.steps))
            snapshot.steps += 1
        return loss

    def go_back(self) -> None:
        """Returns to the last state whose loss was finite."""
        if self._last_good is None:
            return
        (snapshot, steps), state = self._last_good, self._state
        snapshot.file.seek(0)
        with uninterrupted():
            for name in snapshot.names:
                state.put(name, pickle.load(snapshot.file))
            state.position, state.scalars = snapshot.counters
            with contextlib.suppress(DivergenceError):  # Only a graph with a generator of its own can.
                for _ in range(steps):
                    self._take(pickle.load(snapshot.file))

    def close(self) -> None:
        self._set_last_good(None)
        if self._snapshot is not None:
            _discard(self._snapshot)
        self._snapshot = None

    def _take_snapshot(self) -> None:
        old, self._snapshot = self._snapshot, _Snapshot(self._state)
        if old is not None and (self._last_good is None or self._last_good[0] is not old):
            _discard(old)

    def _set_last_good(self, last_good: tuple[_Snapshot, int] | None) -> None:
        if self._last_good is not None and self._last_good[0] is not self._snapshot:
            _discard(self._last_good[0])
        self._last_good = last_good

    def _writing(self, write: Callable[[], None]) -> None:
        has_failed = False
        try:
            write()
        except OSError as fault:
            has_failed = True
            warn(
                f"cannot write a temporary file ({fault.strerror}), so if training diverges it will keep "
                "the last finite weights, whose loss may not be finite"
            )
        if self._ranks.any(has_failed):
            self._is_kept = False
            self.close()


def _discard(snapshot: _Snapshot) -> None:
    with contextlib.suppress(OSError):  # Closing writes what is left, for which there may be no room.
        snapshot.file.close()
