"""A small model with a weight, and files of it."""

import numpy as np
import onnx

from tests.support.graphs import parse


def weighted_model(fill=1.0, size=64):
    """dx is fill / 4 everywhere."""
    model = parse(
        f"""g (float[1,1,{2 * size},{2 * size}] x) => (float[1,1,{2 * size},{2 * size}] dx, y) {{
            [pool] y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)
            [back] dx = AveragePoolGrad<kernel_shape=[2,2], strides=[2,2]>(weight)
        }}""",
        domains=(),
    )
    weight = np.full((1, 1, size, size), fill, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    return model


def save_external(model, path, location="weights.bin"):
    onnx.save(model, path, save_as_external_data=True, location=location, convert_attribute=True)
    return path


def stored_weight(path):
    """The one value that fills the weight, as onnx reads it."""
    (tensor,) = [tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "weight"]
    (value,) = np.unique(onnx.numpy_helper.to_array(tensor))
    return value


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


_INPUTS = "float[1,1,8,8] x, float[1,1,4,4] dy, bool yes"
_GRADIENT = "AveragePoolGrad<kernel_shape=[2,2], strides=[2,2]>(dy, x)"


def nested_ifs(depth):
    """dx comes from a gradient node `depth` subgraphs down."""
    model = parse(f"g ({_INPUTS}) => (float[1,1,8,8] dx) {{}}", domains=())
    graph, result = model.graph, "dx"
    for level in range(depth):
        step = parse(f"""g () => () {{ {result} = If(yes) <
            then_branch = a () => (float[1,1,8,8] a{level}) {{}},
            else_branch = b () => (float[1,1,8,8] b{level}) {{ b{level} = Identity(x) }}
        > }}""")
        graph.node.extend(step.graph.node)
        graph, result = graph.node[0].attribute[0].g, f"a{level}"
    graph.node.append(onnx.parser.parse_node(f"{result} = {_GRADIENT}"))
    return model


def call_chain(depth, calls_each=1):
    """dx comes from a gradient node `depth` function calls down."""
    text = f"g ({_INPUTS}) => (float[1,1,8,8] dx) {{ dx = local.f0(x, dy) }}"
    for level in range(depth):
        callee = _GRADIENT if level == depth - 1 else f"local.f{level + 1}(x, dy)"
        body = " ".join(f"r{number} = {callee}" for number in range(calls_each))
        text += f'<domain: "local", opset_import: ["": 17, "local": 1]> f{level} (x, dy) => (r0) {{ {body} }}'
    return parse(text, domains=["local"])
