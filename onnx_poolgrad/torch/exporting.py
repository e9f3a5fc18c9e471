"""Exports a module through PyTorch's dynamo exporter, and keeps what that drops and training needs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnx_poolgrad.autodiff.exporter_faults import mend_exporter_faults
from onnx_poolgrad.autodiff.running_statistics import other_changed_buffers, tracked_instance_statistics
from onnx_poolgrad.autodiff.training_modes import restore_training_modes
from onnx_poolgrad.errors import UnsupportedError, some_names, warn
from onnx_poolgrad.graph.pytorch_calls import FROZEN_KEY, SIGNATURE_KEY, STACK_KEY, signature_targets
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused, tidy
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.torch import probing
from onnx_poolgrad.torch.eval_difference import note_eval_difference
from onnx_poolgrad.torch.recurrent import as_onnx_layers
from onnx_poolgrad.torch.translations import build_table

_ATEN = torch.ops.aten
_TRANSPOSES = (_ATEN.transpose.int, _ATEN.permute.default)


def export_model(
    module: torch.nn.Module,
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
    follow_eval: bool,
    plain_gradients: bool,
) -> ir.Model:
    settings = dict(options)
    keywords = settings.pop("kwargs", None) or {}
    settings["custom_translation_table"] = build_table() | dict(
        settings.get("custom_translation_table") or {}
    )
    probing.refuse_cumulative_averages(module)
    backwards = [] if plain_gradients else probing.own_backwards(module, (arguments, keywords))
    wants_any_batch = "dynamic_shapes" not in settings
    if wants_any_batch:
        arguments, keywords, settings["dynamic_shapes"] = _with_open_batch(arguments, keywords)
    example = arguments, keywords
    with _explained("PyTorch cannot export the module:"):
        model, program = _exported(module, example, settings)
    if backwards:
        probing.refuse_other_gradients(module, program.module(), example, backwards)
    _warn_of_unused(model.graph, module)
    if wants_any_batch:
        _name_batch(model.graph, program)
    _make_trainable(model)
    statistics = _add_instance_statistics(model.graph, module)
    read = set(model.graph.initializers)
    if follow_eval:
        read |= _follow_eval(model, module, example, settings)
    _settle_changed_buffers(model.graph, read)
    for node in model.graph.all_nodes():
        node.metadata_props.pop(STACK_KEY, None)  # It holds the user's paths.
    tidy(model, spared=statistics)
    return model


@contextlib.contextmanager
def _explained(heading: str) -> Iterator[None]:
    try:
        yield
    except Exception as fault:  # tracing runs the user's code, and PyTorch's errors share no narrower base
        cause: BaseException = fault
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__  # The outer ones only say how to report it.
        raise UnsupportedError(heading, *str(cause).splitlines()[:20]) from fault


def _exported(
    module: torch.nn.Module, example: probing.Example, settings: Mapping[str, Any]
) -> tuple[ir.Model, torch.export.ExportedProgram]:
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        program = _traced(module, *example, settings["dynamic_shapes"])
        exported = torch.onnx.export(program, optimize=False, verbose=False, **settings)
    assert exported is not None
    model = load_model(exported.model_proto)
    _name_parameters(model.graph, module)
    return model, program


def _make_trainable(model: ir.Model) -> None:
    infer_model(model)
    mend_exporter_faults(model)
    restore_training_modes(model)
    remove_unused(model.graph)


def _follow_eval(
    model: ir.Model, module: torch.nn.Module, example: probing.Example, settings: Mapping[str, Any]
) -> set[str]:
    """Notes what the module does otherwise in `eval()`. Returns the stored tensors that it then reads."""
    try:
        with _explained("PyTorch cannot export the module in eval(); follow_eval=False does without that:"):
            if not probing.needs_eval_trace(module, example):
                return set()
            with probing.in_eval(module) as evaluating:
                other, _ = _exported(evaluating, example, {**settings, "output_names": None})
    except UnsupportedError:
        if all(value.shape == [] for value in model.graph.outputs):  # It gives only losses.
            return set()
        raise
    _make_trainable(other)
    read = set(other.graph.initializers)
    note_eval_difference(model, other)
    return read


def _add_instance_statistics(graph: ir.Graph, module: torch.nn.Module) -> list[ir.Value]:
    """No node reads them, but an InstanceNorm's note names them."""
    names = signature_targets(graph, "BUFFER")
    needed = dict.fromkeys(name for node in graph for name in tracked_instance_statistics(node, names))
    for name in (name for name in needed if name not in graph.initializers):
        tensor = ir.tensor(module.get_buffer(name).detach().clone(), name=name)
        graph.register_initializer(ir.val(name, const_value=tensor))
    return [graph.initializers[name] for name in needed]


def _settle_changed_buffers(graph: ir.Graph, read: Collection[str]) -> None:
    """One on which no result depends, such as a count of calls, is of no matter."""
    changed = other_changed_buffers(graph)
    if lost := [name for name in changed if name in read]:
        raise UnsupportedError(
            f"the module changes {some_names(lost)} as it runs, and ONNX would keep the present values; put "
            "that layer in eval()"
        )
    lines = graph.metadata_props.get(SIGNATURE_KEY, "").splitlines(keepends=True)
    kept = (line for line in lines if not any(f"BUFFER_MUTATION target={name!r}" in line for name in changed))
    graph.metadata_props[SIGNATURE_KEY] = "".join(kept)


class _Substitutes(TorchFunctionMode):
    """Replaces the calls that tracing or the exporter gets wrong."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__get__ and args[0].grad_fn is not None:  # type: ignore[attr-defined]
            return args[0].detach()  # Tracing loses a tensor that is read through `.data`.
        if not kwargs and (results := as_onnx_layers(function, args)) is not None:
            return results
        return (_rrelu if function is functional.rrelu else function)(*args, **(kwargs or {}))


def _rrelu(x: torch.Tensor, lower: float, upper: float, training: bool, inplace: bool) -> torch.Tensor:
    """The exporter has no translation for it."""
    if not training:
        return functional.leaky_relu(x, (lower + upper) / 2, inplace)
    y = x * torch.where(x > 0, 1, lower + (upper - lower) * torch.rand_like(x))
    return x.copy_(y) if inplace else y


def _traced(
    module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], shapes: Any
) -> torch.export.ExportedProgram:
    """With a `detach()` on each result of a `torch.no_grad()` block, which the file can then show."""
    shapes = torch.utils._pytree.tree_map_only(str, lambda name: torch.export.Dim.AUTO, shapes)
    with _Substitutes():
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
        if alias in graph.initializers and names[parameter] not in graph.initializers:
            graph.initializers[alias].name = names[parameter]
    for parameter, name in names.items():
        if name in graph.initializers:
            graph.initializers[name].metadata_props[FROZEN_KEY] = "0" if parameter.requires_grad else "1"


def _warn_of_unused(graph: ir.Graph, module: torch.nn.Module) -> None:
    if unused := [
        name
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and name not in graph.initializers
    ]:
        warn(f"the module's outputs do not depend on {some_names(unused)}, which the model leaves out")
