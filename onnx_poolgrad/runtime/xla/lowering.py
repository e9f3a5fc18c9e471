"""The back end: it brings a graph of any target down to the operators in XLA's table."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.engines import Engine
from onnx_poolgrad.errors import quietly
from onnx_poolgrad.graph import tidying
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Replacement, Rule, forms_of, without_collection
from onnx_poolgrad.graph.facts import Fact, input_fact
from onnx_poolgrad.graph.known_values import constant, constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import attributes, op_key, required_inputs
from onnx_poolgrad.graph.opsets import has_definition, spell_out
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES, like
from onnx_poolgrad.operators.convolution.substitutes import conv_transpose_as_conv
from onnx_poolgrad.operators.quantized_product import dequantized
from onnx_poolgrad.rewrites.backends import passes
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation
from onnx_poolgrad.rewrites.lower.devices.substitutes import substitute
from onnx_poolgrad.rewrites.memory.narrowing import widen_kept
from onnx_poolgrad.runtime.xla.ops import TABLE
from onnx_poolgrad.runtime.xla.packing import pack_sizes, pack_updates
from onnx_poolgrad.runtime.xla.waiting import hold_back_copies

REFUSAL = "XLA cannot run"

SHAPE_RULES[DOMAIN, "After"] = like(0)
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


def _quantized_product(b: Builder, node: ir.Node) -> Replacement:
    """The levels wait for X, or XLA would unpack each layer once and keep it for the backward pass."""
    (x, levels, addend, *others), given = required_inputs(node, 6), attributes(node)
    w = dequantized(b, [b.op("After", levels, x, domain=DOMAIN), *others], given)
    return b.op("MatrixProduct", x, w, addend, domain=DOMAIN, transposed=given.get("transposed", 0))


def _conv_transpose(b: Builder, node: ir.Node) -> Replacement | None:
    given = attributes(node)
    is_explicit = given.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in given
    return None if is_explicit else conv_transpose_as_conv(b, node)


def _in_listed_operators(b: Builder, node: ir.Node) -> Replacement | None:
    results = substitute(b, node)
    return spell_out(b, node, b.opset) if results is None and has_definition(node.op_type) else results


def _unlisted_form(node: ir.Node) -> Rule | None:
    return None if node.domain or _is_listed(node) else _in_listed_operators


def infer(job: Compilation) -> None:
    infer_model(job.model)


def keep_as_computed(job: Compilation) -> None:
    """In mixed precision the products give bfloat16 themselves."""
    widen_kept(job.graph, job.opset, ())


def hold_back(job: Compilation) -> None:
    hold_back_copies(job.graph, job.opset)


def pack(job: Compilation) -> None:
    pack_updates(job.graph)
    pack_sizes(job.graph)


def refuse_unlisted(job: Compilation) -> None:
    tidying.remove_unused(job.graph)
    for node in job.graph.all_nodes():
        if (op := TABLE.get(op_key(node))) is None:
            job.refusals.add(node)
        elif not op.takes_any_attribute and (unknown := node.attributes.keys() - op.parameters):
            job.refusals.add(node, f"its attribute {min(unknown)!r} is unknown")
    job.refusals.raise_any(f"{REFUSAL} the graph")


XLA = Backend(
    "xla",
    reading=(),
    passes=(infer, keep_as_computed, hold_back, passes.lower, pack, refuse_unlisted),
    forms=(
        forms_of(ConvTranspose=_conv_transpose, Reshape=_guard),
        forms_of(DOMAIN, QuantizedProduct=_quantized_product),
        _unlisted_form,
    ),
    engine=Engine("xla", "xla", kernels={op: frozenset(ir.DataType) for domain, op in TABLE if not domain}),
    runs=lambda node: _is_listed(node) or node.op_type == "QuantizedProduct",
    compiles_graphs=True,
)


@without_collection()
def lower(model: ir.Model) -> None:
    with quietly():  # Export gave the warnings.
        Compilation(model, XLA).run(XLA.passes)
