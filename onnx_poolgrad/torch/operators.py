"""Our operators, and ONNX's, as functions that PyTorch's exporter traces."""

from __future__ import annotations

from typing import Any

import onnxscript
from onnx.defs import OpSchema

from onnx_poolgrad.graph.domains import DOMAIN, DOMAIN_VERSION
from onnx_poolgrad.operators.registry import SCHEMAS

op: Any = onnxscript.opset18

_INDEX_TENSORS = ("x_shape", "Indices")
_LISTS = ("kernel_shape", "strides", "pads", "output_size")


def ours(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """Adds a node. Its schema is made for the call, which leaves onnx's registry as it is."""

    def parameters(names: tuple[str, ...]) -> list[OpSchema.FormalParameter]:
        return [OpSchema.FormalParameter(name, "I" if name in _INDEX_TENSORS else "T") for name in names]

    kinds = {name: OpSchema.AttrType.INTS if name in _LISTS else OpSchema.AttrType.INT for name in attributes}
    schema = OpSchema(
        op_type,
        DOMAIN,
        DOMAIN_VERSION,
        inputs=parameters(SCHEMAS[op_type].inputs),
        outputs=parameters(SCHEMAS[op_type].outputs),
        type_constraints=[
            ("T", [f"tensor({name})" for name in ("float", "double", "float16", "bfloat16")], ""),
            ("I", ["tensor(int64)"], ""),
        ],
        attributes=[OpSchema.Attribute(name, kind) for name, kind in kinds.items()],
    )
    opset = onnxscript.values.Opset(DOMAIN, DOMAIN_VERSION)
    return onnxscript.values.Op(opset, op_type, schema)(*inputs, **attributes)
