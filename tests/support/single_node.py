"""Any one node as a model, run on the reference evaluator or on stock onnxruntime."""

import numpy as np
from onnx import helper

from onnx_poolgrad import reference
from tests.support.sessions import open_session


def declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def model_of(nodes, feeds, outputs, opset=21, functions=(), **graph_fields):
    """The inputs are declared as the feeds are; an output given by name alone has no declared type."""
    outputs = [helper.make_empty_tensor_value_info(o) if isinstance(o, str) else o for o in outputs]
    inputs = [declare(name, array) for name, array in feeds.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, **graph_fields)
    domains = sorted({part.domain for part in (*nodes, *functions)} - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)


def node_model(op, inputs, outputs=1, opset=21, **attributes):
    """The model and its feeds. `op` is "Type" or "domain::Type"; an input of None is left out."""
    domain, _, op_type = op.rpartition("::")
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    results = [f"out{index}" for index in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    return model_of([node], feeds, results, opset), feeds


def on_reference(op, inputs, outputs=1, opset=21, **attributes):
    model, feeds = node_model(op, inputs, outputs, opset, **attributes)
    return reference.evaluator(model).run(None, feeds)


def on_onnxruntime(op, inputs, outputs=1, opset=21, **attributes):
    model, feeds = node_model(op, inputs, outputs, opset, **attributes)
    return open_session(model, library=False).run(None, feeds)
