"""Helpers for blocks. Scripts import some of them, despite the module's name."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx

from onnx_poolgrad.graph.known_values import LARGEST_TRACKED
from onnx_poolgrad.ort_training.errors import ApiError, NotFoundError

_numbers = itertools.count(1)


def names_of(given: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ApiError(f"expected the names of tensors, got {given!r}")
    return names


def generate_graph_name(token: str) -> str:
    """Scripts find a block's weights by this pattern."""
    return f"onnx::{token}::{next(_numbers)}"


def add_node(model: onnx.ModelProto, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
    output = generate_graph_name(f"{op_type.lower()}_output")
    model.graph.node.append(
        onnx.helper.make_node(
            op_type, inputs, [output], generate_graph_name(op_type), domain=domain, **attributes
        )
    )
    if domain and all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 2 if domain == "ai.onnx.ml" else 1))
    return output


def add_tensor(model: onnx.ModelProto, stem: str, data: Any) -> str:
    """A float32 initializer."""
    tensor = onnx.numpy_helper.from_array(np.asarray(data, np.float32), generate_graph_name(stem))
    model.graph.initializer.append(tensor)
    return tensor.name


def description(model: onnx.ModelProto, name: str) -> onnx.ValueInfoProto:
    """A copy of a tensor's type and shape."""

    def candidates() -> Iterator[onnx.ValueInfoProto]:
        yield from (*model.graph.input, *model.graph.output)
        yield from onnx.shape_inference.infer_shapes(_without_weights(model)).graph.value_info

    complaint = f"the model has no tensor {name!r}, or does not tell its type"
    return copy.deepcopy(_named(candidates(), name, complaint))


def node_arg_exists(model: onnx.ModelProto, node_arg_name: str) -> bool:
    given = {value.name for value in model.graph.input} | {tensor.name for tensor in model.graph.initializer}
    return node_arg_name in given or any(node_arg_name in node.output for node in model.graph.node)


def get_input_from_input_name(onnx_model: onnx.ModelProto, input_name: str) -> onnx.ValueInfoProto:
    return _named(onnx_model.graph.input, input_name, f"the model has no input {input_name!r}")


def get_output_from_output_name(onnx_model: onnx.ModelProto, output_name: str) -> onnx.ValueInfoProto:
    return _named(onnx_model.graph.output, output_name, f"the model has no output {output_name!r}")


def register_graph_outputs(model: onnx.ModelProto, output_names: str | Iterable[str]) -> None:
    """Makes these the model's only outputs."""
    outputs = [description(model, name) for name in names_of(output_names)]
    del model.graph.output[:]
    model.graph.output.extend(outputs)


def _named(values: Iterable[onnx.ValueInfoProto], name: str, complaint: str) -> onnx.ValueInfoProto:
    if (found := next((value for value in values if value.name == name), None)) is None:
        raise NotFoundError(complaint)
    return found


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inference would make several copies of them."""
    graph, stored = model.graph, []
    for tensor in graph.initializer:
        outline = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        stored.append(outline if math.prod(tensor.dims) > LARGEST_TRACKED else tensor)
    light = onnx.helper.make_graph(
        graph.node, graph.name, graph.input, graph.output, stored, value_info=graph.value_info
    )
    return onnx.helper.make_model(
        light, opset_imports=model.opset_import, functions=model.functions, ir_version=model.ir_version
    )
