"""Ops that are differentiated through simpler ops: those of ONNX's definition, or of one written here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnx_poolgrad.autodiff.driver import gradient_stand_in, sweep
from onnx_poolgrad.autodiff.fused_nodes import as_onnx_defines
from onnx_poolgrad.autodiff.quantized import is_quantized
from onnx_poolgrad.autodiff.registry import (
    DEFINITIONS,
    Backward,
    Definition,
    Forward,
    Gradients,
    general_rule,
    rule,
)
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import MICROSOFT
from onnx_poolgrad.graph.nodes import detach
from onnx_poolgrad.graph.opsets import has_definition

# Features that no definition has, with the values that leave them out.
_SWITCHED_OFF = {
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    **dict.fromkeys(("do_rotary", "is_packed_batching", "kv_cache_bit_width", "qk_output"), (0,)),
    **dict.fromkeys(("past_present_share_buffer", "sliding_window_cache", "weight_prepacked"), (0,)),
    **dict.fromkeys(("activation_gamma", "rotary_embedding_dim"), (0,)),
}


def through(definition: Definition, b: Builder, n: Backward) -> list[ir.Value | None]:
    """The gradients of what `definition` builds. It gets the quantised inputs that want one as floats."""
    # Stand-ins keep an input that is used twice apart, and a small weight from being folded away.
    variables = {index: gradient_stand_in(n.input(index)) for index in range(len(n.inputs)) if n.wants(index)}
    inputs = [variables.get(index, x) for index, x in enumerate(n.inputs)]
    originals = {
        index: b.cast_like(n.input(index), x) if is_quantized(n.input(index)) else n.input(index)
        for index, x in variables.items()
    }
    twins = [ir.Value(name=y.name, type=y.type, shape=y.shape) for y in n.outputs]
    copy = ir.Node(n.node.domain, n.node.op_type, inputs, list(n.node.attributes.values()), outputs=twins)
    first = len(b.nodes)
    try:
        outputs = [*definition(b, Forward(copy)), *[None] * len(n.outputs)]
    finally:
        detach(copy)
    seeds: dict[ir.Value, ir.Value] = {}
    for original, y, dy in zip(n.outputs, outputs, n.output_gradients, strict=False):
        if dy is not None and y is None:
            raise UnsupportedError(f"gradients do not pass through its output {original.name!r}")
        if dy is not None and y is not None:
            seeds[y] = b.Add(seeds[y], dy) if y in seeds else dy
    failure = "its definition cannot be differentiated"
    gradients = sweep(b, b.nodes[first:], seeds, list(variables.values()), failure)
    results: list[ir.Value | None] = [None] * len(inputs)
    for (index, variable), gradient in zip(variables.items(), gradients, strict=True):
        _measure_before_quantizing(variable, n.input(index))
        variable.replace_all_uses_with(x := originals[index])
        results[index] = b.zeros(b.shape(x), x) if gradient is None else gradient
    return results


def _measure_before_quantizing(variable: ir.Value, levels: ir.Value) -> None:
    """onnxruntime would move a Shape in front of the levels' Cast, and then lack its kernel for 4 bits."""
    if (maker := levels.producer()) is not None and maker.op_type == "QuantizeLinear":
        for node in [node for node in variable.consumers() if node.op_type == "Shape"]:
            node.replace_input_with(0, maker.inputs[0])


def defines(*op_types: str, **traits: Any) -> Callable[[Definition], Definition]:
    """Enters a function that has an op's derivatives. Without `expansion` the op gives the forward pass."""

    def enter(definition: Definition) -> Definition:
        rule(*op_types, all_outputs=True, **traits)(functools.partial(through, definition))
        DEFINITIONS.update({(traits.get("domain", ""), op_type): definition for op_type in op_types})
        return definition

    return enter


def fused(
    *op_types: str, inputs: int, attributes: Collection[str] = (), domain: str = MICROSOFT, **traits: Any
) -> Callable[[Definition], Definition]:
    """Enters what one of onnxruntime's own ops computes, which export puts in the op's place.

    These ops gain inputs and attributes without a new version, so any beyond those given are refused.
    """

    def enter(definition: Definition) -> Definition:
        def checked(b: Builder, n: Forward) -> Sequence[ir.Value | None]:
            for name, value in n.attributes.items():
                if name not in attributes and value not in _SWITCHED_OFF.get(name, ()):
                    raise UnsupportedError(f"its attribute {name} has no rule")
            for extra in filter(None, n.inputs[inputs:]):
                raise UnsupportedError(f"its optional input {extra.name!r} has no rule")
            return definition(b, n)

        defines(*op_types, domain=domain, expansion=checked, **traits)(checked)
        return definition

    return enter


defines("Attention", "CenterCropPad", "MeanVarianceNormalization", expansion=as_onnx_defines)(as_onnx_defines)
defines("RotaryEmbedding", expansion=as_onnx_defines, settings=[1, 2])(as_onnx_defines)


@general_rule(lambda node, entry: entry is None and not node.domain and has_definition(node.op_type))
def _any_function(b: Builder, n: Backward) -> Gradients:
    return through(as_onnx_defines, b, n)
