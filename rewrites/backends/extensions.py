"""The NumPy reference as onnxruntime-extensions Python operators.

Each of our nodes calls a model-local function, whose body casts what a Python operator cannot take, calls
it, and fails the run if it reported a fault. An exception that left the operator would abort the process.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_poolgrad.errors import PoolGradError, needing_extra
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import CONTRIB_DOMAIN, DOMAIN, PYTHON_DOMAIN
from onnx_poolgrad.graph.editing import Refusals, Replacement, expand, forms_of
from onnx_poolgrad.graph.nodes import attributes, dtype_of, model_nodes, required_inputs
from onnx_poolgrad.operators.guards import checked
from onnx_poolgrad.operators.registry import INTEGER_TYPES, SCHEMAS, in_any_type
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.backends.functions import add_functions

if TYPE_CHECKING:
    import onnxruntime

Array = npt.NDArray[Any]

_PREFIX = "PoolGrad"
_COMPLAINT = "the_Python_kernel_failed_and_logged_why"
_log = logging.getLogger("onnx_poolgrad")


def uses_extensions(model: ir.Model) -> bool:
    """Whether a session on this model needs `register`."""
    return any(node.domain in (PYTHON_DOMAIN, CONTRIB_DOMAIN) for node in model_nodes(model))


def register(options: onnxruntime.SessionOptions) -> None:
    """Makes our Python operators known to sessions opened with these options."""
    with needing_extra("extensions", "the extensions target"):
        import onnxruntime_extensions
    _declare_operators()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())


def write_python_calls(job: Compilation) -> None:
    add_functions(job.model, PYTHON_DOMAIN, _write_body, job.refusals)


def _write_body(body: ir.Model, refusals: Refusals) -> None:
    calls = forms_of(DOMAIN, **dict.fromkeys(SCHEMAS, _python_call))
    expand(body.graph, body.opset_imports[""], calls, refusals)


def _python_call(b: Builder, node: ir.Node) -> Replacement:
    schema = SCHEMAS[node.op_type]
    inputs = required_inputs(node, len(schema.inputs))
    wide = b.accumulator_type(inputs[0])
    *results, faults = b.multi(
        _python_name(node.op_type, wide),
        *(
            b.cast(value, INTEGER_TYPES.get(name, wide))
            for name, value in zip(schema.inputs, inputs, strict=True)
        ),
        outputs=len(schema.outputs) + 1,
        domain=CONTRIB_DOMAIN,
        # A Python operator takes no lists, and each attribute that it declares is mandatory.
        settings=json.dumps(attributes(node), sort_keys=True),
    )
    faults.dtype = ir.DataType.INT64
    for name, result in zip(schema.outputs, results, strict=True):
        result.dtype = INTEGER_TYPES.get(name, wide)
    # Nothing may read any result of a failed call. onnxruntime cannot multiply bytes, as the check does.
    safe = (b.cast(y, ir.DataType.INT64) if y.dtype == ir.DataType.UINT8 else y for y in results)
    return [
        b.cast(checked(b, result, [faults], _COMPLAINT), INTEGER_TYPES.get(name, dtype_of(inputs[0])))
        for name, result in zip(schema.outputs[: len(node.outputs)], safe, strict=False)
    ]


def _python_name(op_type: str, dtype: ir.DataType) -> str:
    return f"{_PREFIX}{op_type}_{dtype.short_name()}"


@functools.cache
def _declare_operators() -> None:
    """All at once and only once: a later declaration breaks the sessions that are already open."""
    from onnxruntime_extensions import PyCustomOpDef, onnx_op

    for op_type, schema in SCHEMAS.items():
        if schema.has_kernel is not in_any_type:
            continue
        for dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            # Its type numbers are ONNX's.
            inputs, outputs = (
                [INTEGER_TYPES.get(name, dtype) for name in names]
                for names in (schema.inputs, schema.outputs)
            )
            onnx_op(
                op_type=_python_name(op_type, dtype),
                inputs=[int(item) for item in inputs],
                outputs=[*(int(item) for item in outputs), PyCustomOpDef.dt_int64],
                attrs={"settings": PyCustomOpDef.dt_string},
            )(_kernel(op_type, outputs))


def _kernel(op_type: str, output_types: list[ir.DataType]) -> Callable[..., tuple[Array, ...]]:
    from onnx_poolgrad import reference  # Only this target needs it in memory.

    def kernel(*inputs: Array, settings: str) -> tuple[Array, ...]:
        try:
            results = reference.FUNCTIONS[op_type](*inputs, **json.loads(settings))
            outputs = results if isinstance(results, tuple) else (results,)
            return *(np.ascontiguousarray(output) for output in outputs), np.zeros(1, np.int64)
        except BaseException as fault:  # Ctrl-C and a debugger's "quit" too
            _log.error("%s", str(fault) or op_type, exc_info=not isinstance(fault, PoolGradError))
            return *(np.zeros(1, dtype.numpy()) for dtype in output_types), np.ones(1, np.int64)

    return kernel
