"""Data parallelism over MPI."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import numpy as np

from onnx_poolgrad.errors import PoolGradError, UsageError
from onnx_poolgrad.graph.known_values import Array

Communicator = Any
"""An mpi4py communicator."""

Item = TypeVar("Item")

MOST_ITEMS_AT_ONCE = 2**27
"""MPI counts items, and some implementations count bytes, in 32 bits."""

# MPICH and Intel MPI, Open MPI, MVAPICH, Slurm's srun.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_communicator() -> Communicator | None:
    """All ranks, if a launcher started this process as one of several."""
    sizes = [int(text) for name in _SIZE_VARIABLES if (text := os.environ.get(name, "")).isdecimal()]
    launched = sizes[0] if sizes else None
    if launched == 1 or (launched is None and "PMIX_RANK" not in os.environ):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as fault:
        raise UsageError(
            f"an MPI launcher started this process, but mpi4py does not load ({fault}); "
            "install onnx-poolgrad[mpi]"
        ) from fault
    if launched not in (None, MPI.COMM_WORLD.size):
        raise UsageError(
            f"the launcher started {launched} processes, but mpi4py sees {MPI.COMM_WORLD.size}; "
            "use the mpiexec of the MPI that mpi4py loads"
        )
    return MPI.COMM_WORLD


class Ranks:
    """The processes that train together; without a communicator, just this one."""

    def __init__(self, communicator: Communicator | None = None) -> None:
        self.communicator = communicator
        self.rank: int = 0 if communicator is None else communicator.rank
        self.size: int = 1 if communicator is None else communicator.size

    def shard(self, indices: Array) -> Array:
        return indices if self.size == 1 else np.array_split(indices, self.size)[self.rank]

    def add_up(self, buffer: Array) -> Array:
        """Sums a vector over the ranks, in place."""
        if self.communicator is not None:
            from mpi4py import MPI

            for start in range(0, len(buffer), MOST_ITEMS_AT_ONCE):
                self.communicator.Allreduce(MPI.IN_PLACE, buffer[start : start + MOST_ITEMS_AT_ONCE])
        return buffer

    def gather(self, item: Item) -> list[Item]:
        """Each rank's item, on all ranks."""
        return [item] if self.communicator is None else list(self.communicator.allgather(item))

    def failing_together(self) -> contextlib.AbstractContextManager[None]:
        """Raises on all ranks if the block fails on any, so that they stay in step."""
        return contextlib.nullcontext() if self.size == 1 else self._sharing_failures()

    @contextlib.contextmanager
    def _sharing_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            self.gather((type(fault) if isinstance(fault, PoolGradError) else PoolGradError, str(fault)))
            raise
        for rank, failure in enumerate(self.gather(cast("tuple[type[PoolGradError], str] | None", None))):
            if failure is not None:
                raise failure[0](f"on rank {rank}: {failure[1]}")

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.add_up(np.array([int(flag)]))[0])

    def wait_for_all(self) -> None:
        if self.communicator is not None:
            self.communicator.Barrier()

    def check_same(self, what: str, summary: object) -> None:
        if len(set(self.gather(summary))) > 1:
            raise UsageError(f"the ranks differ in {what}; all must be given the same")

    def threads_each(self) -> int | None:
        """This rank's part of its machine's cores, where it shares them."""
        if self.communicator is None:
            return None
        from mpi4py import MPI

        cores = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
        place = (MPI.Get_processor_name(), cores)
        return max(1, len(cores) // self.communicator.allgather(place).count(place))

    @contextlib.contextmanager
    def ending_together(self) -> Iterator[None]:
        """Has a failure here end the job at exit, where the other ranks would wait for this one for ever."""
        try:
            yield
        except BaseException:
            if self.communicator is not None:
                import mpi4py.run

                mpi4py.run.set_abort_status(2)
            raise
