"""Opens a step graph for training."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UsageError
from onnx_poolgrad.export.carried_state import resume_optimizer
from onnx_poolgrad.export.optimizers import OPTIMIZER_KEY, add_optimizer, describe_optimizer, make_optimizer
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.io.models import ModelSource, load_model
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM, STANDARD, for_users_net
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.runtime.opening import needs_rewrite


def open_step_graph(step: ModelSource, optimizer: str | None, settings: Mapping[str, Any]) -> ir.Model:
    """One that onnxruntime can run, with an optimizer."""
    model = load_model(step)
    if needs_rewrite(model):
        rewrite_in_place(model)
    check_trainable(model.graph)
    ensure_optimizer(model, optimizer, settings)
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
    shape = graph.outputs[0].shape
    if shape is not None and any(size != 1 for size in shape):
        raise ModelError(
            f"the graph's first output, {roles.loss!r}, is no single loss; export it with --loss"
        )


def ensure_optimizer(model: ir.Model, name: str | None, settings: Mapping[str, Any]) -> None:
    """Gives a step graph an optimizer, or makes sure that the one it has is the one asked for."""
    roles = Roles(model.graph)
    if not roles.has_optimizer:
        outputs = {name_of(value): value for value in model.graph.outputs}
        gradients = {model.graph.initializers[name]: outputs[name + GRAD_SUFFIX] for name in roles.trained}
        backend = CUSTOM if DOMAIN in model.opset_imports else STANDARD
        optimizer = make_optimizer(name or "adamw", **settings)
        add_optimizer(model, optimizer, gradients, None)
        resume_optimizer(model.graph, optimizer)
        tidy(model)
        rewrite_in_place(model, for_users_net(backend))
    elif name is not None or any(value is not None for value in settings.values()):
        present = model.metadata_props.get(OPTIMIZER_KEY, "one of unknown kind")
        if not _agrees(present, name, settings):
            raise UsageError(
                f"the step graph already has an optimizer, {present}; export it again to get another"
            )


def _agrees(present: str, name: str | None, settings: Mapping[str, Any]) -> bool:
    try:
        wanted = json.loads(present) | {key: value for key, value in settings.items() if value is not None}
        return describe_optimizer(make_optimizer(**wanted | ({"name": name} if name else {}))) == present
    except (ValueError, TypeError):
        return False
