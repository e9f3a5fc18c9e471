"""One arena for the activations of all our sessions on the CPU.

A session's own arena gives out blocks of up to twice the size asked for, and only the one that onnxruntime's
environment holds can be told not to. Sharing it also lets `evaluate` use the memory that a step has left.
"""

from __future__ import annotations

import threading
import weakref

import onnxruntime

_lock = threading.Lock()
_in_use: weakref.WeakSet[Arena] = weakref.WeakSet()


class Arena:
    """Its memory goes back to the system when no one holds it any more."""

    def __init__(self) -> None:
        _register_empty_arena()
        weakref.finalize(self, _register_empty_arena).atexit = False


def share_arena(options: onnxruntime.SessionOptions) -> Arena:
    options.add_session_config_entry("session.use_env_allocators", "1")
    with _lock:
        _in_use.add(arena := next(iter(_in_use), None) or Arena())
    return arena


def _register_empty_arena() -> None:
    """It takes the place of the last one, which lives on only in the sessions that have it."""
    kind, place = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    settings = onnxruntime.OrtArenaCfg({"max_dead_bytes_per_chunk": 256})
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", kind, 0, place), settings)
