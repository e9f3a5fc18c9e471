"""Runs a graph on the CPU whose few numbers stay bound, as binding them would cost more than their nodes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.format.roles import SEED
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Buffers, Session, to_buffers


class ScalarSession:
    """The `scalars` among the inputs hold 0 until they are fed. The `state` moves in place, where it can."""

    def __init__(self, part: ir.Model, scalars: Collection[str], state: Buffers, on: Placement | int) -> None:
        inputs = [x for x in part.graph.inputs if x.name in scalars]
        outputs = [y for y in part.graph.outputs if name_of(y).removesuffix(NEXT_SUFFIX) not in state]
        self._inputs, self._outputs = (
            {name_of(x): np.zeros(x.shape.numpy() if x.shape else (), dtype_of(x).numpy()) for x in values}
            for values in (inputs, outputs)
        )
        self._bound = state | to_buffers(self._inputs | self._outputs)
        self._session = Session(part, [*self._bound, SEED], on)

    def run(self, scalars: Mapping[str, npt.ArrayLike], data: Mapping[str, Array]) -> dict[str, Array]:
        for name, array in self._inputs.items():
            array[...] = scalars.get(name, 0)
        self._session.advance(self._bound, data, {})
        return {name: array.copy() for name, array in self._outputs.items()}
