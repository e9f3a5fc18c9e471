"""What a module does otherwise in `eval()`, as a note in its forward model.

The note is a small model. Its inputs and outputs bear the names of values in the forward model: in inference,
each output takes the place of its namesake. `torch/eval_difference.py` writes it.
"""

from __future__ import annotations

import base64
from collections.abc import Collection

import onnx
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.matching import look_through, made_by
from onnx_poolgrad.graph.names import give_provisional_name
from onnx_poolgrad.graph.nodes import all_graphs, subgraphs
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.io.preparation import prepare

_KEY = "onnx_poolgrad.eval_patch"


def write_eval_patch(model: ir.Model, patch: ir.Model) -> None:
    model.metadata_props[_KEY] = base64.b64encode(
        ir.serde.serialize_model(patch).SerializeToString()
    ).decode()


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


def apply_eval_patch(model: ir.Model) -> set[ir.Node]:
    """Returns the nodes that it adds."""
    if (patch := _patch_of(model)) is None:
        return set()
    prepare(patch, model.opset_imports[""])
    graph, values = model.graph, named_values(model.graph)
    results = {value.name or "": value for value in patch.graph.outputs}
    patch.graph.outputs[:] = [value for name, value in results.items() if name in values]
    remove_unused(patch.graph)
    patch.graph.outputs.clear()
    for source in filter(ir.Value.uses, patch.graph.inputs):
        if source.name not in values:
            raise UnsupportedError(
                f"in eval() the module reads {source.name!r}, which the model no longer has; make the "
                "change to the module itself, and export it again"
            )
        source.replace_all_uses_with(values[source.name])
    nodes = list(patch.graph)
    for part in all_graphs(patch.graph):
        for value in (output for node in part for output in node.outputs if output.name):
            give_provisional_name(value, f"eval/{value.name}")
    patch.graph.remove(nodes)
    graph.extend(nodes)
    for name, result in results.items():
        if name in values:
            _put_in_place(values[name], result, nodes)
    graph.sort()
    remove_unused(graph)
    infer_model(model)
    return {inner for node in nodes for inner in (node, *_inner_nodes(node))}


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


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for body in subgraphs(node) for inner in body.all_nodes()]


def _patch_of(model: ir.Model) -> ir.Model | None:
    if (text := model.metadata_props.get(_KEY)) is None:
        return None
    try:
        return ir.serde.deserialize_model(onnx.ModelProto.FromString(base64.b64decode(text)))
    except Exception as fault:  # the three decoders share no narrower base
        raise ModelError(f"the model's metadata entry {_KEY} is damaged") from fault
