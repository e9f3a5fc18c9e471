"""Exports a module through PyTorch's dynamo exporter, and keeps what that drops and training needs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.overrides import TorchFunctionMode

from onnx_poolgrad.autodiff.training_modes import restore_training_modes
from onnx_poolgrad.errors import UnsupportedError, some_names, warn
from onnx_poolgrad.graph.pytorch_calls import FROZEN_KEY, STACK_KEY
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.model_io import load_model
from onnx_poolgrad.torch.recurrent import WholeRecurrentLayers
from onnx_poolgrad.torch.translations import build_table

_ATEN = torch.ops.aten
_TRANSPOSES = (_ATEN.transpose.int, _ATEN.permute.default)
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_TRUE_TO_THE_FORWARD = {"CheckpointFunctionBackward", "CondAutogradOpBackward"}


def export_model(module: torch.nn.Module, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> ir.Model:
    settings = dict(options)
    keywords = settings.pop("kwargs", None) or {}
    table = build_table() | dict(settings.pop("custom_translation_table", None) or {})
    _warn_of_own_backwards(module, arguments, keywords)
    wants_any_batch = "dynamic_shapes" not in settings
    if wants_any_batch:
        arguments, keywords, settings["dynamic_shapes"] = _with_open_batch(arguments, keywords)
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            program = _traced(module, arguments, keywords, settings["dynamic_shapes"])
            exported = torch.onnx.export(
                program, optimize=False, verbose=False, custom_translation_table=table, **settings
            )
        assert exported is not None
        model = load_model(exported.model_proto)
    except Exception as fault:  # tracing runs the user's code, and PyTorch's errors share no narrower base
        cause: BaseException = fault
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__  # The outer ones only say how to report it.
        raise UnsupportedError("PyTorch cannot export the module:", *str(cause).splitlines()[:20]) from fault

    _name_parameters(model.graph, module)
    if wants_any_batch:
        _name_batch(model.graph, program)
    mutated = (
        program.run_decompositions({}).graph_signature.buffers_to_mutate.values()
        if _has_others(module)
        else ()
    )
    if lost := [name for name in mutated if not name.endswith(_BATCH_NORM_BUFFERS)]:
        warn(
            f"the module changes {some_names(lost)} as it runs; in training they will keep their present "
            "values"
        )
    for node in model.graph.all_nodes():
        node.metadata_props.pop(STACK_KEY, None)  # It holds the user's paths.
    infer_model(model)
    restore_training_modes(model)
    tidy(model)
    return model


class _DataAsDetach(TorchFunctionMode):
    """Tracing loses a tensor that is read through `.data`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_data = function == torch.Tensor.data.__get__ and args[0].grad_fn is not None  # type: ignore[attr-defined]
        return args[0].detach() if is_data else function(*args, **(kwargs or {}))


def _traced(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], shapes: Any
) -> torch.export.ExportedProgram:
    """With a `detach()` on each result of a `torch.no_grad()` block, which the file can then show."""
    shapes = torch.utils._pytree.tree_map_only(str, lambda name: torch.export.Dim.AUTO, shapes)
    with _DataAsDetach(), WholeRecurrentLayers():
        program = torch.export.export(module, arguments, keywords, dynamic_shapes=shapes, strict=False)
    for part in program.graph_module.modules():
        if not isinstance(part, torch.fx.GraphModule):
            continue
        for node in list(part.graph.nodes):
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                for result in [user for user in node.users if isinstance(user.meta.get("val"), torch.Tensor)]:
                    _detach_after(part.graph, result)
            elif node.target is _ATEN.contiguous.default and node.all_input_nodes[0].target in _TRANSPOSES:
                # After attention with a trained bias, the exporter would drop the copy and then miss it.
                node.target = _ATEN.clone.default
                node.kwargs = {"memory_format": torch.contiguous_format, **node.kwargs}
        part.recompile()
    for spec, result in zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    ):
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return program


def _detach_after(graph: torch.fx.Graph, result: torch.fx.Node) -> None:
    with graph.inserting_after(result):
        detached = graph.call_function(_ATEN.detach.default, (result,))
    detached.meta.update(result.meta)
    result.replace_all_uses_with(detached, lambda user: user is not detached)


def _with_open_batch(
    arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], torch.export.ShapesCollection]:
    """PyTorch fixes any size that is 1 in the example, so a batch of one is doubled."""
    tree = torch.utils._pytree
    tensors = [x for x in tree.tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor) and x.ndim]
    if all(len(x) == 1 for x in tensors):
        arguments, keywords = tree.tree_map_only(
            torch.Tensor, lambda x: torch.cat([x, x]) if x.ndim else x, (arguments, keywords)
        )
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x in tree.tree_leaves((arguments, keywords)):
        if isinstance(x, torch.Tensor) and x.ndim:
            shapes[x] = {0: torch.export.Dim.AUTO}
    return arguments, keywords, shapes


def _name_batch(graph: ir.Graph, program: torch.export.ExportedProgram) -> None:
    first = next((value for value in graph.inputs if value.shape), None)
    if first is None or first.shape is None:
        return
    examples = (
        node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    )
    size, symbol = (
        next(x.shape[0] for x in examples if isinstance(x, torch.Tensor) and x.ndim),
        first.shape[0],
    )
    name: int | str = int(size) if is_concrete_int(size) else "batch"
    if name != "batch":
        warn(f"the module's code fixes the batch size at {name}")
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None and symbol in value.shape:
            value.shape = ir.Shape([name if dim == symbol else dim for dim in value.shape])


def _name_parameters(graph: ir.Graph, module: torch.nn.Module) -> None:
    """A tied parameter gets the name that `named_parameters` gives it, and a frozen one a mark."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    for alias, parameter in module.named_parameters(remove_duplicate=False):
        if (value := graph.initializers.get(alias)) is not None and names[
            parameter
        ] not in graph.initializers:
            value.name = names[parameter]
    for parameter, name in names.items():
        if not parameter.requires_grad and name in graph.initializers:
            graph.initializers[name].metadata_props[FROZEN_KEY] = "1"
    if unused := [
        name
        for parameter, name in names.items()
        if parameter.requires_grad and name not in graph.initializers
    ]:
        warn(f"the module's outputs do not depend on {some_names(unused)}, which the model leaves out")


def _warn_of_own_backwards(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> None:
    """Runs the module on copies of its buffers, and looks through the backward graph that PyTorch records."""
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        results = torch.func.functional_call(module, buffers, arguments, keywords)
    leaves = torch.utils._pytree.tree_leaves(results)
    pending = [x.grad_fn for x in leaves if isinstance(x, torch.Tensor) and x.grad_fn is not None]
    seen = set(pending)
    for step in pending:
        pending += (earlier := {other for other, _ in step.next_functions if other is not None} - seen)
        seen |= earlier
    custom = {
        type(step).__name__ for step in seen if isinstance(step, torch.autograd.function.BackwardCFunction)
    }
    if names := sorted(name.removesuffix("Backward") for name in custom - _TRUE_TO_THE_FORWARD):
        warn(
            f"ONNX cannot hold the own backward of {some_names(names)}; the gradient will be that of the "
            "forward code"
        )


def _has_others(module: torch.nn.Module) -> bool:
    return any(not name.endswith(_BATCH_NORM_BUFFERS) for name, _ in module.named_buffers())
