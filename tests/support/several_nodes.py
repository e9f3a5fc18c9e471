"""One model that holds several cases of our operators side by side."""

from onnx import compose, helper


def side_by_side(cases, symbolic=False):
    """The model, its feeds and its right outputs."""
    graph, feeds, expected = helper.make_graph([], "several", [], []), {}, []
    for index, case in enumerate(cases):
        part = compose.add_prefix(case.model(symbolic), f"{index}/")
        for value in (*part.graph.input, *part.graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param += f"_{index}"
        graph.MergeFrom(part.graph)
        feeds |= {f"{index}/{name}": array for name, array in case.feeds(symbolic).items()}
        expected += case.expected(case.feeds(symbolic))
    return helper.make_model(graph, opset_imports=part.opset_import, ir_version=10), feeds, expected
