"""The precision that a forward model asks for. Our kernels compute a float16 or bfloat16 net in float32."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs
from onnx_poolgrad.autodiff.registry import RULES
from onnx_poolgrad.autodiff.running_statistics import uses_batch_statistics
from onnx_poolgrad.format.precision import PRECISION_KEY, precision_in
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import builder_for
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.nodes import captured, dtype_of, is_used, op_key, subgraphs
from onnx_poolgrad.graph.shape_inference import declare, declared, infer_model
from onnx_poolgrad.rewrites.backends.backend import Backend
from onnx_poolgrad.rewrites.options import RewriteOptions

_FLOAT, _HALVES = ir.DataType.FLOAT, (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPED = ("BitCast", "DequantizeLinear", "QuantizeLinear")
_LAYERS = traits.PRODUCTS | traits.RECURRENT | {"FusedMatMul", "MatMulBnb4", "MatMulNBits"}


def with_default_precision(options: RewriteOptions, forward: ir.Model, backend: Backend) -> RewriteOptions:
    """Takes the model's note away, as the net that the step records is not mixed."""
    is_mixed = PRECISION_KEY not in forward.metadata_props and _is_widened(forward, backend)
    noted = "mixed" if is_mixed else precision_in(forward.metadata_props)
    forward.metadata_props.pop(PRECISION_KEY, None)
    return replace(options, precision=options.precision or noted)


def widen_half_types(model: ir.Model, backend: Backend, kept: Collection[ir.Value]) -> None:
    """Inputs, weights, outputs and the `kept` values keep their types, and so do their gradients."""
    if not _is_widened(model, backend):
        return
    graph, opset = model.graph, model.opset_imports[""]
    pinned = {*kept, *graph.outputs, *(x for node in graph for x in captured(node))}
    roundings = set[ir.Node]()
    for node in list(filter(_may_widen, graph)):
        if any(_is_half(y) and y in pinned for y in node.outputs):
            roundings.update(_round_results(node, pinned, opset))
    old_types: dict[ir.Value, ir.DataType] = {}
    casts: dict[ir.Value, ir.Value] = {}
    widened = {node for node in graph if node not in roundings and _may_widen(node)}
    for node in list(graph):
        b, is_wide = builder_for(node, opset), node in widened
        # Running statistics must stay the node's own inputs. It takes them in any type.
        inputs, outputs = (3, 1) if uses_batch_statistics(node) else (None, None)
        for index, x in enumerate(node.inputs[:inputs]):
            if x is not None and node not in roundings and (_is_half(x) if is_wide else x in old_types):
                casts[x] = casts.get(x) or b.cast(x, old_types.get(x, _FLOAT))
                node.replace_input_with(index, casts[x])
        graph.insert_before(node, b.nodes)
        for y in filter(_is_half, node.outputs[:outputs] if is_wide else ()):
            old_types[y] = dtype_of(y)
            declare(y, Fact(_FLOAT, declared(y).dims))
            y.type = ir.TensorType(_FLOAT)
        if is_wide and node.op_type == "Cast" and node.outputs[0].dtype == _FLOAT:
            _cast_to_float(node)
    infer_model(model)


def _is_widened(model: ir.Model, backend: Backend) -> bool:
    layers = (node for node in model.graph if node.op_type in _LAYERS)
    return backend.has_kernels and any(_is_half(node.inputs[0]) for node in layers)


def _is_half(x: ir.Value | None) -> bool:
    return x is not None and x.dtype in _HALVES


def _may_widen(node: ir.Node) -> bool:
    """Whether its results' types follow its inputs', or it is a Cast."""
    values = [x for x in (*node.inputs, *node.outputs) if x is not None and x.name]
    is_plain = not subgraphs(node) and all(isinstance(x.type, ir.TensorType) for x in values)
    is_known = node.domain in ("", DOMAIN) or (op_key(node) in RULES and RULES[op_key(node)].expansion)
    is_typed = node.op_type in _TYPED or "dtype" in node.attributes or not is_known
    return is_plain and not is_typed and any(map(_is_half, values if node.op_type == "Cast" else node.inputs))


def _round_results(node: ir.Node, pinned: Collection[ir.Value], opset: int) -> list[ir.Node]:
    """Puts a copy in the node's place. Returns the Casts that then give its pinned results."""
    b, olds = Builder(opset, node.name or ""), list(node.outputs)
    news, (copy,) = b.copy(node, *node.inputs), b.nodes
    copy.meta.update(node.meta)
    copy.metadata_props.update(node.metadata_props)
    pairs = zip(olds, news, strict=True)
    hand_over_outputs(node, b, [new if is_used(old) or old in pinned else None for old, new in pairs])
    roundings = [maker for y in olds if y in pinned and _is_half(y) and (maker := y.producer())]
    for rounding in roundings:
        rounding.op_type = "Cast"
        rounding.attributes.add(ir.AttrInt64("to", int(dtype_of(rounding.outputs[0]))))
    return roundings


def _cast_to_float(cast: ir.Node) -> None:
    cast.attributes.add(ir.AttrInt64("to", int(_FLOAT)))
    if cast.inputs[0] is not None and cast.inputs[0].dtype == _FLOAT:
        cast.op_type = "Identity"
        cast.attributes.clear()
