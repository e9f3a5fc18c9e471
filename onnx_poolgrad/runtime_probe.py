"""Asks the installed onnxruntime what it can load."""

from __future__ import annotations

from collections.abc import Mapping

import onnx


def load_error(node: onnx.NodeProto, opsets: Mapping[str, int], ir_version: int = 8) -> str | None:
    """Why a model of this one node, with float inputs and outputs, does not load; None if it does."""
    import onnxruntime

    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
        for names in (node.input, node.output)
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "probe", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=ir_version,
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        return str(error)
    return None
