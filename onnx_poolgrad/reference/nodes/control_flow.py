"""Loop and Scan. onnx.reference skips a Loop that has no condition, misshapes stacked outputs, and scans
only forwards along axis 0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.reference.arrays import Array


class _WithBody(OpRun):
    op_schema = None
    body: ReferenceEvaluator

    def need_context(self) -> bool:
        return True

    def step(self, context: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
        return list(self.body.run(None, {**context, **dict(zip(self.body.input_names, inputs, strict=True))}))

    def stack(self, steps: Sequence[Sequence[Any]], output: int) -> Array:
        """One of the body's outputs over all steps. With no steps, only its declaration tells its shape."""
        if steps:
            return np.stack([outputs[output] for outputs in steps])
        declared = self.body.output_types[output].tensor_type
        shape = (0, *(dimension.dim_value for dimension in declared.shape.dim))
        return np.zeros(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))


class Loop(_WithBody):
    def _run(self, *inputs: Any, context: Mapping[str, Any], **_: Any) -> tuple[Any, ...]:
        limit, condition, *state = inputs
        go_on = np.array(True) if condition is None else condition
        steps: list[list[Any]] = []
        while go_on.item() and (limit is None or len(steps) < limit.item()):
            outputs = self.step(context, [np.array(len(steps), np.int64), go_on, *state])
            state = outputs[1 : 1 + len(state)]
            # Given a trip count and no condition, the loop ignores the body's.
            if condition is not None or limit is None:
                go_on = outputs[0]
            steps.append([None] * (1 + len(state)) + outputs[1 + len(state) :])
        stacked = range(1 + len(state), len(self.body.output_names))
        return *state, *(self.stack(steps, output) for output in stacked)


class Scan(_WithBody):
    def _run(self, *inputs: Any, context: Mapping[str, Any], **attributes: Any) -> tuple[Any, ...]:
        if self.run_params["opsets"][""] < 9:
            raise UnsupportedError("Scan is supported from opset 9")

        def setting(name: str, index: int) -> int:
            return int(attributes[name][index]) if attributes.get(name) else 0

        carried = len(inputs) - attributes["num_scan_inputs"]
        state, steps = list(inputs[:carried]), []
        sequences = [
            np.moveaxis(x, setting("scan_input_axes", i), 0)[
                :: -1 if setting("scan_input_directions", i) else 1
            ]
            for i, x in enumerate(inputs[carried:])
        ]
        for items in zip(*sequences, strict=True):
            outputs = self.step(context, [*state, *map(np.asarray, items)])
            state = outputs[:carried]
            steps.append([None] * carried + outputs[carried:])
        for i in range(len(self.body.output_names) - carried):
            stacked = self.stack(steps, carried + i)[:: -1 if setting("scan_output_directions", i) else 1]
            state.append(np.moveaxis(stacked, 0, setting("scan_output_axes", i)))
        return tuple(state)
