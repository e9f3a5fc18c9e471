"""What a file tells a runtime that cannot compile it, such as the JavaScript package.

That is the engine for which it was written and, where that engine would not run the recorded net rightly,
the same net in forms that it does.
"""

from __future__ import annotations

import json

import onnx_ir as ir

from onnx_poolgrad.engines import ONNXRUNTIME
from onnx_poolgrad.errors import PoolGradError, quietly
from onnx_poolgrad.format.metadata import decode_model, encode_model
from onnx_poolgrad.graph import tidying, traits
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.nodes import attributes, model_nodes
from onnx_poolgrad.graph.shape_inference import infer_model
from onnx_poolgrad.inference.forward_record import FORWARD_KEY
from onnx_poolgrad.rewrites.backends.backend import Backend, Compilation
from onnx_poolgrad.rewrites.lower import reduced_axes

ENGINE_KEY = "onnx_poolgrad.engine"

_LOSS_PARTS = traits.CLASS_LOSSES | {"LogSoftmax"}
_SET_ASIDE = "set.aside"


def record_engine(model: ir.Model, portable: Backend) -> None:
    """`portable` writes standard operators for the model's engine."""
    metadata, is_default = model.metadata_props, portable.engine is ONNXRUNTIME
    metadata.pop(ENGINE_KEY, None)
    if not is_default:
        metadata[ENGINE_KEY] = portable.engine.name
    try:
        fields = json.loads(metadata[FORWARD_KEY])
        forward = decode_model(fields["model"])
    except Exception:  # There is no record, or a damaged one, which is reported to whoever needs it.
        return
    fields.pop("portable", None)
    needs_forms = not is_default or any(map(_needs_a_form, model_nodes(forward)))
    if _lower(forward, portable) if needs_forms else _count_from_front(forward):
        fields["portable"] = encode_model(forward)
    metadata[FORWARD_KEY] = json.dumps(fields)


def _needs_a_form(node: ir.Node) -> bool:
    if not node.op_type.endswith("Pool"):
        return node.domain == DOMAIN
    given = attributes(node)
    # onnxruntime refuses a pad that is as large as the kernel.
    pairs = zip(given.get("pads", ()), [*given.get("kernel_shape", ())] * 2, strict=False)
    is_overpadded = any(pad >= size for pad, size in pairs)
    return node.domain == DOMAIN or is_overpadded or given.get("auto_pad", "NOTSET") != "NOTSET"


def _count_from_front(forward: ir.Model) -> bool:
    if not any(map(reduced_axes.counts_from_back, forward.graph.all_nodes())):
        return False
    try:
        infer_model(forward)
    except PoolGradError:  # The step may do without the nodes at fault.
        return False
    has_changed = reduced_axes.count_from_front(forward)
    tidying.tidy(forward)
    return has_changed


def _lower(forward: ir.Model, backend: Backend) -> bool:
    """Whether the net has such a form; the step itself may do without the nodes that lack one."""
    job = Compilation(forward, backend)
    try:
        with quietly():  # The step gave them.
            job.run(backend.reading)
            # A trainer finds its labels and its accuracy by these nodes, so they stay as they are.
            for node in forward.graph:
                if node.op_type in _LOSS_PARTS and not node.domain:
                    node.domain, forward.opset_imports[_SET_ASIDE] = _SET_ASIDE, 1
            job.run(backend.passes)
    except PoolGradError:
        return False
    for node in forward.graph:
        if node.domain == _SET_ASIDE:
            node.domain = ""
    forward.opset_imports.pop(_SET_ASIDE, None)
    return True
