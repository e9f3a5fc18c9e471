"""How gradients become updates, and the counters that go with that. A checkpoint keeps both."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from onnx_poolgrad.arguments import checked_count, checked_number
from onnx_poolgrad.errors import ModelError, UsageError, warn

RECIPE_KEY = "onnx_poolgrad.recipe"

Schedule = str | Callable[[int], float]

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}
_CONSTANT, _LOST_FUNCTION = "constant", "a function"


@dataclass(frozen=True)
class Tally:
    idle_steps: int = 0
    """Those that only accumulated."""
    gathered: int = 0
    """Steps since the last update."""
    share: float = 0.0
    """What their losses were divided by, in all."""
    horizon: int = 0
    """The most updates that any `fit` has aimed at."""
    loss_scale: float = 0.0
    """0 until a step has been scaled."""
    steps_at_scale: int = 0


@dataclass(frozen=True)
class Recipe:
    accumulate: int = 1
    max_grad_norm: float | None = None
    schedule: Schedule = _CONSTANT
    warmup: int = 0
    total_updates: int = 0

    def with_settings(self, settings: Mapping[str, Any]) -> Recipe:
        """Those that are None stay as they are."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name in given.keys() & {"accumulate", "warmup", "total_updates"}:
            given[name] = checked_count(name, given[name], int(name == "accumulate"))
        if (norm := given.get("max_grad_norm")) is not None:
            given["max_grad_norm"] = None if norm == math.inf else checked_number("max_grad_norm", norm)
            if norm == 0:
                raise UsageError("max_grad_norm is 0, which leaves no gradient; infinity turns clipping off")
        schedule = given.get("schedule", _CONSTANT)
        if not callable(schedule) and schedule not in (*_DECAYS, _CONSTANT, _LOST_FUNCTION):
            raise UsageError(f"unknown schedule {schedule!r}; choose cosine, linear, constant or a function")
        return dataclasses.replace(self, **given)

    def is_update_due(self, tally: Tally) -> bool:
        return tally.gathered + 1 >= self.accumulate

    def planned(self, tally: Tally, updates: int, batches: int | None) -> Tally:
        """Stretches a schedule over so many more batches, unless an earlier plan reaches further."""
        if batches is None or self.schedule not in tuple(_DECAYS):
            return tally
        horizon = updates + (tally.gathered + batches) // self.accumulate
        return dataclasses.replace(tally, horizon=max(tally.horizon, horizon, 1))

    def rate(self, base: float, updates: int, tally: Tally) -> float:
        """The learning rate after so many updates."""
        warmth = min(1.0, (updates + 1) / max(self.warmup, 1))
        if callable(self.schedule):
            return warmth * checked_number(f"the schedule's rate for {updates}", self.schedule(updates))
        if self.schedule == _LOST_FUNCTION:
            raise UsageError(
                "this was trained with a function as its schedule, which no file can hold; "
                "pass it again, or another schedule such as 'constant'"
            )
        if self.schedule == _CONSTANT:
            return warmth * base
        if not (total := self.total_updates or tally.horizon):
            raise UsageError(
                f"a {self.schedule} schedule must know when training ends; "
                "give total_updates, or fit on data that has a length"
            )
        if updates >= total:
            warn(f"the {self.schedule} schedule has ended after {total} updates, so the learning rate is 0")
            return 0.0
        return (
            warmth
            * base
            * _DECAYS[self.schedule](max(updates - self.warmup, 0) / max(total - self.warmup, 1))
        )


def read_recipe(metadata: Mapping[str, str]) -> tuple[Recipe, Tally]:
    try:
        fields = json.loads(metadata.get(RECIPE_KEY, "{}"))
        tally = Tally(**fields.pop("tally", {}))
        for field in dataclasses.fields(tally):
            value = getattr(tally, field.name)
            checked_count(field.name, value, 0) if field.type == "int" else checked_number(field.name, value)
        return Recipe().with_settings(fields), tally
    except (ValueError, TypeError, AttributeError) as fault:
        raise ModelError(f"the metadata entry {RECIPE_KEY} is damaged") from fault


def write_recipe(metadata: MutableMapping[str, str], recipe: Recipe, tally: Tally) -> None:
    metadata.pop(RECIPE_KEY, None)
    if callable(recipe.schedule):
        recipe = dataclasses.replace(recipe, schedule=_LOST_FUNCTION)
    if (recipe, tally) != (Recipe(), Tally()):
        metadata[RECIPE_KEY] = json.dumps(dataclasses.asdict(recipe) | {"tally": dataclasses.asdict(tally)})
