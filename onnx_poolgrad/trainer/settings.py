"""The recipe's settings and counters on the host: scalars, by the names of their inputs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnx_poolgrad.arguments import checked_count, checked_number
from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.errors import FileError, UsageError, warn
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.keys import SCALARS_KEY as SCALARS_KEY
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.format.migrations import scalars_of_format_1
from onnx_poolgrad.format.recipe import Schedule

RateFunction = Callable[[int], float]

_MOST = np.iinfo(np.int32).max


def given_settings(keywords: Mapping[str, Any]) -> dict[str, float]:
    """Checks Trainer's keywords, and leaves out those that are None."""
    settings: dict[str, float] = {}
    for keyword, value in keywords.items():
        if value is None:
            continue
        if keyword == "learning_rate":
            settings[names.LEARNING_RATE] = checked_number("the learning rate", value)
        elif keyword == "max_grad_norm":
            settings[names.MAX_GRAD_NORM] = _checked_norm(value)
        elif keyword == "ema":
            settings[names.EMA_RATE] = 1 - checked_number("ema", value, below=1)
        elif keyword == "schedule":
            settings[names.SCHEDULE] = _checked_schedule(value)
        else:
            settings[f"recipe/{keyword}"] = checked_count(keyword, value, int(keyword == "accumulate"))
    return settings


def with_values(scalars: Arrays, values: Mapping[str, Any]) -> Arrays:
    """Takes the values, in the inputs' types. Those for which the graph has no input are passed over."""
    changed = dict(scalars)
    for name in values.keys() & scalars.keys():
        value, like = values[name], scalars[name]
        is_count = like.dtype.kind == "i"
        limit = len(Schedule) if name == names.SCHEDULE else _MOST + 1 if is_count else math.inf
        for item in np.ravel(np.asarray(value, object)):
            if is_count:
                checked_count(name, item, 0)
            if checked_number(name, item, limit) < 1 and name in (names.ACCUMULATE, names.LOSS_SCALE):
                raise UsageError(f"{name} is {item!r}, expected at least 1")
            if name == names.EMA_RATE and item > 1:
                raise UsageError(f"{name} is {item!r}, expected at most 1")
        if np.shape(value) != like.shape:
            raise UsageError(f"{name} is {value!r}, expected the shape {list(like.shape)}")
        # An infinite loss scale could be halved for ever, and an infinite setting could not be read again.
        largest = _MOST if is_count else float(np.finfo(like.dtype).max)
        changed[name] = np.array(np.minimum(np.asarray(value, float), largest), like.dtype)
    return changed


def describe_scalars(scalars: Arrays) -> str:
    return json.dumps({name: array.tolist() for name, array in scalars.items()})


def saved_scalars(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Those of a state file."""
    if SCALARS_KEY not in metadata:
        return scalars_of_format_1(metadata)
    with json_entry(metadata, SCALARS_KEY, error=FileError) as scalars:
        return dict(scalars)


def is_update_due(scalars: Arrays) -> bool:
    return int(scalars[names.ACCUMULATED_STEPS]) + 1 >= int(scalars[names.ACCUMULATE])


def rate_settings(scalars: Arrays, rate: float | None, function: RateFunction | None) -> dict[str, float]:
    """What the next step is fed in place of the stored schedule. A function's rate gets the warm-up too."""
    if rate is not None:
        return {names.LEARNING_RATE: rate, names.SCHEDULE: Schedule.CONSTANT, names.WARMUP: 0}
    if not is_update_due(scalars):
        return {}
    updates, end = int(scalars[names.UPDATES]), int(scalars[names.TOTAL_UPDATES] or scalars[names.HORIZON])
    if function is not None:
        rate = checked_number(f"the schedule's rate for {updates}", function(updates))
        return {names.LEARNING_RATE: rate, names.SCHEDULE: Schedule.CONSTANT}
    if 0 < end <= updates and _decays(scalars):
        warn(
            f"the {_schedule_name(scalars)} schedule has ended after {end} updates, so the learning rate is 0"
        )
    return {}


def check_schedule_goes_on(scalars: Arrays) -> None:
    """For an app, which would get no warning that it learns nothing."""
    updates, end = int(scalars[names.UPDATES]), int(scalars[names.TOTAL_UPDATES] or scalars[names.HORIZON])
    if end <= updates and _decays(scalars):
        fault = f"has ended after {end} updates" if end else "has no end"
        raise UsageError(
            f"the {_schedule_name(scalars)} schedule {fault}, so an app could not learn; "
            f"give --total-updates above {updates}, or --schedule constant"
        )


def with_horizon(scalars: Arrays, batches: int) -> Arrays:
    """Stretches a schedule over so many more batches, unless an earlier plan reaches further."""
    if not _decays(scalars):
        return scalars
    updates = (int(scalars[names.ACCUMULATED_STEPS]) + batches) // int(scalars[names.ACCUMULATE])
    horizon = max(int(scalars[names.HORIZON]), int(scalars[names.UPDATES]) + updates, 1)
    return with_values(scalars, {names.HORIZON: min(horizon, _MOST)})


def lack_of_rate(scalars: Arrays) -> UsageError:
    if _decays(scalars):
        return UsageError(
            f"a {_schedule_name(scalars)} schedule must know when training ends; "
            "give total_updates, or fit on data that has a length"
        )
    return UsageError(
        "this was trained with a function as its schedule, which no file can hold; "
        "pass it again, or another schedule such as 'constant'"
    )


def _decays(scalars: Arrays) -> bool:
    return int(scalars[names.SCHEDULE]) in (Schedule.LINEAR, Schedule.COSINE)


def _schedule_name(scalars: Arrays) -> str:
    return Schedule(int(scalars[names.SCHEDULE])).name.lower()


def _checked_norm(norm: float) -> float:
    if norm == 0:
        raise UsageError("max_grad_norm is 0, which leaves no gradient; infinity turns clipping off")
    # A smaller one would round to the 0 that stands for no clipping.
    return 0 if norm == math.inf else max(checked_number("max_grad_norm", norm), 1e-37)


def _checked_schedule(schedule: object) -> Schedule:
    if callable(schedule):
        return Schedule.FUNCTION
    if schedule not in ("constant", "cosine", "linear"):
        raise UsageError(f"unknown schedule {schedule!r}; choose cosine, linear, constant or a function")
    return Schedule[str(schedule).upper()]
