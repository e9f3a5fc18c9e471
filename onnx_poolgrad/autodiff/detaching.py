"""Finds where PyTorch would have stopped or changed a gradient, from what its dynamo exporter notes.

Without optimisation `detach()` is an Identity node. With it that node is gone, and only its readers' notes
still name it.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.graph.names import name_provisionally
from onnx_poolgrad.graph.nodes import describe
from onnx_poolgrad.graph.pytorch_calls import SIGNATURE_KEY, STACK_KEY, Call, call_of, detach_note

_Use = tuple[ir.Node, int]

_DETACHED = re.compile(r"detach_*\d*")
_DOUBT = "onnx_poolgrad.doubt"
# The exporter marks both kinds of block alike.
_IN_A_BLOCK = re.compile(r'File "<eval_with_key>[^\n]*\n[^\n]*= torch\.ops\.')
_IN_A_FUNCTION = re.compile(r"\.apply\(.*\n(?:.*\n)*? *File .*, in forward\n")


def is_detach(node: ir.Node) -> bool:
    return node.op_type == "Identity" and call_of(node).function == "detach"


def restore_detaches(graph: ir.Graph) -> None:
    """Puts back the `detach()` nodes that the exporter optimised away."""
    calls: dict[Call, list[ir.Node]] = collections.defaultdict(list)
    for node in graph:
        calls[call_of(node)].append(node)
    present = {call.name for call in calls}
    for call, nodes in calls.items():
        lost = {name for name in call.results_read() if _DETACHED.fullmatch(name)} - present
        if not lost:
            continue
        if (uses := _detached_uses(call, nodes, lost)) is None:
            for node in nodes:
                node.meta[_DOUBT] = "reads a detached tensor, but the optimised file does not say which"
        for node, index in uses or ():
            node.replace_input_with(index, _detached(graph, node.inputs[index], before=node))
    returned = re.findall(r"^(\w+): USER_OUTPUT", graph.metadata_props.get(SIGNATURE_KEY, ""), re.MULTILINE)
    for index, name in enumerate(returned if len(returned) == len(graph.outputs) else ()):
        if _DETACHED.fullmatch(name) and name not in present and (value := graph.outputs[index]).producer():
            graph.outputs[index] = output = _detached(graph, value)
            output.name, value.name = value.name, output.name


def refuse_doubts(differentiated: Iterable[ir.Node]) -> None:
    """Refuses the nodes on the gradient's path whose backward pass PyTorch may have done otherwise."""
    doubts: dict[str, ir.Node] = {}
    for node in differentiated:
        stack = node.metadata_props.get(STACK_KEY, "")
        if _DOUBT in node.meta:
            doubts.setdefault(node.meta[_DOUBT], node)
        elif _IN_A_BLOCK.match(stack):
            doubts.setdefault(
                "was in a torch.no_grad() or an autocast block; the file does not say which", node
            )
        elif _IN_A_FUNCTION.search(stack):
            doubts.setdefault("was in a torch.autograd.Function, whose own backward the file lacks", node)
    if doubts:
        raise UnsupportedError(
            "the file does not show PyTorch's gradient:",
            *(f"  {describe(node)} {doubt}" for doubt, node in doubts.items()),
            "Export the net with onnx_poolgrad.torch.export_module, or pass --plain-gradients to "
            "differentiate such nodes as they stand",
        )


def forget_doubts(graph: ir.Graph) -> None:
    for node in graph.all_nodes():
        node.meta.pop(_DOUBT, None)
        node.metadata_props.pop(STACK_KEY, None)


def _detached_uses(call: Call, nodes: Sequence[ir.Node], lost: Collection[str]) -> list[_Use] | None:
    """Which inputs of one call's nodes stand for the `lost` arguments; None if that cannot be told."""
    inputs = {
        (node, index): value
        for node in nodes
        for index, value in enumerate(node.inputs)
        if value is not None and value.producer() not in nodes
    }
    arguments = call.results_read()
    if all(name in lost for name in arguments):
        return list(inputs)
    if len(nodes) == 1 and len(inputs) == len(arguments) and not call.function.startswith(("rsub", "addmm")):
        pairs = list(zip(arguments, inputs, strict=True))
        if not any(
            _source(inputs[use]) in set(arguments) - {name} for name, use in pairs if name not in lost
        ):
            return [use for name, use in pairs if name in lost]
    unmatched = [use for use, value in inputs.items() if _source(value) not in arguments]
    is_accounted_for = set(arguments) - set(lost) <= set(map(_source, inputs.values()))
    return unmatched if is_accounted_for and any(_source(inputs[use]) for use in unmatched) else None


def _source(value: ir.Value) -> str:
    """PyTorch's name for a value; empty for a constant."""
    return call_of(value.producer()).name or value.metadata_props.get("pkg.torch.onnx.original_node_name", "")


def _detached(graph: ir.Graph, value: ir.Value | None, before: ir.Node | None = None) -> ir.Value:
    assert value is not None
    node = ir.Node("", "Identity", [value], metadata_props=detach_note("restored"))
    name_provisionally(node, "detach")
    node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
    if before is None:
        graph.append(node)
    else:
        graph.insert_before(before, node)
    return node.outputs[0]
