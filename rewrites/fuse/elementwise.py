"""Gives groups of element-wise nodes, and the sums that close them, to Elementwise nodes."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_poolgrad.autodiff.shared_sizes import mark_shared_sizes
from onnx_poolgrad.format.keys import GRAD_SUFFIX
from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.builder import Builder, product
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, builder_for, expand, take_over
from onnx_poolgrad.graph.facts import dims_of, reduced_axes
from onnx_poolgrad.graph.nodes import attributes, detach, op_key, required_inputs, sort
from onnx_poolgrad.graph.tidying import Unused, remove_unused
from onnx_poolgrad.graph.waiting import starts_a_token
from onnx_poolgrad.graph.walking import downstream
from onnx_poolgrad.operators.elementwise import INPUTS, OUTPUTS, Step, step_attributes
from onnx_poolgrad.rewrites.fuse.groups import Group, Grouping
from onnx_poolgrad.rewrites.fuse.members import Member, is_long_sum, members_of, usual_count
from onnx_poolgrad.rewrites.fuse.terms import Operand, Term, has_terms, parts_of
from onnx_poolgrad.rewrites.memory.recomputing import forward_and_backward

_FEWEST_ITEMS_ALONE = 1 << 14


def fuse_elementwise(graph: ir.Graph, opset: int, spared: Unused) -> None:
    """In the forward and backward passes. The recipe and the updates stay as they are."""
    sort(graph)
    forward, backward = data_passes(graph)
    means = {
        node for node in (*forward, *backward) if op_key(node) == ("", "ReduceMean") and is_long_sum(node)
    }
    if means:
        expand(graph, opset, lambda node: _mean_by_sum if node in means else None, Refusals())
        forward, backward = data_passes(graph)
    mark_shared_sizes(graph, [x for x in graph.inputs if (x.name or "").endswith(GRAD_SUFFIX)])
    stretches = _stretches(graph, forward | backward)
    members = list(members_of(stretches))
    _measure_inputs(graph, members, backward)
    grouping = Grouping(graph, members, stretches, backward, spared)
    plans = [
        (group, _ports(group, grouping)) for group in grouping.groups() if _is_worthwhile(group, grouping)
    ]
    renewed: dict[ir.Value, ir.Value] = {}
    for group, ports in plans:
        b = builder_for(group.last, opset)
        for old, new in _fused(b, group, ports, renewed).items():
            take_over(old, renewed.setdefault(old, new))
        graph.insert_before(graph[0], [made for made in b.nodes if made.op_type == "Constant"])
        graph.insert_after(group.last, [made for made in b.nodes if made.op_type != "Constant"])
    replaced = [member.node for group, _ in plans for member in group.members]
    for node in replaced:
        detach(node)
    graph.remove(replaced)
    sort(graph)  # A member that stayed as it was may read a node that its group's inputs have passed.
    remove_unused(graph, spared)


def data_passes(graph: ir.Graph) -> tuple[set[ir.Node], set[ir.Node]]:
    """Without what follows from the weights alone, which a runtime may work out once."""
    forward, backward = map(set, forward_and_backward(graph))
    from_data = downstream(graph, [x for x in graph.inputs if not x.is_initializer()])
    live = {y.producer() for y in from_data}
    return forward & live, backward & live


def _mean_by_sum(b: Builder, node: ir.Node) -> Replacement:
    (x,), axes = required_inputs(node, 1), sorted(set(reduced_axes(node) or ()))
    total = b.reduce("ReduceSum", x, axes, keepdims=bool(attributes(node).get("keepdims", 1)))
    # onnxruntime's mean of nothing is 0.
    return b.Div(total, b.maximum(product([b.size(x, axis) for axis in axes]), 1))


def _stretches(graph: ir.Graph, wanted: Collection[ir.Node]) -> dict[ir.Node, int]:
    stretches, count = {}, 0
    for node in graph:
        is_light = node.op_type in traits.VIEWS | {"Constant", "ReduceSum"} or has_terms(node)
        count += not is_light and any(y.shape is None or len(y.shape) > 1 for y in node.outputs)
        if node in wanted:
            stretches[node] = count
    return stretches


def _measure_inputs(graph: ir.Graph, members: list[Member], backward: Collection[ir.Node]) -> None:
    """A node that only takes a result's shape, or waits for it, would force it into memory."""
    places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(graph)}
    for member in reversed(members):
        if member.axes or not member.whole:
            continue
        source = max(member.whole, key=lambda x: places.get(x.producer(), -1))
        may_signal = source.producer() in backward and source.dtype == ir.DataType.FLOAT
        for reader in [node for node in member.result.consumers() if not node.domain]:
            if reader.op_type in traits.SHAPE_ONLY or (may_signal and starts_a_token(reader)):
                reader.replace_input_with(0, source)


def _is_worthwhile(group: Group, grouping: Grouping) -> bool:
    """Alone, an activation's own kernel is faster. onnxruntime's arithmetic is as fast, but for two things.

    It never works in place, and it broadcasts on one thread. A plain factor it may move into a product.
    """
    first = group.members[0]
    if len(group.members) > 1 or first.axes or first.node.op_type not in traits.ARITHMETIC:
        return len(group.members) > 1 or first.node.domain != DOMAIN
    is_factor = first.node.op_type in ("Div", "Mul") and len(first.reads) == 1
    gains = group.reads != group.whole or any(grouping.dies_in(x, group) for x in group.whole)
    return gains and not is_factor and usual_count(first.dims) >= _FEWEST_ITEMS_ALONE


def _ports(group: Group, grouping: Grouping) -> list[ir.Value | None]:
    """Each output may take over the buffer of the input that it faces."""
    facing: list[ir.Value | None] = [*sorted(group.whole, key=lambda x: not grouping.dies_in(x, group))]
    facing += [None] * (len(group.results) - len(facing))
    ports = [*facing, *(x for x in group.reads if x not in facing), *group.awaited]
    return ports + [None] * (INPUTS - len(ports))


def _fused(
    b: Builder, group: Group, ports: list[ir.Value | None], renewed: dict[ir.Value, ir.Value]
) -> dict[ir.Value, ir.Value]:
    """The new value for each of the group's results."""
    makers = {member.result: member for member in group.members}
    results = sorted(group.results, key=lambda y: bool(makers[y].axes))
    steps: dict[Step, int] = {}
    numbers: dict[Operand, int] = {x: port for port, x in enumerate(ports) if x is not None}
    for y, member in makers.items():
        term = Term("Identity", (x,)) if (x := member.term) in ports else x
        for part in parts_of(term):
            if isinstance(part, Term):
                step = Step(part.step, tuple(numbers[operand] for operand in part.operands), part.bits)
                numbers[part] = steps.setdefault(step, INPUTS + len(steps))
        numbers[y] = numbers[term]

    def fed(x: ir.Value | None) -> ir.Value:
        if x is None:
            return b.constant([], ir.DataType.FLOAT)
        x = b.cast(renewed.get(x, x), ir.DataType.FLOAT)
        return x if dims_of(x) else b.Reshape(x, [1])

    axes = makers[results[-1]].axes
    outputs = b.multi(
        "Elementwise",
        *map(fed, ports),
        outputs=OUTPUTS,
        domain=DOMAIN,
        **step_attributes(list(steps)),
        results=[numbers[y] for y in results],
        sums=sum(bool(makers[y].axes) for y in results) or None,
        axes=axes or None,
    )
    return {
        y: new if attributes(makers[y].node).get("keepdims", 1) else b.Squeeze(new, list(axes))
        for y, new in zip(results, outputs, strict=False)
    }
