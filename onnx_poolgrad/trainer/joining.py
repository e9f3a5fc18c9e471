"""Makes one run of the usual step: a whole batch, none accumulated, on our kernels.

One node takes the norm of all gradients, and one updates all weights in place if the recipe lets it. The
arithmetic is that of the stages, to the bit.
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
from onnx_poolgrad.graph.names import settle_names
from onnx_poolgrad.graph.nodes import dtype_of, tensor_of
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.operators.updates import JOINED
from onnx_poolgrad.runtime.overwriting import overwritable
from onnx_poolgrad.trainer.stages import Stages

LARGEST_NORM = 1e8
"""The run has no trial. It refuses larger gradients, and bounds must show that smaller ones are safe."""

_USUAL = {names.ACCUMULATE: 1, names.ACCUMULATED_STEPS: 0, names.ACCUMULATED_SHARE: 0, names.BATCH_WEIGHT: 1}
_COUNTERS = (names.STEPS, names.UPDATES, names.LOSS_SCALE, names.STEPS_AT_SCALE)
_MEASURED_EARLY = 2**16
"""A gradient of so many items has its norm taken while it is still in the cache."""


def built_in(scalars: Arrays) -> dict[str, int]:
    """The scalars that the run takes for constants. Those that turn something off spare it many nodes."""
    is_steady = not (scalars[names.SCHEDULE] or scalars[names.WARMUP])
    fixed = {name: int(scalars[name]) for name in names.COUNTS if is_steady}
    return fixed | _USUAL | ({} if scalars[names.MAX_GRAD_NORM] else {names.MAX_GRAD_NORM: 0})


def joined_step(stages: Stages, roles: Roles, fixed: Mapping[str, int]) -> ir.Model | None:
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

    gradients, measured = [values[name] for name in stages.gradients.values()], []
    for name, gradient in zip(roles.trained, gradients, strict=True):
        measured.append(gradient)
        if tensor_of(values[name]).size >= _MEASURED_EARLY and (maker := gradient.producer()):
            measured[-1] = b.L2Norm(gradient, domain=DOMAIN)
            graph.insert_after(maker, b.nodes.pop())
    norm = b.Mul(b.Reshape(b.L2Norm(*measured, domain=DOMAIN), b.vector([])), values[names.NEW_FACTOR])
    size = b.Mul(norm, float(np.finfo(np.float32).max) / LARGEST_NORM)
    graph.insert_before(next(filter(values[names.GRADIENT_NORM].consumers().__contains__, graph)), b.nodes)
    take_over(values[names.GRADIENT_NORM], norm)
    take_over(values[names.WEIGHTS_SIZE], size)

    proposals = [y for node in updates for y in node.outputs]
    b.nodes, factor = [], values[names.NEW_FACTOR]
    factor = factor if names.MAX_GRAD_NORM in fixed else b.Mul(values[names.CLIPPING_FACTOR], factor)
    ports = [proposals[0].consumers()[0].inputs[0], factor]
    for node, gradient in zip(updates, gradients, strict=True):
        ports += node.inputs[0], gradient, *node.inputs[2:]
    joined = ir.Node(DOMAIN, JOINED[updates[0].op_type], ports, num_outputs=len(proposals))
    graph.extend([*b.nodes, joined])
    graph.outputs[:] = [values[roles.loss], norm, *(values[name] for name in moving)]
    for proposal, result in zip(proposals, joined.outputs, strict=True):
        for guard in proposal.consumers():
            take_over(guard.outputs[0], result)
    remove_unused(graph)
    graph.inputs[:] = [x for x in graph.inputs if x.uses() or x.is_initializer()]
    settle_names(graph)
    is_whole = set(graph.inputs).isdisjoint(clipped) and overwritable(graph, True).issuperset(roles.state)
    return part if is_whole else None
