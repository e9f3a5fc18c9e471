"""The names of a step graph's recipe: its settings, its counters, and the values at which it can be cut."""

from __future__ import annotations

import enum

# Settings: inputs with defaults.
LEARNING_RATE = "learning_rate"
ACCUMULATE = "recipe/accumulate"
MAX_GRAD_NORM = "recipe/max_grad_norm"
"""0 turns clipping off."""
SCHEDULE = "recipe/schedule"
WARMUP = "recipe/warmup"
TOTAL_UPDATES = "recipe/total_updates"
HORIZON = "recipe/horizon"
"""The most updates that any `fit` has aimed at. It stands in for a TOTAL_UPDATES of 0."""
RUN_SEED = "recipe/seed"
BATCH_WEIGHT = "recipe/batch_weight"
"""A factor on the batch's share of an accumulated update."""
EMA_RATE = "recipe/ema_rate"
"""1 - ema, which keeps its digits in float32. Only a graph with averages of its weights has it."""
COUNTS = (ACCUMULATE, SCHEDULE, WARMUP, TOTAL_UPDATES, HORIZON)
SETTINGS = (LEARNING_RATE, MAX_GRAD_NORM, *COUNTS, RUN_SEED, BATCH_WEIGHT, EMA_RATE)

# Counters: inputs with a `_next`.
STEPS = "recipe/steps"
UPDATES = "recipe/updates"
ACCUMULATED_STEPS = "recipe/accumulated_steps"
ACCUMULATED_SHARE = "recipe/accumulated_share"
"""What the losses of those steps were divided by, in all."""
ACCUMULATED_RATIOS = "recipe/accumulated_ratios"
"""For a loss of several means, the ratios of their divisors in those steps. Zeros if they are not known."""
LOSS_SCALE = "recipe/loss_scale"
STEPS_AT_SCALE = "recipe/steps_at_scale"
COUNTERS = (
    *(STEPS, UPDATES, ACCUMULATED_STEPS, ACCUMULATED_SHARE, ACCUMULATED_RATIOS),
    *(LOSS_SCALE, STEPS_AT_SCALE),
)

# Outputs.
STATUS = "recipe/status"
GRADIENT_NORM = "recipe/gradient_norm"

# Inner values. The first four are measured on the batch and the tensors; the others follow from scalars.
DIVISORS = "recipe/divisors"
STATISTICS_SIZE = "recipe/statistics_size"
WEIGHTS_SIZE = "recipe/weights_size"
MOMENTS_SIZE = "recipe/moments_size"
NEW_FACTOR = "recipe/new_factor"
OLD_FACTOR = "recipe/old_factor"
CLIPPING_FACTOR = "recipe/clipping_factor"
RATE = "recipe/rate"

# Prefixes of inner values, before the name of a weight or other state.
FRESH = "recipe/fresh/"
"""The batch's gradient, in at least float32 and times the loss scale."""
TOTAL = "recipe/total/"
"""NEW_FACTOR times that, plus OLD_FACTOR times the accumulator."""
CLIPPED = "recipe/clipped/"
SIZE = "recipe/size/"
"""The sum of the magnitudes in a tensor's proposed value."""


class Schedule(enum.IntEnum):
    CONSTANT = 0
    LINEAR = 1
    COSINE = 2
    FUNCTION = 3
    """No file can hold one. The host feeds its value as the learning rate of a constant schedule."""


class Status(enum.IntEnum):
    """What became of a step. Unless something else is said, all state is unchanged."""

    TAKEN = 0
    OVERFLOWED = 1
    """A float16 gradient did. The loss scale has been halved, and the batch should be run again."""
    NOT_FINITE = 2
    NO_LOSS = 3
    """No label counts. Among the steps of one update, the step keeps its place."""
    OUT_OF_PROPORTION = 4
    """The loss has several means, and their divisors have other ratios than in the accumulated steps."""
    NO_RATE = 5
    """The schedule is a function, or does not know its end."""
