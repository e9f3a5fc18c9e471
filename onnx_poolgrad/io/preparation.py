"""Brings a freshly read model to the state in which rules can work on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_poolgrad.errors import ModelError, UnsupportedError, UsageError
from onnx_poolgrad.graph.domains import BODY_ATTRIBUTE, CONTRIB_DOMAIN, DOMAIN, DOMAIN_VERSION, PYTHON_DOMAIN
from onnx_poolgrad.graph.nodes import (
    OpKey,
    all_graphs,
    attributes,
    describe,
    model_nodes,
    op_name,
)
from onnx_poolgrad.graph.opsets import convert_opset, has_early_batch_statistics
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.size_disagreements import settle_size_disagreements
from onnx_poolgrad.operators.registry import SCHEMAS, check_attributes
from onnx_poolgrad.runtime_probe import load_error

OLDEST_WRITTEN_OPSET = 13
_OLDEST_KEPT_OPSET = 16  # the first with an adding scatter
_UPGRADE_OPSET = 17
_OPSET_OF_EVERY_RUNTIME = 21
_OLDEST_IR, _IR_OF_EVERY_RUNTIME = 8, 10


def prepare(
    model: ir.Model,
    opset: int | None = None,
    inline: Callable[[ir.Node], bool] = lambda node: True,
    keep: Collection[OpKey] = (),
) -> None:
    """Inlines the functions that hold a node for which `inline` is true, settles the opset, and infers.

    Without `opset`, the model keeps its own unless that is too old for our rules or too new to run.
    The functions in `keep` are never inlined.
    """
    source = model.opset_imports.setdefault("", opset or _UPGRADE_OPSET)
    target = _choose_opset(source, opset)
    _drop_our_functions(model)
    _settle_ir_version(model)
    kept = {identifier for identifier in model.functions if identifier[:2] in keep}
    if kept and source != target:
        raise UnsupportedError(
            f"the function {min(kept)[1]} must stay whole, so the model cannot move to opset {target}; "
            f"it has opset {source}"
        )
    _inline(model, inline if source == target else lambda node: True, kept)
    _check_our_nodes(model)
    infer_model(model)
    if source != target or any(has_early_batch_statistics(node, source) for node in model.graph.all_nodes()):
        convert_opset(model, target)
        infer_model(model)
    settle_size_disagreements(model)


def inline_functions(model: ir.Model) -> None:
    """Those that `prepare` kept. Takes an inferred model, and leaves it inferred."""
    if model.functions:
        _inline(model, lambda node: True, set())
        infer_model(model)


def without_functions(model: ir.Model) -> None:
    """For a back end that runs our nodes itself, and no function."""
    _drop_our_functions(model)
    _inline(model, lambda node: True, set())


def is_too_new(model: ir.Model) -> bool:
    """Whether the installed onnxruntime refuses the model's opset or IR version."""
    opset = model.opset_imports.get("", _UPGRADE_OPSET)
    is_recent = opset > _OPSET_OF_EVERY_RUNTIME or model.ir_version > _IR_OF_EVERY_RUNTIME
    return is_recent and not _runtime_loads(opset, model.ir_version)


def _choose_opset(source: int, wanted: int | None) -> int:
    newest = onnx.defs.onnx_opset_version()
    if wanted is not None and not OLDEST_WRITTEN_OPSET <= wanted <= newest:
        raise UsageError(f"cannot write opset {wanted}; choose one from {OLDEST_WRITTEN_OPSET} to {newest}")
    if source > newest:
        raise ModelError(
            f"the model uses opset {source}, and the installed onnx knows {newest}; upgrade onnx"
        )
    if wanted is not None:
        return wanted
    if source < _OLDEST_KEPT_OPSET:
        return _UPGRADE_OPSET
    while source > _OPSET_OF_EVERY_RUNTIME and not _runtime_loads(source):
        source -= 1
    return source


@functools.cache
def _runtime_loads(opset: int, ir_version: int = _OLDEST_IR) -> bool:
    return load_error(onnx.helper.make_node("Identity", ["x"], ["y"]), {"": opset}, ir_version) is None


def _drop_our_functions(model: ir.Model) -> None:
    """The bodies that an earlier rewrite gave our nodes; the back end writes them anew."""
    for identifier in [key for key in model.functions if key[0] in (DOMAIN, PYTHON_DOMAIN)]:
        del model.functions[identifier]
    for node in model_nodes(model):
        if node.domain in (DOMAIN, PYTHON_DOMAIN):
            node.domain, node.overload = DOMAIN, ""
            node.attributes.pop(BODY_ATTRIBUTE, None)
    if model.opset_imports.pop(PYTHON_DOMAIN, None) is not None:
        model.opset_imports[DOMAIN] = DOMAIN_VERSION
        if not any(node.domain == CONTRIB_DOMAIN for node in model_nodes(model)):
            model.opset_imports.pop(CONTRIB_DOMAIN, None)


def _settle_ir_version(model: ir.Model) -> None:
    graphs = all_graphs(model.graph)
    if model.ir_version < 4:
        # IR 3 had to list each constant as an input; later that would make it a mere default.
        for graph in graphs:
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    values = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    if all(value.dtype is None or value.dtype <= ir.DataType.INT4 for value in values):
        model.ir_version = min(model.ir_version, _IR_OF_EVERY_RUNTIME)
    model.ir_version = max(model.ir_version, _OLDEST_IR)


def _inline(model: ir.Model, wanted: Callable[[ir.Node], bool], kept: set[ir.OperatorIdentifier]) -> None:
    bodies = {identifier: list(function.all_nodes()) for identifier, function in model.functions.items()}
    chosen = {identifier for identifier, nodes in bodies.items() if any(map(wanted, nodes))}
    while callers := {
        identifier
        for identifier, nodes in bodies.items()
        if identifier not in chosen and any(node.op_identifier() in chosen for node in nodes)
    }:
        chosen |= callers
    chosen -= kept
    if not chosen:
        return
    for identifier in chosen:
        # ONNX lets the two differ only where the body's operators mean the same in both.
        imports = model.functions[identifier].opset_imports
        imports.update(
            {domain: model.opset_imports[domain] for domain in imports.keys() & model.opset_imports}
        )
    try:
        InlinePass(lambda function: function.identifier() in chosen)(model)
    except (ValueError, ir.passes.PassError, ir.passes.PreconditionError) as fault:
        raise ModelError(f"cannot inline the model's functions: {fault.__cause__ or fault}") from fault
    for identifier in chosen & model.functions.keys():
        del model.functions[identifier]


def _check_our_nodes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN:
            continue
        if (schema := SCHEMAS.get(node.op_type)) is None:
            raise ModelError(f"{op_name(node)} is not an operator of this release; upgrade onnx-poolgrad")
        if len(node.inputs) != len(schema.inputs) or None in node.inputs:
            raise ModelError(f"{describe(node)} must have the inputs {', '.join(schema.inputs)}")
        if not 1 <= len(node.outputs) <= len(schema.outputs):
            raise ModelError(f"{describe(node)} must have the outputs {', '.join(schema.outputs)}")
        check_attributes(node.op_type, attributes(node), describe(node))
