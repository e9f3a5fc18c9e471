"""For the custom target: gives a graph's layers to our native operators, fused and in one layout."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import mark_shared_sizes
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, expand, first_of, forms_of
from onnx_poolgrad.graph.tidying import Unused, merge_equal_nodes, remove_unused
from onnx_poolgrad.rewrites.fuse.cross_entropy import join_cross_entropies
from onnx_poolgrad.rewrites.fuse.epilogues import fuse_epilogues
from onnx_poolgrad.rewrites.fuse.layout import Layout, simplify_transposes
from onnx_poolgrad.rewrites.fuse.native_forms import native_form, native_resampling


def fuse(model: ir.Model, refusals: Refusals, spared: Unused) -> None:
    """Takes an inferred model. Whatever does not match stays as it is."""
    graph, opset, layout = model.graph, model.opset_imports[""], Layout()
    seeds = [value for value in graph.inputs if (value.name or "").endswith(GRAD_SUFFIX)]
    mark_shared_sizes(graph, seeds)
    join_cross_entropies(graph, opset)
    expand(
        graph,
        opset,
        lambda node: first_of(native_form(node), layout.form(node)) if node.graph is graph else None,
        refusals,
    )
    expand(graph, opset, forms_of(DOMAIN, ResamplingGrad=native_resampling), refusals)
    merge_equal_nodes(graph, spared)
    remove_unused(graph, spared)
    mark_shared_sizes(graph, seeds)
    fuse_epilogues(graph)
    simplify_transposes(graph, opset, refusals)
