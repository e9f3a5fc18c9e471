"""The table of traits, against ONNX's schemas and against runs of ONNX's own evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnx_poolgrad.graph import traits

SCHEMAS = {
    schema.name: onnx.defs.get_schema(schema.name)
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain
}
ONLY_IN_LATER_ONNX = {"Expm1", "Log1p"}
ONLY_IN_ONNXRUNTIME = {"SimplifiedLayerNormalization"}

X = np.arange(1, 33, dtype=np.float32).reshape(1, 4, 2, 4)
MOVES = {
    "DepthToSpace": ([], {"blocksize": 2}),
    "Expand": ([[3, 1, 1, 1]], {}),
    "Gather": ([[3, 0, 0]], {"axis": 1}),
    "GatherElements": ([[[[[3, 0]]]]], {"axis": 3}),
    "GatherND": ([[[0, 2]]], {}),
    "Reshape": ([[8, 4]], {}),
    "Slice": ([[1], [3], [1]], {}),
    "SpaceToDepth": ([], {"blocksize": 2}),
    "Split": ([[4]], {"axis": 1}),
    "Tile": ([[1, 2, 1, 1]], {}),
    "Unsqueeze": ([[1]], {}),
}


def run(op_type, *inputs, **attributes):
    feeds = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs)}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, list(feeds), ["y"], **attributes)],
        "one node",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info("y")],
    )
    return ReferenceEvaluator(onnx.helper.make_model(graph)).run(None, feeds)[0]


def known(names):
    return sorted(names & SCHEMAS.keys())


def drawn(op_type, shapes):
    """Inputs of the first type that each may have, in the range where the operator is finite."""
    schema, random, arrays = SCHEMAS[op_type], np.random.default_rng(0), []
    for index, shape in enumerate(shapes):
        types = schema.inputs[min(index, len(schema.inputs) - 1)].types
        if "tensor(float)" in types:
            arrays.append(random.uniform(0.1, 0.9, shape).astype(np.float32) + (op_type == "Acosh"))
        elif "tensor(uint8)" in types:
            arrays.append(random.integers(0, 4, shape, np.uint8))
        else:
            arrays.append(random.random(shape) < 0.5)
    return arrays


def test_every_name_is_an_operator():
    names = set().union(*(value for name, value in vars(traits).items() if name.isupper()))
    assert names - SCHEMAS.keys() <= ONLY_IN_LATER_ONNX | ONLY_IN_ONNXRUNTIME


@pytest.mark.parametrize("op_type", known(traits.ELEMENTWISE))
def test_an_element_wise_result_is_that_of_each_item_alone(op_type):
    if op_type in traits.BROADCASTING:
        shapes = [(2, 3), (3,), (2, 1)][: max(2, SCHEMAS[op_type].min_input)]
    else:
        shapes = [(2, 3), *[()] * (SCHEMAS[op_type].max_input - 1)]
    assert op_type not in traits.UNARY or len(shapes) == 1
    given = {"BitShift": {"direction": "LEFT"}, "Cast": {"to": 11}, "Mod": {"fmod": 1}}.get(op_type, {})
    inputs = drawn(op_type, shapes)
    whole = run(op_type, *inputs, **given)
    assert whole.shape == (2, 3)
    for place in np.ndindex(2, 3):
        items = [np.broadcast_to(x, (2, 3))[place].reshape(1) if x.ndim else x for x in inputs]
        np.testing.assert_allclose(run(op_type, *items, **given), whole[place], rtol=1e-6)


@pytest.mark.parametrize("op_type", known(traits.MOVING))
def test_what_a_moving_operator_does_to_the_items(op_type):
    others, given = MOVES.get(op_type, ([], {}))
    items = run(op_type, X, *others, **given).ravel().tolist()
    assert items
    assert set(items) <= set(X.flat)
    assert (items == list(X.flat)) == (op_type in traits.VIEWS) or op_type == "Split"
    assert (sorted(items) == list(X.flat)) == (op_type in traits.REARRANGING) or op_type == "Split"
    assert (len(items) > X.size) == (op_type in traits.REPEATING)


@pytest.mark.parametrize("op_type", known(traits.SHAPE_ONLY))
def test_the_items_do_not_matter_to_an_operator_that_reads_the_shape(op_type):
    np.testing.assert_array_equal(run(op_type, X), run(op_type, X * np.nan))


@pytest.mark.parametrize("op_type", known(traits.PRODUCTS))
def test_a_product_is_linear_in_both_factors(op_type):
    x, w = drawn(op_type, [(2, 2, 3) if op_type in traits.CONVOLUTIONS else (2, 2)] * 2)
    np.testing.assert_allclose(run(op_type, 2 * x, -3 * w), -6 * run(op_type, x, w), rtol=1e-5)


@pytest.mark.parametrize(
    ("trait", "has_it"),
    [
        (traits.RANDOM | {"Dropout"}, lambda schema: "seed" in schema.attributes),
        (traits.REDUCTIONS, lambda schema: "noop_with_empty_axes" in schema.attributes),
        (traits.RECURRENT, lambda schema: "hidden_size" in schema.attributes),
        (traits.WINDOWED_POOLS, lambda schema: "ceil_mode" in schema.attributes),
        (traits.GLOBAL_POOLS, lambda schema: schema.name.startswith("Global")),
        (traits.NORMS - ONLY_IN_ONNXRUNTIME, lambda s: "epsilon" in s.attributes and s.min_input > 1),
        (traits.LAYER_NORMS - ONLY_IN_ONNXRUNTIME, lambda s: {"axis", "epsilon"} <= s.attributes.keys()),
        (traits.CLASS_LOSSES, lambda schema: "ignore_index" in schema.attributes),
    ],
)
def test_a_trait_that_the_schemas_show_has_all_its_operators(trait, has_it):
    assert trait == {name for name, schema in SCHEMAS.items() if has_it(schema)}
