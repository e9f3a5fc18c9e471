"""The graphs of a step: those that `Stepper` runs."""

from __future__ import annotations

import sys

import onnx_ir as ir

from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.export.losses.averaging import Kind
from onnx_poolgrad.export.optimizers import AdamW, Optimizer, Sgd, stored_optimizer
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.roles import accumulator_name
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.io.bundle_files import Entry
from onnx_poolgrad.runtime.sessions import forward_part
from onnx_poolgrad.trainer.bounds import least_divisor
from onnx_poolgrad.trainer.bundling.graphs import LOSS, GraphWriter
from onnx_poolgrad.trainer.joining import built_in, joined_step
from onnx_poolgrad.trainer.stages import FACTORS, Stages
from onnx_poolgrad.trainer.state import State
from onnx_poolgrad.trainer.updating import weight_limit

_SOURCES = {"fresh": names.FRESH, "total": names.TOTAL, "clipped": names.CLIPPED}


def add_training_graphs(
    writer: GraphWriter, step: ir.Model, state: State, objective: Objective
) -> tuple[Entry, list[Entry], dict[str, Entry]]:
    """Returns the manifest's facts and numbers, and by accumulator the gradient that it sums."""
    roles, fixed = writer.roles, built_in(state.scalars)
    stages = Stages(step, roles)
    if state.scalars[names.ACCUMULATE] == 1 and (joined := joined_step(stages, roles, fixed)) is not None:
        writer.add("step", joined, constants=fixed)
    writer.add("backward", stages.backward(), copies={x: stages.proposals[x] for x in roles.statistics})

    real = stages.facts[names.GRADIENT_NORM]
    measures = (names.STATISTICS_SIZE, names.WEIGHTS_SIZE, names.MOMENTS_SIZE, names.GRADIENT_NORM)
    numbers = dict.fromkeys((*measures, names.CLIPPING_FACTOR), real)
    numbers[names.DIVISORS] = stages.facts[names.DIVISORS]
    slots = {name: f"number:{name}" for name in numbers}
    numbers["recipe/loss"] = Fact(stages.facts[roles.loss].dtype, list(stages.blank_loss.shape))
    writer.add("decide", stages.decision(), slots | {roles.loss: "number:recipe/loss"})

    slots = {name: f"result:{name}" for name in FACTORS} | {
        names.CLIPPING_FACTOR: slots[names.CLIPPING_FACTOR]
    }
    gradients = {name: f"result:{inner}" for name, inner in stages.gradients.items()}
    slots |= {source + name: slot for source in _SOURCES.values() for name, slot in gradients.items()}
    writer.add("norm", stages.norm(names.FRESH), slots)
    writer.add("accumulate", stages.accumulation(names.FRESH), slots)
    for word, source in _SOURCES.items():
        writer.add(f"update-{word}", stages.update(source), slots)
        if source != names.CLIPPED:
            writer.add(f"try-{word}", stages.trial(source), slots)
    if roles.averages:
        writer.add("average", state.averaging_graph(has_kernel=True))

    facts = _add_weighing(writer, objective) | {
        "built_in": fixed,
        "optimizer": _bounding(stored_optimizer(step)),
        "weight_limit": min(weight_limit(step, roles.trained), sys.float_info.max),
        "has_statistics": bool(stages.statistics_size),
    }
    listed = [{"name": name, "type": int(x.dtype or 0), "dims": x.dims} for name, x in numbers.items()]
    return facts, listed, {accumulator_name(name): {"gradient": slot} for name, slot in gradients.items()}


def _add_weighing(writer: GraphWriter, objective: Objective) -> Entry:
    facts: Entry = {"is_mean": objective.is_mean, "has_pairs": bool(objective.pairs)}
    if objective.averaging.kind == Kind.MEAN:
        divisors = list(map(name_of, objective.averaging.divisors))
        part = forward_part(objective.model, list(dict.fromkeys(divisors)))
        facts["divisors"] = [LOSS if name == writer.roles.loss else f"result:{name}" for name in divisors]
        facts["weighing_runs_the_net"] = any(value.name in writer.roles.fed for value in part.graph.inputs)
        writer.add("weigh", part)
    return facts


def _bounding(optimizer: Optimizer | None) -> Entry:
    """What the bounds on an update need of it."""
    if isinstance(optimizer, Sgd):
        return vars(optimizer)
    if isinstance(optimizer, AdamW) and (divisor := least_divisor(optimizer)):
        return vars(optimizer) | {"least_divisor": divisor}
    return {"name": "unknown"}
