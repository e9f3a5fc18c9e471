"""Counts the classes in the training data, from which a graph works out balanced weights."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.data.samples import Samples
from onnx_poolgrad.data.streams import Stream
from onnx_poolgrad.errors import UsageError
from onnx_poolgrad.format.roles import COUNTS_PREFIX
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.trainer.parallel import Ranks

_AT_ONCE = 32


def count_classes(
    shapes: Mapping[str, tuple[int, ...]],
    source: Samples | Stream,
    objective: Objective,
    ranks: Ranks,
) -> Arrays:
    """`shapes` are those of the graph's counts, by name. Reads all the data once."""
    counts = {name: np.zeros(shape) for name, shape in shapes.items()}
    with ranks.failing_together():
        if isinstance(source, Samples):
            members = ranks.shard(source.members)
            batches = source.batches(members[at : at + _AT_ONCE] for at in range(0, len(members), _AT_ONCE))
        elif source.is_one_shot:
            raise UsageError(
                "balanced classes are counted before training, but the data gives its batches only once; "
                "pass a list or a DataLoader"
            )
        else:
            batches = source.whole_batches()
        with contextlib.closing(batches):
            for batch in batches:
                for name, total in counts.items():
                    answers = batch[key := name.removeprefix(COUNTS_PREFIX)]
                    if answers.size and answers.dtype.kind == "i":
                        total += np.bincount(objective.places(key, answers), minlength=len(total))
                    elif answers.size:
                        total += _no_and_yes(answers, total.shape[1:])
    return {
        name: ranks.add_up(x.reshape(-1)).reshape(x.shape).astype(np.float32) for name, x in counts.items()
    }


def _no_and_yes(target: Array, shape: tuple[int, ...]) -> Array:
    others = tuple(axis for axis, size in enumerate(shape) if size == 1)
    yes = target.sum(others, float, keepdims=True)
    return np.stack([target.size // yes.size - yes, yes])
