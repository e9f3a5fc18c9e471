"""What a module does otherwise in `eval()`, as a note in its forward model.

The note is a small model. Its inputs and outputs bear the names of values in the forward model: in inference,
each output takes the place of its namesake. `torch/eval_difference.py` writes it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.format.metadata import decode_model, encode_model
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.bodies import replay
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import inner_nodes, is_used
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.io.preparation import prepare

_KEY = "onnx_poolgrad.eval_patch"


def write_eval_patch(model: ir.Model, patch: ir.Model) -> None:
    model.metadata_props[_KEY] = encode_model(patch)


def drop_eval_patch(model: ir.Model) -> None:
    model.metadata_props.pop(_KEY, None)


def read_by_eval_patch(model: ir.Model) -> list[str]:
    """The names of the values that inference may need, though training's results may not."""
    if (patch := _patch_of(model)) is None:
        return []
    values = named_values(model.graph)
    return [name for value in patch.graph.inputs if (name := value.name or "") in values]


def computes_in_eval(model: ir.Model) -> bool:
    """Whether the note has nodes of its own, which no pass over the model's graph sees."""
    return (patch := _patch_of(model)) is not None and any(node.op_type != "Identity" for node in patch.graph)


def refuse_adapters_in_eval(model: ir.Model, adapted: Collection[ir.Value]) -> None:
    """The note's nodes would read such a weight without its adapter."""
    values = named_values(model.graph)
    for name in read_by_eval_patch(model) if adapted else ():
        value = look_through(values[name], ("Cast", "Identity", "Transpose"))
        if value in adapted:
            raise UnsupportedError(
                f"the module uses {value.name!r} in eval() where training does not, so it can have no "
                "adapter; leave it out of --lora, or export the module with follow_eval=False"
            )


def named_by_eval_patch(model: ir.Model) -> list[str]:
    """The values that the note reads or replaces."""
    patch, values = _patch_of(model), named_values(model.graph)
    ports = [] if patch is None else [*patch.graph.inputs, *patch.graph.outputs]
    return [name for value in ports if (name := value.name or "") in values]


def repeat_eval_patch(model: ir.Model, names: Mapping[str | None, str]) -> None:
    """Extends the note to a second pass of the net, whose values have these other names."""
    if (patch := _patch_of(model)) is None:
        return
    graph, b = patch.graph, Builder(patch.opset_imports[""])
    inputs = [
        ir.Value(name=names[x.name], type=x.type, shape=x.shape) if x.name in names else x
        for x in graph.inputs
    ]
    for site, result in zip(list(graph.outputs), replay(b, graph, inputs), strict=True):
        if site.name in names:
            result.name = names[site.name]
            graph.outputs.append(result)
    graph.inputs[:] = dict.fromkeys([*graph.inputs, *inputs])
    graph.extend(b.nodes)
    settle_names(graph)
    write_eval_patch(model, patch)


def apply_eval_patch(model: ir.Model) -> set[ir.Node]:
    """Returns the nodes that it adds."""
    if (patch := _patch_of(model)) is None:
        return set()
    prepare(patch, model.opset_imports[""])
    graph, values = model.graph, named_values(model.graph)
    patch.graph.outputs[:] = [value for value in patch.graph.outputs if value.name in values]
    remove_unused(patch.graph)
    patch.graph.inputs[:] = list(filter(is_used, patch.graph.inputs))
    if lost := [value.name for value in patch.graph.inputs if value.name not in values]:
        raise UnsupportedError(
            f"in eval() the module reads {lost[0]!r}, which the model no longer has; make the "
            "change to the module itself, and export it again"
        )
    b = Builder(model.opset_imports[""])
    results = replay(b, patch.graph, [values[value.name or ""] for value in patch.graph.inputs])
    graph.extend(b.nodes)
    for site, result in zip(patch.graph.outputs, results, strict=True):
        _put_in_place(values[site.name or ""], result, b.nodes)
    graph.sort()
    remove_unused(graph)
    infer_model(model)
    return {inner for node in b.nodes for inner in (node, *inner_nodes(node))}


def _put_in_place(old: ir.Value, result: ir.Value, added: list[ir.Node]) -> None:
    """Both are results of Identity nodes."""
    site, last = made_by(old, "Identity"), result.producer()
    if site is None or last is None or (new := last.inputs[0]) is None:
        raise ModelError(
            f"the model was changed after export_module wrote it, at {old.name!r}; export it again"
        )
    maker = made_by(new, "Sigmoid", *traits.SOFTMAXES)
    if old.is_graph_output() and maker is not None and maker in added:
        # The loss takes scores, as in training.
        for reader, index in old.uses():
            reader.replace_input_with(index, maker.inputs[0])
    site.replace_input_with(0, new)


def _patch_of(model: ir.Model) -> ir.Model | None:
    if (text := model.metadata_props.get(_KEY)) is None:
        return None
    try:
        return decode_model(text)
    except ValueError as fault:
        raise ModelError(f"the model's metadata entry {_KEY} is damaged") from fault
