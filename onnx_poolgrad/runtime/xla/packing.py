"""Lays small tensors end to end. Each buffer costs the host microseconds a step, and each kernel the GPU.

`Join` and `Part` go between the tensors and their pack. One that undoes the other costs nothing.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import jax.numpy as jnp
import onnx_ir as ir
from jax import lax

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.recipe import STATISTICS_SIZE
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import take_over
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import Fact, fact_of, static_shape
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.nodes import detach, required_inputs
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES
from onnx_poolgrad.graph.walking import upstream
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.operators.updates import JOINED
from onnx_poolgrad.runtime.xla.ops.table import Scope, Tensor, register

Shape = tuple[int, ...]

_SMALL = 2**21
"""Copying so many items of a gradient takes as long as a buffer and a kernel of its own."""
_TINY, _ALIGNMENT = 2**13, 256
"""Vectors have a pack of their own. Only from a small one does XLA read them without a copy."""
_MOST_OPERANDS = 32
"""XLA fuses no more than 96 into one kernel, and a statistic may have three."""
_UPDATES = {many: SCHEMAS[one] for one, (many, _) in JOINED.items()}


def joined(*tensors: Tensor, scope: Scope) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    if (note := scope.noted(tensors[0])) and list(map(id, note[1])) == list(map(id, tensors)):
        return note[0]
    return jnp.concatenate([x.ravel() for x in tensors])


def parted(pack: Tensor, shapes: Sequence[Shape], scope: Scope) -> list[Tensor]:
    if len(shapes) == 1:
        return [pack]
    pieces = lax.split(pack, list(map(math.prod, shapes)))
    scope.note((parts := list(map(jnp.reshape, pieces, shapes)))[0], pack, parts)
    return parts


def _rows(node: ir.Node) -> list[tuple[Sequence[ir.Value], Sequence[ir.Value]]]:
    """Each weight's inputs and outputs."""
    width, count = len(_UPDATES[node.op_type].inputs), len(_UPDATES[node.op_type].outputs)
    ports = required_inputs(node, len(node.inputs))[2:]
    return [
        (ports[i * width :][:width], node.outputs[i * count :][:count]) for i in range(len(ports) // width)
    ]


def _shapes(node: ir.Node) -> list[Fact]:
    return [fact_of(x) for inputs, outputs in _rows(node) for x in (inputs[0], *inputs[2 : len(outputs) + 1])]


def _size(x: ir.Value) -> int:
    return _SMALL if (shape := static_shape(x)) is None else math.prod(shape)


def pack_updates(graph: ir.Graph) -> None:
    """Leaves each update of many weights one pack, whose gradient is also measured as one."""
    for node in [node for node in graph if node.domain == DOMAIN and node.op_type in _UPDATES]:
        groups, rows = collections.defaultdict(list), _rows(node)
        # The roundest sizes go first, so that a product finds its weights aligned.
        for inputs, outputs in sorted(rows, key=lambda row: -math.gcd(_size(row[0][0]), _ALIGNMENT)):
            size, scalars = _size(inputs[0]), inputs[len(outputs) + 1 :]
            groups[(size < _TINY, *scalars) if size < _SMALL else (inputs[0],)].append((inputs, outputs))
        norm = next(x for x in rows[0][0][1].consumers() if x.op_type == "L2Norm")
        measured = []
        for group in groups.values():
            columns, results = (list(zip(*side, strict=True)) for side in zip(*group, strict=True))
            joins = [ir.Node(DOMAIN, "Join", column) for column in columns[: len(results) + 1]]
            packs, shared = [join.outputs[0] for join in joins], [x[0] for x in columns[len(joins) :]]
            update = ir.Node(
                DOMAIN, node.op_type, [*node.inputs[:2], *packs, *shared], num_outputs=len(results)
            )
            olds = zip(update.outputs, [columns[0], *columns[2:]], strict=False)
            parts = [ir.Node(DOMAIN, "Part", [pack, *old], num_outputs=len(group)) for pack, old in olds]
            graph.insert_before(norm, joins.pop(1))
            graph.insert_before(node, [*joins, update, *parts])
            for old_results, part in zip(results, parts, strict=True):
                for old, new in zip(old_results, part.outputs, strict=True):
                    take_over(old, new)
            measured.append(packs[1])
        graph.insert_before(norm, whole := ir.Node(DOMAIN, "L2Norm", measured))
        take_over(norm.outputs[0], whole.outputs[0])
        for spent in (node, norm):
            detach(spent)
            graph.remove(spent)


def _guarded_statistics(graph: ir.Graph, total: ir.Value) -> list[ir.Node]:
    """The Where that lets each proposed statistic in, if `total` sums the magnitudes of just those."""
    terms = upstream([total], lambda node: node.inputs if node.op_type == "Add" else ())
    sizes = [made_by(x, "ReduceL1") for x in terms if not made_by(x, "Add") and constant_list(x) != [0]]
    chosen = {node.inputs[1]: node for y in graph.outputs if (node := made_by(y, "Where"))}
    guards = [chosen[size.inputs[0]] for size in sizes if size and size.inputs[0] in chosen]
    are_alike = len({(guard.inputs[0], guard.outputs[0].dtype) for guard in guards}) == 1
    return guards if are_alike and len(guards) == len(sizes) else []


def pack_statistics(graph: ir.Graph) -> None:
    """Measures and guards the norms' running statistics a pack at a time."""
    if (total := named_values(graph).get(STATISTICS_SIZE)) is None or (last := total.producer()) is None:
        return
    guards, sizes = _guarded_statistics(graph, total), []
    for group in (guards[at : at + _MOST_OPERANDS] for at in range(0, len(guards), _MOST_OPERANDS)):
        (is_taken, *_), proposals, olds = zip(*(guard.inputs for guard in group), strict=True)
        new, old = (ir.Node(DOMAIN, "Join", members) for members in (proposals, olds))
        sizes.append(ir.Node("", "ReduceL1", new.outputs, [ir.AttrInt64("keepdims", 0)]))
        graph.insert_before(last, [new, sizes[-1]])
        choice = ir.Node("", "Where", [is_taken, *new.outputs, *old.outputs])
        graph.extend(
            [old, choice, part := ir.Node(DOMAIN, "Part", [*choice.outputs, *olds], num_outputs=len(group))]
        )
        for guard, result in zip(group, part.outputs, strict=True):
            take_over(guard.outputs[0], result)
    if sizes:
        graph.insert_before(last, whole := ir.Node("", "Sum", [size.outputs[0] for size in sizes]))
        take_over(total, whole.outputs[0])


def packs_of(graph: ir.Graph) -> list[list[str]]:
    """The inputs that should lie together."""
    joins = [required_inputs(node, len(node.inputs)) for node in graph if node.op_type == "Join"]
    return [list(map(name_of, members)) for members in joins if all(x.is_graph_input() for x in members)]


SHAPE_RULES.update({(DOMAIN, name): _shapes for name in _UPDATES})
register(
    DOMAIN,
    takes_halves=True,
    Join=joined,
    Part=lambda pack, *likes, scope: parted(pack, [x.shape for x in likes], scope),
)
