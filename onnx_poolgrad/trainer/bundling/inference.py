"""The graphs that evaluate and predict, and the inference model that follows the state file."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.data.objective import Objective
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.roles import Roles, average_name
from onnx_poolgrad.format.signature import Signature
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import attributes, dtype_of, required_inputs, tensor_of
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.inference.forward_record import forward_with_weights
from onnx_poolgrad.io.bundle_files import STATE_FILE, Entry
from onnx_poolgrad.operators.guards import checked
from onnx_poolgrad.rewrites.recognise.heads import has_many_classes
from onnx_poolgrad.runtime.sessions import forward_part
from onnx_poolgrad.trainer.bundling.graphs import LOSS, GraphWriter
from onnx_poolgrad.trainer.evaluation import add_hits

_REPLACED = "the_state_file_was_copied_in__save_it_once_from_a_trainer"


def add_inference_graphs(writer: GraphWriter, step: ir.Model) -> Entry:
    """Returns the manifest's facts."""
    scored = Objective(step, writer.roles.fed)  # Its model gets more nodes.
    scores = [scored.loss, *map(name_of, _add_accuracy(scored))]
    shipped = _shipped_slots(writer, step)
    writer.add("evaluate", forward_part(scored.model, scores, is_exact=True), shipped)

    record = forward_with_weights(step)
    infer_model(record.model)
    outputs = {
        name: name_of(value)
        for name, value in zip(record.outputs, record.model.graph.outputs, strict=False)
        if isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    }
    if outputs:
        writer.add("predict", forward_part(record.model, list(dict.fromkeys(outputs.values()))), shipped)
    slots = {
        name: LOSS if inner == writer.roles.loss else f"result:{inner}" for name, inner in outputs.items()
    }
    predictions = [{"name": name, "from": slot} for name, slot in slots.items()]
    return {"predictions": predictions, "has_model": bool(record.outputs)}


def following_model(step: ir.Model, state: Sequence[Entry], header: Entry, start: int) -> ir.Model:
    """Its trained weights are external data in the state file. So adapters stay beside their weights."""
    roles, kinds = Roles(step.graph), {entry["name"]: entry for entry in state}
    model = inference_model(step, merge=False, variables=roles.fed)
    graph, b = model.graph, Builder(model.opset_imports[""], "state")
    overridable = Signature.read(step).defaults
    tensors: dict[ir.Value, ir.ExternalTensor] = {}  # Attached last, or the builder would read them.

    def external(name: str, dtype: ir.DataType, dims: Sequence[int], first: int, end: int) -> ir.Value:
        value = ir.val(name, dtype, list(dims))
        tensors[value] = ir.ExternalTensor(
            STATE_FILE, first, end - first, dtype, shape=ir.Shape(dims), name=name
        )
        return value

    weights = []
    for name in filter(graph.initializers.__contains__, roles.fed):
        entry, old = kinds.get(average_name(name), kinds[name]), graph.initializers.pop(name)
        span = (start + offset for offset in header[entry["name"]]["data_offsets"])
        new = external(name, ir.DataType(entry["type"]), entry["dims"], *span)
        kept = [new] if name in overridable and new.dtype == old.dtype else []
        graph.inputs[:] = [y for x in graph.inputs for y in (kept if x is old else [x])]
        weights.append((old, b.cast(new, dtype_of(old))))
    # Another layout would give the model wrong weights. The header's length, which comes first, tells.
    if floats := [pair for pair in weights if dtype_of(pair[0]).is_floating_point()]:
        old, new = min(floats, key=lambda pair: tensor_of(pair[0]).size)
        length = external("state/header_length", ir.DataType.INT64, [1], 0, 8)
        guarded = checked(b, b.widened(new), [b.Abs(b.Sub(length, start - 8))], _REPLACED)
        weights = [x for x in weights if x[0] is not old]
        weights.append((old, b.cast_like(b.reshape(guarded, tensor_of(old).shape.numpy()), new)))
    for value, tensor in tensors.items():
        value.const_value = tensor
        graph.register_initializer(value)
    for old, new in weights:
        old.replace_all_uses_with(new)
    graph.insert_before(graph[0], b.nodes)
    remove_unused(graph)
    settle_names(graph)
    return model


def _shipped_slots(writer: GraphWriter, step: ir.Model) -> dict[str, str]:
    """Any averages take the places of their weights. A graph rounds those of half weights first."""
    stored, slots, casts = step.graph.initializers, {}, []
    for name in writer.roles.trained if writer.roles.averages else ():
        average, dtype = stored[average_name(name)], dtype_of(stored[name])
        slots[name] = f"state:{average.name}"
        if dtype != average.dtype:
            wide, narrow = ir.val(average.name, average.dtype), ir.val(f"{average.name}/narrow", dtype)
            casts.append(ir.node("Cast", [wide], {"to": int(dtype)}, outputs=[narrow]))
            slots[name] = f"result:{narrow.name}"
    if casts:
        inputs, outputs = [required_inputs(x, 1)[0] for x in casts], [x.outputs[0] for x in casts]
        graph = ir.Graph(
            inputs, outputs, nodes=casts, opset_imports={"": step.opset_imports[""]}, name="round"
        )
        writer.add("round", ir.Model(graph, ir_version=step.ir_version))
    return slots


def _add_accuracy(objective: Objective) -> list[ir.Value]:
    if (node := objective.class_loss) is None:
        return []
    model, (logits, labels) = objective.model, required_inputs(node, 2)
    b = Builder(model.opset_imports[""], "accuracy")
    numbers = b.cast(labels, ir.DataType.INT64)
    if has_many_classes(logits):
        is_right = b.Greater(b.cast(add_hits(model, logits, labels), ir.DataType.FLOAT), 0)
    else:
        is_right = b.Equal(b.ArgMax(b.widened(logits), axis=1, keepdims=0), numbers)
    counts = b.Not(b.Equal(numbers, attributes(node).get("ignore_index", -(2**62))))
    right, counted = (
        b.ReduceSum(b.cast(x, ir.DataType.FLOAT), keepdims=0) for x in (b.And(is_right, counts), counts)
    )
    accuracy = b.Div(right, counted)
    model.graph.extend(b.nodes)
    settle_names(model.graph)
    return [accuracy]
