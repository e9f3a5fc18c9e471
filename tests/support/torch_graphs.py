"""Runs an encoder's graph in PyTorch, with autograd, to judge models that have no PyTorch source."""

import numpy as np
import onnx
import torch

from tests.support.sessions import run_model

_OPS = {
    "Add": torch.add,
    "Cast": lambda x, to: x,
    "Div": torch.div,
    "Erf": torch.erf,
    "MatMul": torch.matmul,
    "MatMulInteger": lambda x, w, x_zero, w_zero: (x - x_zero) @ (w - w_zero),
    "Mul": torch.mul,
    "Pow": torch.pow,
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "Reshape": lambda x, shape, **_: x.reshape(shape.long().tolist()),
    "Softmax": lambda x, axis: x.softmax(axis),
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}


def run_showing(model, feeds, op_type=None):
    """The model's outputs, and those of all its nodes of a type, or of all types."""
    shown = onnx.ModelProto.FromString(model.SerializeToString())
    inner = {name for node in model.graph.node if op_type in (None, node.op_type) for name in node.output}
    inner -= {value.name for value in model.graph.output}
    shown.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, sorted(inner)))
    return run_model(shown, feeds)


def torch_twin(model, feeds, name, quantized):
    """A stored weight as a leaf, and the model's first output as a function of it.

    `quantized` has the results of the quantisers, as one level that rounds another way changes all the rest.
    """
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    known = run_showing(model, feeds) | stored | quantized

    def fixed(value):
        return torch.tensor(known[value].astype(np.float32))

    live = {name: fixed(name).requires_grad_()}
    for node in model.graph.node:
        if node.op_type == "Shape" or live.keys().isdisjoint(node.input):
            continue
        inputs = [live[x] if x in live else fixed(x) for x in node.input]
        if node.op_type == "DynamicQuantizeLinear":
            live[node.output[1]] = fixed(node.output[1])
            steps = inputs[0] / live[node.output[1]]
            live[node.output[0]] = fixed(node.output[0]) + (steps - steps.detach())
        else:
            settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            live[node.output[0]] = _OPS[node.op_type](*inputs, **settings)
    return live[name], live[model.graph.output[0].name]
