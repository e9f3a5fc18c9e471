"""Makes an edited model fit to write."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable

import onnx_ir as ir

from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION, MICROSOFT, PYTHON_DOMAIN
from onnx_poolgrad.graph.facts import Dim, Fact, dims_of, fact_of
from onnx_poolgrad.graph.known_values import constant
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import (
    all_graphs,
    attributes,
    detach,
    inner_nodes,
    is_used,
    model_nodes,
    op_key,
    sort,
    subgraphs,
)
from onnx_poolgrad.graph.shape_inference import assume, declare, declared, is_own_symbol

_MERGED = {
    *("Add", "Concat", "Div", "Expand", "Gather", "Mul"),
    *("Normalization", "Range", "Reshape", "Shape", "Split", "Sqrt", "Transpose", "Unsqueeze"),
}

Unused = Collection[ir.Node | ir.Value]


def find_unused(root: ir.Graph) -> set[ir.Node | ir.Value]:
    """The nodes and initializers that nothing reads. Passed to `remove_unused` later, they are spared."""
    found: set[ir.Node | ir.Value] = set()
    for graph in all_graphs(root):
        found.update(node for node in graph if not any(map(is_used, node.outputs)))
        found.update(value for value in graph.initializers.values() if not is_used(value))
    return found


def remove_unused(root: ir.Graph, spared: Unused = ()) -> None:
    unused = []
    for node in reversed(root):
        if node not in spared and not any(map(is_used, node.outputs)):
            for dropped in (node, *inner_nodes(node)):
                detach(dropped)
            unused.append(node)
        else:
            for body in subgraphs(node):
                remove_unused(body, spared)
    root.remove(unused)
    for name, value in list(root.initializers.items()):
        if value not in spared and not is_used(value) and not value.is_graph_input():
            del root.initializers[name]


def merge_equal_nodes(graph: ir.Graph, spared: Unused = ()) -> None:
    """In a sorted graph, has the readers of a repeated node or an Identity read the first results."""
    seen: dict[Hashable, ir.Node] = {}
    for node in graph:
        if node in spared or any(output.is_graph_output() for output in node.outputs):
            continue
        if op_key(node) == ("", "Identity") and node.inputs[0] is not None:
            assume(node.inputs[0], fact_of(node.outputs[0]))
            node.outputs[0].replace_all_uses_with(node.inputs[0])
        elif (key := _computation(node)) is not None and (first := seen.setdefault(key, node)) is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                old.replace_all_uses_with(new)


def _computation(node: ir.Node) -> Hashable:
    """None for a node that may give other results when it runs again."""
    if node.op_type == "Constant" and (known := constant(node.outputs[0])) is not None:
        return known.dtype, known.shape, known.tobytes()
    if node.op_type in _MERGED and not any(output.name == "" for output in node.outputs):
        return node.op_type, node.inputs, len(node.outputs), tuple(sorted(attributes(node).items()))
    return None


def forget_unproven_sizes(root: ir.Graph, seeds: Collection[ir.Value], spared: Unused = ()) -> None:
    """Takes out of the annotations the sizes that inference cannot confirm, and names that may mean two.

    onnxruntime believes them: it folds the Shape nodes that gradients read, and shares buffers by them.
    """
    computed = [value for node in root.all_nodes() for value in node.outputs if value not in spared]
    meanings: dict[Dim, set[Dim]] = collections.defaultdict(set)
    for value in (*root.inputs, *computed):
        if value not in seeds:
            for stated, inferred in zip(declared(value).dims or (), dims_of(value), strict=False):
                meanings[stated].add(inferred)

    def is_credible(axis: int, stated: Dim, inferred: Dim) -> bool:
        if isinstance(stated, int):
            return stated == inferred
        # The batch's name is right even where a Reshape hides it.
        return stated == inferred or axis == 0 or len(meanings[stated]) == 1

    for value in computed:
        stated_dims, dims = declared(value).dims, fact_of(value).dims
        if stated_dims is not None and dims is not None and len(stated_dims) == len(dims):
            kept = [
                stated if is_credible(axis, stated, dim) else None if is_own_symbol(dim) else dim
                for axis, (stated, dim) in enumerate(zip(stated_dims, dims, strict=True))
            ]
            declare(value, Fact(declared(value).dtype, kept))


def tidy(model: ir.Model, spared: Unused = ()) -> None:
    """The last step before writing. Inference's facts give way to annotations fit for a file."""
    sort(model.graph)
    remove_unused(model.graph, spared)
    settle_names(model.graph)
    for graph in all_graphs(model.graph):
        for value in (*graph.inputs, *graph.initializers.values()):
            _annotate(value, always=value.is_graph_input())
        for node in graph:
            for value in node.outputs:
                _annotate(value, always=value.is_graph_output() or node.domain in (DOMAIN, PYTHON_DOMAIN))


def import_used_domains(model: ir.Model, keep_unused: bool = False) -> None:
    used = {"", *(node.domain for node in model_nodes(model))}
    for domain, version in ((DOMAIN, DOMAIN_VERSION), (MICROSOFT, 1)):
        if domain in used:
            model.opset_imports.setdefault(domain, version)
    for domain in list(model.opset_imports):
        if domain not in used and (domain == DOMAIN or not keep_unused):
            del model.opset_imports[domain]


def _annotate(value: ir.Value, always: bool) -> None:
    """Restores the file's annotation unless it is false. `always` adds one where there was none."""
    inferred, annotated = fact_of(value), declared(value)
    if annotated.dtype is None and not always:
        value.type = value.shape = None
        return
    if not isinstance(value.type, ir.TensorType):
        return
    dims = annotated.dims
    if inferred.dims is not None:
        known = [None if is_own_symbol(dim) else dim for dim in inferred.dims]
        if dims is not None and len(dims) == len(known):
            dims = [new if _contradicts(old, new) else old for old, new in zip(dims, known, strict=True)]
        elif dims is not None or annotated.dtype is None or value.is_graph_output():
            dims = known
    value.shape = None if dims is None else ir.Shape([None if is_own_symbol(dim) else dim for dim in dims])


def _contradicts(annotated: Dim, inferred: Dim) -> bool:
    return isinstance(annotated, int) and inferred is not None and annotated != inferred
