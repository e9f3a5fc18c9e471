"""One of the library's operators as a whole session, for inputs of any shape."""

from onnx import helper

from tests.support import native

DOMAIN = "onnx_poolgrad"


def session(op, feeds, outputs, threads=1, isa=None, shapes=None, **attributes):
    """`feeds` give the inputs' names and types. `shapes` declares some of their shapes."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), (shapes or {}).get(name)
        )
        for name, array in feeds.items()
    ]
    node = helper.make_node(op, list(feeds), outputs, name="node", domain=DOMAIN, **attributes)
    graph = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info(o) for o in outputs])
    imports = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]
    return native.session(helper.make_model(graph, opset_imports=imports, ir_version=8), threads, isa)


def run(op, feeds, outputs, threads=1, isa=None, **attributes):
    return native.run(session(op, feeds, outputs, threads, isa, **attributes), feeds)
