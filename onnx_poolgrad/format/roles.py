"""What each input and output of a step graph is for."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.recipe import COUNTERS, LEARNING_RATE, SETTINGS, STEPS

SEED = "random_seed"
STATE_PREFIX = "optimizer/"
OPTIONAL_SUFFIX = "_lengths"
"""A stored input with such a name, unless it is state, is data that a batch may leave out."""


def accumulator_name(weight: str) -> str:
    return f"{STATE_PREFIX}{weight}/accumulated"


class Roles:
    """The names of a step graph's inputs, by what they hold."""

    def __init__(self, graph: ir.Graph) -> None:
        outputs = {name_of(value) for value in graph.outputs}
        stored = [name_of(value) for value in graph.inputs if value.is_initializer()]
        self.loss = name_of(graph.outputs[0]) if graph.outputs else ""
        self.data = [name_of(value) for value in graph.inputs if not value.is_initializer()]
        shape = graph.outputs[0].shape if graph.outputs else [0]
        # An output of unknown rank whose gradient must be fed is that of `--loss none`.
        self.has_loss = (
            self.loss + GRAD_SUFFIX not in self.data if shape is None else all(n == 1 for n in shape)
        )
        self.has_optimizer = LEARNING_RATE in stored
        self.has_recipe = STEPS in stored
        self.scalars = [name for name in stored if name in SETTINGS or name in COUNTERS]
        self.accumulators = list(filter(set(stored).__contains__, map(accumulator_name, stored)))
        self.trained: list[str] = []
        self.moments: list[str] = []
        self.statistics: list[str] = []
        self.frozen: list[str] = []
        self.optional: list[str] = []
        """Data that has a default."""
        recipe = {*self.scalars, *self.accumulators}
        for name in (name for name in stored if name not in recipe):
            is_carried = name + NEXT_SUFFIX in outputs
            if name + GRAD_SUFFIX in outputs and (is_carried or not self.has_optimizer):
                self.trained.append(name)
            elif is_carried:
                (self.moments if name.startswith(STATE_PREFIX) else self.statistics).append(name)
            elif name.endswith(OPTIONAL_SUFFIX):
                self.optional.append(name)
            elif name not in (SEED, self.loss + GRAD_SUFFIX):
                self.frozen.append(name)
        self.state = [*self.trained, *self.moments, *self.statistics]
