"""Opens a step graph for training."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError, warn
from onnx_poolgrad.export.carried_state import resume_optimizer
from onnx_poolgrad.export.optimizers import (
    OPTIMIZER_KEY,
    Optimizer,
    add_optimizer,
    describe_optimizer,
    make_optimizer,
)
from onnx_poolgrad.export.recipe import add_recipe
from onnx_poolgrad.export.recipe.decisions import first_values
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.migrations import RECIPE_KEY, scalars_of_format_1
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.format.recipe import ACCUMULATED_RATIOS, ACCUMULATED_SHARE, ACCUMULATED_STEPS, EMA_RATE
from onnx_poolgrad.format.roles import Roles, accumulator_name, average_name
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.extraction import drop_empty_stores
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.io.models import ModelSource, load_model
from onnx_poolgrad.rewrites.backends.backend import Backend
from onnx_poolgrad.rewrites.backends.catalogue import choose_backend, for_users_net
from onnx_poolgrad.rewrites.backends.engine_record import ENGINE_KEY
from onnx_poolgrad.rewrites.backends.extensions import uses_extensions
from onnx_poolgrad.rewrites.options import RewriteOptions
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.runtime.opening import needs_rewrite
from onnx_poolgrad.trainer.settings import with_values


def open_step_graph(
    step: ModelSource, optimizer: str | None, settings: Mapping[str, Any], precision: str | None = None
) -> ir.Model:
    """One that onnxruntime can run, with an optimizer and the recipe."""
    model = load_model(step)
    if needs_rewrite(model):
        rewrite_in_place(model)
    check_trainable(model.graph)
    roles = Roles(model.graph)
    if roles.has_optimizer:
        _check_optimizer(model, optimizer, settings)
    if not roles.has_recipe or precision not in (None, precision_in(model.metadata_props)):
        backend = _backend_of(model)
        if not roles.has_recipe:
            _complete(
                model, None if roles.has_optimizer else make_optimizer(optimizer or "adamw", **settings)
            )
        rewrite_in_place(model, backend, RewriteOptions(precision=precision))
        # What inference has noted is no part of a file either, and takes much memory in a large graph.
        for node in model.graph:
            node.meta.clear()
            for output in node.outputs:
                output.meta.clear()
            drop_empty_stores([node, *node.outputs])
    _check_recipe(model.graph)
    return model


def check_trainable(graph: ir.Graph) -> None:
    roles = Roles(graph)
    if not roles.trained:
        outputs = {name_of(value) for value in graph.outputs}
        without_values = [name for name in roles.data if name + GRAD_SUFFIX in outputs]
        if without_values and not roles.frozen:
            raise ModelError(
                f"the graph holds no values for its weights, such as {without_values[0]!r}; "
                "give them with `onnx-poolgrad rewrite --checkpoint`"
            )
        raise ModelError(
            "the graph gives no weight's gradient, so there is nothing to train; "
            "`onnx-poolgrad export` makes a step graph from a forward model"
        )
    if not roles.has_loss:
        raise ModelError(
            f"the graph's first output, {roles.loss!r}, is no single loss; export it with --loss"
        )


def _backend_of(model: ir.Model) -> Backend:
    target = (
        "extensions" if uses_extensions(model) else "custom" if DOMAIN in model.opset_imports else "standard"
    )
    return for_users_net(choose_backend(target, model.metadata_props.get(ENGINE_KEY, "onnxruntime")))


def _complete(model: ir.Model, optimizer: Optimizer | None) -> None:
    """Adds the optimizer, if one is given, and the recipe, which takes over where one of format 1 stood."""
    graph, roles = model.graph, Roles(model.graph)
    scalars = scalars_of_format_1(model.metadata_props)
    model.metadata_props.pop(RECIPE_KEY, None)
    # Format 1 kept these as initializers that no node read.
    held = [graph.initializers.pop(accumulator_name(name), None) for name in roles.trained]
    if optimizer is not None:
        outputs = {name_of(value): value for value in graph.outputs}
        gradients = {graph.initializers[name]: outputs[name + GRAD_SUFFIX] for name in roles.trained}
        add_optimizer(model, optimizer, gradients, None)
        resume_optimizer(graph, optimizer)
    add_recipe(model)
    if scalars[ACCUMULATED_STEPS] and None in held:
        warn("the graph has lost the gradients that it had accumulated, so their update starts again")
        scalars |= {ACCUMULATED_STEPS: 0, ACCUMULATED_SHARE: 0}
    for old in filter(None, held):
        graph.initializers[name_of(old)].const_value = old.const_value
    stored = {name: value for name in scalars if (value := graph.initializers.get(name)) is not None}
    firsts = {name: np.zeros((), dtype_of(value).numpy()) for name, value in stored.items()}
    for name, array in with_values(firsts, scalars).items():
        stored[name].const_value = ir.tensor(array, name=name)
    tidy(model)


def _check_recipe(graph: ir.Graph) -> None:
    """The defaults are a checkpoint, which any host may have written."""
    roles, stored = Roles(graph), graph.initializers
    shapes: dict[str, list[tuple[int, ...]]] = {
        name: [()] for name in (*first_values(ir.DataType.FLOAT, 1, 1), *roles.scalars)
    }
    if ACCUMULATED_RATIOS in shapes:
        shapes[ACCUMULATED_RATIOS] = [(tensor_of(stored[ACCUMULATED_RATIOS]).size,)]
    for name in roles.trained:
        dims = tuple(tensor_of(stored[name]).shape.numpy())
        shapes[accumulator_name(name)] = [dims, (1,) * len(dims)]
        if roles.averages:
            shapes |= {EMA_RATE: [()], average_name(name): [dims]}
    for name, allowed in shapes.items():
        default = tensor_of(stored[name]) if name in stored else None
        if default is None or default.dtype != stored[name].dtype or default.shape.numpy() not in allowed:
            raise ModelError(f"the default of {name!r} is missing or damaged")


def _check_optimizer(model: ir.Model, name: str | None, settings: Mapping[str, Any]) -> None:
    """Makes sure that the graph's optimizer is the one that is asked for."""
    present = model.metadata_props.get(OPTIMIZER_KEY, "one of unknown kind")
    is_asked = name is not None or any(value is not None for value in settings.values())
    if is_asked and not _agrees(present, name, settings):
        raise UsageError(
            f"the step graph already has an optimizer, {present}; export it again to get another"
        )


def _agrees(present: str, name: str | None, settings: Mapping[str, Any]) -> bool:
    try:
        wanted = json.loads(present) | {key: value for key, value in settings.items() if value is not None}
        return describe_optimizer(make_optimizer(**wanted | ({"name": name} if name else {}))) == present
    except (ValueError, TypeError):
        return False
