"""Small models made from nodes or from ONNX's text form."""

import collections

import numpy as np
import onnx
from onnx import helper

MICROSOFT = "com.microsoft"


def model_of(nodes, feeds, outputs, constants=None, symbolic=(), opset=17):
    """Inputs are declared from `feeds`; those named in `symbolic` keep only their rank."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"{name}_{axis}" for axis in range(array.ndim)] if name in symbolic else array.shape,
        )
        for name, array in feeds.items()
    ]
    stored = [
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()
    ]
    graph = helper.make_graph(
        nodes, "case", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], stored
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def parse(text, opset=17, domains=(MICROSOFT,)):
    imports = "".join(f', "{domain}": 1' for domain in domains)
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]>\n{text}')


def operators(model):
    """How often each occurs, also as an activation among an Elementwise node's steps."""
    programs = (
        item.s.decode() for node in model.graph.node for item in node.attribute if item.name == "steps"
    )
    fused = [word.partition(":")[0] for program in programs for word in program.split() if ":" in word]
    return collections.Counter([*(node.op_type for node in model.graph.node), *fused])
