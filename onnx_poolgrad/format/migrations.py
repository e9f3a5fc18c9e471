"""Reads what format 1 kept in metadata, where a graph now has inputs for it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.position import Position
from onnx_poolgrad.format.recipe import Schedule

RECIPE_KEY = "onnx_poolgrad.recipe"
_RATE_KEY = "onnx_poolgrad.learning_rate"


def scalars_of_format_1(metadata: Mapping[str, str]) -> dict[str, Any]:
    """The settings and counters of a checkpoint or a state file, by the names of their inputs."""
    steps = Position.read(metadata).steps
    try:
        recipe = json.loads(metadata.get(RECIPE_KEY, "{}"))
        counters = recipe.get("tally", {})
        scalars = {
            names.ACCUMULATE: recipe.get("accumulate", 1),
            names.MAX_GRAD_NORM: recipe.get("max_grad_norm") or 0,
            names.SCHEDULE: Schedule[recipe.get("schedule", "constant").removeprefix("a ").upper()],
            names.WARMUP: recipe.get("warmup", 0),
            names.TOTAL_UPDATES: recipe.get("total_updates", 0),
            names.HORIZON: counters.get("horizon", 0),
            names.STEPS: steps,
            names.UPDATES: max(0, steps - counters.get("idle_steps", 0)),
            names.ACCUMULATED_STEPS: counters.get("gathered", 0),
            names.ACCUMULATED_SHARE: counters.get("share", 0),
            names.STEPS_AT_SCALE: counters.get("steps_at_scale", 0),
        }
        if scale := counters.get("loss_scale"):
            scalars[names.LOSS_SCALE] = scale
        if _RATE_KEY in metadata:
            scalars[names.LEARNING_RATE] = float(metadata[_RATE_KEY])
    except (ValueError, TypeError, AttributeError, KeyError) as fault:
        raise ModelError(f"the metadata entry {RECIPE_KEY} or {_RATE_KEY} is damaged") from fault
    return scalars
