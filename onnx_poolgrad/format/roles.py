"""What each input and output of a step graph is for."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.recipe import COUNTERS, LEARNING_RATE, SETTINGS, STEPS

SEED = "random_seed"
STATE_PREFIX = "optimizer/"
COUNTS_PREFIX = "class_counts/"
"""Before the name of a loss's labels or target, whose classes are balanced."""
MASTER_SUFFIX = "/float32"


def is_optional(name: str) -> bool:
    """A stored input with such a name, unless it is state, is data that a batch may leave out."""
    return name.endswith("_lengths") or name in ("attention_mask", "position_ids")


def accumulator_name(weight: str) -> str:
    return f"{STATE_PREFIX}{weight}/accumulated"


def average_name(weight: str) -> str:
    return f"{STATE_PREFIX}{weight}/average"


def shipped_tensor(graph: ir.Graph, name: str) -> ir.TensorProtocol | None:
    """What inference takes for a stored tensor of a step graph: its average, if it has one."""
    own, average = graph.initializers[name].const_value, graph.initializers.get(average_name(name))
    if own is None or average is None or (tensor := average.const_value) is None:
        return own
    dtype, shape = own.dtype, ir.Shape(own.shape.numpy())
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(tensor.numpy(), dtype.numpy())), dtype, shape, name=name
    )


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
        self.averages = list(filter(set(stored).__contains__, map(average_name, stored)))
        self.class_counts = [name for name in stored if name.startswith(COUNTS_PREFIX)]
        self.trained: list[str] = []
        self.moments: list[str] = []
        self.statistics: list[str] = []
        self.frozen: list[str] = []
        self.optional: list[str] = []
        """Data that has a default."""
        recipe = {*self.scalars, *self.accumulators, *self.averages, *self.class_counts}
        for name in (name for name in stored if name not in recipe):
            is_carried = name + NEXT_SUFFIX in outputs
            if name + GRAD_SUFFIX in outputs and (is_carried or not self.has_optimizer):
                self.trained.append(name)
            elif is_carried:
                (self.moments if name.startswith(STATE_PREFIX) else self.statistics).append(name)
            elif is_optional(name):
                self.optional.append(name)
            elif name not in (SEED, self.loss + GRAD_SUFFIX):
                self.frozen.append(name)
        self.state = [*self.trained, *self.moments, *self.statistics]
        """What the optimizer and the net move."""
        self.fed = [*self.state, *self.class_counts]
        """What the net and its loss must not take for constants."""

    def precise(self, weight: str) -> str:
        """A half weight's float32 copy, or else the weight."""
        master = STATE_PREFIX + weight + MASTER_SUFFIX
        return master if master in self.moments else weight
