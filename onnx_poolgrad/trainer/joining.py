"""Makes one run of the usual step: a whole batch, none accumulated, on our kernels or on XLA.

One node takes the norm of all gradients, and one updates all weights in place if the recipe lets it. A large
table that is only looked up in has its own node, and no dense gradient. The arithmetic is that of the stages.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.format import recipe as names
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.roles import Roles
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import take_over
from onnx_poolgrad.graph.extraction import named_values
from onnx_poolgrad.graph.facts import Fact
from onnx_poolgrad.graph.matching import made_by
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of
from onnx_poolgrad.graph.shape_rules import SHAPE_RULES
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.operators.updates import JOINED
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.trainer.stages import Stages

LARGEST_NORM = 1e8
"""The run has no trial. It refuses larger gradients, and bounds must show that smaller ones are safe."""

_USUAL = {names.ACCUMULATE: 1, names.ACCUMULATED_STEPS: 0, names.ACCUMULATED_SHARE: 0, names.BATCH_WEIGHT: 1}
_COUNTERS = (names.STEPS, names.UPDATES, names.LOSS_SCALE, names.STEPS_AT_SCALE)
_LARGE = 2**16
"""On the CPU, a gradient of so many items is sparse if it can be, and is measured while in the cache."""

SHAPE_RULES[DOMAIN, "SparseEmbeddingGrad"] = lambda _: [
    Fact(ir.DataType.FLOAT, [None, None]),
    Fact(ir.DataType.INT64, [None]),
]


def built_in(scalars: Arrays) -> dict[str, int]:
    """The scalars that the run takes for constants. Those that turn something off spare it many nodes."""
    is_steady = not (scalars[names.SCHEDULE] or scalars[names.WARMUP])
    fixed = {name: int(scalars[name]) for name in names.COUNTS if is_steady}
    return fixed | _USUAL | ({} if scalars[names.MAX_GRAD_NORM] else {names.MAX_GRAD_NORM: 0})


def joined_step(
    stages: Stages, roles: Roles, fixed: Mapping[str, int], is_on_cpu: bool = True
) -> ir.Model | None:
    """Gives the loss, the norm, the next counters and state. None unless our kernels update all."""
    moving = [name + NEXT_SUFFIX for name in (*roles.state, *filter(roles.scalars.__contains__, _COUNTERS))]
    read = [*stages.gradients.values(), names.NEW_FACTOR, names.CLIPPING_FACTOR]
    measures = [names.GRADIENT_NORM, names.DIVISORS, *stages.sizes]
    part = stages.cut([roles.loss, *moving, *read], names.CLIPPED, measures)
    graph, values, b = part.graph, named_values(part.graph), Builder(part.opset_imports[""], "joined")
    makers = [values[stages.proposals[name]].producer() for name in roles.trained]
    updates = [node for node in makers if node and node.domain == DOMAIN and node.op_type in JOINED]
    clipped = [values.get(names.CLIPPED + name) for name in roles.trained]
    if [node.inputs[1] for node in updates] != clipped or values[roles.loss].shape is None:
        return None
    numbers = {**fixed, names.MOMENTS_SIZE: 0, names.DIVISORS: np.ones(stages.means)}
    for name in filter(values.__contains__, numbers):
        values[name].const_value = ir.Tensor(
            np.array(numbers[name], dtype_of(values[name]).numpy()), name=name
        )
        graph.register_initializer(values[name])
    if names.SCHEDULE in fixed:
        values[names.RATE].replace_all_uses_with(values[names.LEARNING_RATE])

    measured, dense, tables = [], {}, {}
    for update, (name, inner) in zip(updates, stages.gradients.items(), strict=True):
        gradient, early = values[inner], Builder(b.opset, b.scope)
        maker = gradient.producer() if is_on_cpu and tensor_of(values[name]).size >= _LARGE else None
        if maker and (sparse := _sparse(gradient, early)):
            gradient, _ = tables[update] = sparse
        else:
            dense[update] = gradient
        measured.append(early.L2Norm(gradient, domain=DOMAIN) if maker else gradient)
        if maker:
            graph.insert_after(maker, early.nodes)
    norm = b.Mul(b.Reshape(b.L2Norm(*measured, domain=DOMAIN), b.vector([])), values[names.NEW_FACTOR])
    size = b.Mul(norm, float(np.finfo(np.float32).max) / LARGEST_NORM)
    graph.insert_before(next(filter(values[names.GRADIENT_NORM].consumers().__contains__, graph)), b.nodes)
    take_over(values[names.GRADIENT_NORM], norm)
    take_over(values[names.WEIGHTS_SIZE], size)

    b.nodes, factor = [], values[names.NEW_FACTOR]
    factor = factor if names.MAX_GRAD_NORM in fixed else b.Mul(values[names.CLIPPING_FACTOR], factor)
    graph.extend(b.nodes)
    graph.outputs[:] = [values[roles.loss], norm, *(values[name] for name in moving)]
    is_taken = updates[0].outputs[0].consumers()[0].inputs[0]
    for_many, for_table = JOINED[updates[0].op_type]
    if dense:
        _replace_guards(graph, for_many, [is_taken, factor], dense)
    for update, (gradient, rows) in tables.items():
        _replace_guards(graph, for_table, [is_taken, factor, rows], {update: gradient})
    remove_unused(graph)
    graph.inputs[:] = [x for x in graph.inputs if x.uses() or x.is_initializer()]
    settle_names(graph)
    is_whole = set(graph.inputs).isdisjoint(clipped) and overwritable(graph, True).issuperset(roles.state)
    return part if is_whole else None


def _replace_guards(
    graph: ir.Graph, op_type: str, leading: list[ir.Value | None], gradients: Mapping[ir.Node, ir.Value]
) -> None:
    """Adds a node that stands for the updates by these gradients, and for the guards on their results."""
    ports = [x for node, gradient in gradients.items() for x in (node.inputs[0], gradient, *node.inputs[2:])]
    proposals = [y for node in gradients for y in node.outputs]
    graph.append(joined := ir.Node(DOMAIN, op_type, leading + ports, num_outputs=len(proposals)))
    for proposal, result in zip(proposals, joined.outputs, strict=True):
        for guard in proposal.consumers():
            take_over(guard.outputs[0], result)


def _sparse(gradient: ir.Value | None, b: Builder) -> tuple[ir.Value, ...] | None:
    """If the weight is only looked up in, the rows of its gradient that may not be 0, and their numbers."""
    if node := made_by(gradient, "EmbeddingGrad", domain=DOMAIN):
        return b.multi("SparseEmbeddingGrad", *node.inputs, outputs=2, domain=DOMAIN)
    node = made_by(gradient, "Add")
    first, second = (_sparse(x, b) for x in node.inputs) if node else (None, None)
    if not (first and second):
        return None
    shape, both = b.nodes[-1].inputs[2], [b.Concat(*pair, axis=0) for pair in zip(first, second, strict=True)]
    return b.multi("SparseEmbeddingGrad", *both, shape, outputs=2, domain=DOMAIN)
