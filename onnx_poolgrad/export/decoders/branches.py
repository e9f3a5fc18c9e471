"""A merged decoder has its layers twice, in the branches of an If. Training takes the one without a cache."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.storage import is_copy_of
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import captured
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import upstream, uses_past


def share_weights(graph: ir.Graph, switches: Sequence[ir.Value]) -> None:
    """Has the two branches read one tensor, where each has a copy of its own."""
    for node in _switched(switches):
        later, first = (_stored_in(node, branch) for branch in ("then_branch", "else_branch"))
        by_size = collections.defaultdict(list)
        for value in first:
            if value not in later:
                by_size[value.dtype, *dims_of(value)].append(value)
        for copy in (value for value in later if value not in first):
            twins = by_size[copy.dtype, *dims_of(copy)]
            # Equal tensors of different layers come in the same order in both branches.
            if (twin := next((value for value in twins if is_copy_of(value, copy)), None)) is not None:
                twins.remove(twin)
                copy.replace_all_uses_with(twin)
    remove_unused(graph)


def refuse_unshared(switches: Sequence[ir.Value], changed: Collection[ir.Value]) -> None:
    for node in _switched(switches):
        later, first = (_stored_in(node, branch) for branch in ("then_branch", "else_branch"))
        for weight in (value for value in later if value in changed and value not in first):
            raise UnsupportedError(
                f"the model reads {weight.name!r} only when it has a cache, so training would not reach "
                "it; export a model that is not merged"
            )


def _switched(switches: Sequence[ir.Value]) -> list[ir.Node]:
    uses = (use for switch in switches for use in switch.uses())
    return [
        node
        for node, _ in uses_past(uses, lambda n, _: n.op_type in ("Cast", "Squeeze"))
        if node.op_type == "If"
    ]


def _stored_in(choice: ir.Node, branch: str) -> dict[ir.Value, None]:
    """The stored tensors that a branch reads, directly or through the nodes before it, in order."""
    read = [x for node in choice.attributes[branch].as_graph().all_nodes() for x in node.inputs if x]
    outer = set(captured(choice))
    return dict.fromkeys(x for x in upstream(x for x in read if x in outer) if x.is_initializer())
