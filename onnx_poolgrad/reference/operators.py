"""The table of operators that the evaluator runs itself, as onnx `OpRun` classes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from onnx.reference.op_run import OpRun

from onnx_poolgrad.reference import forward_pools, pooling
from onnx_poolgrad.schemas import DOMAIN

Function = Callable[..., Any]


class FunctionOp(OpRun):
    """Runs a NumPy function on a node's inputs, with the node's attributes as keywords."""

    # onnx would fill in defaults from the newest schema of that name, whatever the domain and opset.
    op_schema = None
    function: ClassVar[Function]

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            outputs = type(self).function(*inputs, **attributes)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def _classes(domain: str, functions: Mapping[str, Function]) -> list[type[OpRun]]:
    return [
        type(op_type, (FunctionOp,), {"op_domain": domain, "function": function, "__doc__": function.__doc__})
        for op_type, function in functions.items()
    ]


_STANDARD: Mapping[str, Function] = {
    "AveragePool": forward_pools.average_pool,
    "GlobalAveragePool": forward_pools.global_average_pool,
    "GlobalLpPool": forward_pools.global_lp_pool,
    "GlobalMaxPool": forward_pools.global_max_pool,
    "LpPool": forward_pools.lp_pool,
    "MaxPool": forward_pools.max_pool,
    "MaxUnpool": forward_pools.max_unpool,
}

OPERATORS = (*_classes(DOMAIN, pooling.FUNCTIONS), *_classes("", _STANDARD))
