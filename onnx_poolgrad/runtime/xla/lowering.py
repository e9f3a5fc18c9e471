"""The back end: it brings a graph of any target down to the operators in XLA's table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import quietly
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.precision import precision_in
from onnx_poolgrad.graph import tidying
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement, Rule, forms_of, without_collection
from onnx_poolgrad.graph.facts import Fact, input_fact, listed_dims
from onnx_poolgrad.graph.known_values import LARGEST_TRACKED, constant, constant_list
from onnx_poolgrad.graph.loops import is_loop
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, inner_nodes, is_used, op_key, required_inputs, tensor_of
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES, like
from onnx_poolgrad.io.preparation import OLDEST_WRITTEN_OPSET, prepare, without_functions
from onnx_poolgrad.operators.draws import DRAWS
from onnx_poolgrad.operators.quantized_product import dequantized
from onnx_poolgrad.rewrites.backends import passes
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation
from onnx_poolgrad.rewrites.lower.devices.placement import is_static
from onnx_poolgrad.rewrites.memory.narrowing import widen_kept
from onnx_poolgrad.runtime.xla.forms import form_of
from onnx_poolgrad.runtime.xla.maxima import compute_rivals_once, find_winners_surely
from onnx_poolgrad.runtime.xla.ops import TABLE
from onnx_poolgrad.runtime.xla.ops.table import DependsOnData
from onnx_poolgrad.runtime.xla.packing import pack_statistics, pack_updates
from onnx_poolgrad.runtime.xla.rounding import round_gradients
from onnx_poolgrad.runtime.xla.waiting import hold_back_copies

REFUSAL = "XLA cannot run"
RUN_NUMBER = "xla/run"

_READ_BY_NAME = {
    *("auto_pad", "ceil_mode", "count_include_pad", "dilations", "group", "kernel_shape", "pads", "strides"),
    *("output_padding", "output_shape", "transA", "transB", "num_scan_inputs"),
    *(f"scan_{side}_{key}" for side in ("input", "output") for key in ("axes", "directions")),
    *(f"value{kind}" for kind in ("", "_float", "_floats", "_int", "_ints")),
}
"""The attributes that ONNX's operators look up, if their functions take any."""

SHAPE_RULES[DOMAIN, "After"] = like(0)
SHAPE_RULES[DOMAIN, "Uniform"] = lambda node: [Fact(ir.DataType.FLOAT, listed_dims(node.inputs[0]))]
SHAPE_RULES[DOMAIN, "Check"] = lambda node: [Fact(input_fact(node, 0).dtype, [1])]


def _is_listed(node: ir.Node) -> bool:
    return op_key(node) in TABLE


def _guard(b: Builder, node: ir.Node) -> Replacement | None:
    """`operators/guards.py` fails a run by a shape that depends on the data."""
    expansion = made_by(node.inputs[0], "Expand")
    if expansion is None or constant_list(node.inputs[1]) != [1] or constant(expansion.inputs[1]) is not None:
        return None
    if (one := constant(expansion.inputs[0])) is None or one.size != 1:
        return None
    complaint = (node.name or "").rpartition("/")[0].rpartition("/")[2].replace("_", " ")
    return b.op("Check", *expansion.inputs, domain=DOMAIN, complaint=complaint or "a shape does not fit")


def _is_ranked(node: ir.Node) -> bool:
    return all(x is None or (x.type is not None and x.shape is not None) for x in node.inputs)


def _quantized_product(b: Builder, node: ir.Node) -> Replacement | None:
    """The levels wait for X, or XLA would unpack each layer once and keep it for the backward pass."""
    if not _is_ranked(node):
        return None
    (x, levels, addend, *others), given = required_inputs(node, 6), attributes(node)
    w = dequantized(b, [b.op("After", levels, x, domain=DOMAIN), *others], given)
    return b.op("MatrixProduct", x, w, addend, domain=DOMAIN, transposed=given.get("transposed", 0))


def _has_strings(node: ir.Node) -> bool:
    return any(x is not None and x.dtype == ir.DataType.STRING for x in (*node.inputs, *node.outputs))


def _unlisted_form(node: ir.Node) -> Rule | None:
    """Many forms of ONNX's own operators need sizes. With open ones they wait for `form_for`."""
    if _is_listed(node) or _has_strings(node) or any(x and x.type is None for x in node.inputs):
        return None
    is_ready = (
        is_static(*node.inputs) or (_is_ranked(node) and node.domain) or node.op_type in (*DRAWS, "CastLike")
    )
    return form_of(node) if is_ready else None


def read(job: Compilation) -> None:
    if job.model.opset_imports.get("", 0) < OLDEST_WRITTEN_OPSET:
        prepare(job.model)
    without_functions(job.model)
    if any(_is_large(node) for node in job.graph):  # The runner holds only initializers as buffers.
        LiftConstantsToInitializersPass(size_limit=LARGEST_TRACKED + 1)(job.model)


def _is_large(node: ir.Node) -> bool:
    return node.op_type == "Constant" and getattr(attributes(node).get("value"), "size", 0) > LARGEST_TRACKED


def infer(job: Compilation) -> None:
    infer_model(job.model)


def keep_as_computed(job: Compilation) -> None:
    """In mixed precision the products give bfloat16 themselves."""
    widen_kept(job.graph, job.opset, ())


def hold_back(job: Compilation) -> None:
    hold_back_copies(job.graph, job.opset)


def round_early(job: Compilation) -> None:
    if precision_in(job.model.metadata_props) == "mixed":
        round_gradients(job.graph)


def pack(job: Compilation) -> None:
    pack_updates(job.graph)
    pack_statistics(job.graph)


def hold_as_bytes(job: Compilation) -> None:
    """JAX would give each item of 4 bits a byte, and a compiled program would not take those."""
    graph = job.graph
    for value in [x for x in graph.initializers.values() if not x.is_graph_input()]:
        if (tensor := tensor_of(value)).dtype.is_string() or tensor.dtype.bitwidth >= 8:
            continue
        data = ir.tensor(np.frombuffer(tensor.tobytes(), np.uint8))
        graph.register_initializer(packed := ir.val(f"{value.name}/bytes", const_value=data))
        node = ir.node(
            "Unpacked",
            [packed],
            {"to": int(tensor.dtype), "shape": list(tensor.shape.numpy())},
            domain=DOMAIN,
        )
        value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)
        graph.insert_before(graph[0], node)
        del graph.initializers[name_of(value)]


def _obstacle(node: ir.Node) -> str | None:
    if _has_strings(node):
        return "XLA has no strings"
    if (op := TABLE.get(op_key(node))) is None:
        is_unsized = op_key(node) in (("", "NonMaxSuppression"), ("", "Unique"))
        has_form = node.domain == DOMAIN or form_of(node) is not None
        return None if has_form else str(DependsOnData()) if is_unsized else "it has no form there"
    if node.domain and op.takes_any_attribute:  # Their records have checked them.
        return None
    unknown = node.attributes.keys() - op.parameters - (_READ_BY_NAME if op.takes_any_attribute else set())
    return f"its attribute {min(unknown)!r} is unknown" if unknown else None


def refuse_unlisted(job: Compilation) -> None:
    tidying.remove_unused(job.graph)
    for node in job.graph.all_nodes():
        if reason := _obstacle(node):
            job.refusals.add(node, reason)
        elif is_loop(node) and any(inner.op_type == "Uniform" for inner in inner_nodes(node)):
            job.refusals.add(node, "its body draws random numbers")
    job.refusals.raise_any(f"{REFUSAL} the graph")


def take_draws_as_input(job: Compilation) -> None:
    """A program has no state, so the runner counts its runs."""
    if nodes := [node for node in job.graph.all_nodes() if op_key(node) == (DOMAIN, "Uniform")]:
        job.graph.inputs.append(run := ir.val(RUN_NUMBER, ir.DataType.UINT32, []))
        for number, node in enumerate(nodes):
            node.resize_inputs(2)
            node.replace_input_with(1, run)
            node.attributes.add(ir.AttrInt64("number", number))


XLA = Backend(
    "xla",
    reading=(),
    passes=(
        read,
        infer,
        keep_as_computed,
        hold_back,
        passes.lower,
        round_early,
        pack,
        refuse_unlisted,
        find_winners_surely,
        compute_rivals_once,
        hold_as_bytes,
        take_draws_as_input,
    ),
    forms=(
        forms_of(Reshape=_guard),
        forms_of(DOMAIN, QuantizedProduct=_quantized_product),
        _unlisted_form,
    ),
    engine=Engine("xla", "xla", kernels={op: frozenset(ir.DataType) for domain, op in TABLE if not domain}),
    runs=lambda node: _is_listed(node) or node.op_type == "QuantizedProduct" or not _is_ranked(node),
    compiles_graphs=True,
)


@without_collection()
def lower(model: ir.Model) -> None:
    with quietly():  # Export gave the warnings.
        Compilation(model, XLA).run(XLA.passes)


def form_for(node: ir.Node, inputs: Sequence[ir.Value | None], opset: int) -> tuple[ir.Graph, list[int]]:
    """The node in the table's operators for inputs of static shapes, and the places of those it takes."""
    b, fed = Builder(opset), [index for index, x in enumerate(inputs) if x and x.const_value is None]
    operands = [b.constant(x.const_value.numpy()) if x and x.const_value is not None else x for x in inputs]
    outputs = [ir.Value(name=y.name, type=y.type) for y in node.outputs]
    copy = ir.Node(
        node.domain, node.op_type, operands, node.attributes.values(), outputs=outputs, name=node.name
    )
    used = [new for new, old in zip(outputs, node.outputs, strict=True) if is_used(old)]
    graph = ir.Graph(
        [x for index, x in enumerate(inputs) if x and index in fed],
        used,
        nodes=[*b.nodes, copy],
        opset_imports={"": opset},
    )
    with quietly():
        Compilation(ir.Model(graph, ir_version=onnx.IR_VERSION), XLA).run(
            [infer, passes.lower, refuse_unlisted]
        )
    if copy.graph is graph:
        raise DependsOnData
    return graph, fed
