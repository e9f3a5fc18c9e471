"""Respells, without changing its meaning, what onnx-ir would drop or misread."""

from __future__ import annotations

import math

import numpy as np
import onnx

from onnx_poolgrad.errors import ModelError, UnsupportedError
from onnx_poolgrad.graph.domains import DOMAIN, MICROSOFT
from onnx_poolgrad.io.models.map_types import hide_map_types
from onnx_poolgrad.io.models.protos import all_bodies
from onnx_poolgrad.io.models.validation import check_tensor

MOST_DENSIFIED_BYTES = 2**30
_DEFAULT_DOMAIN_ALIAS = "ai.onnx"
_SQUEEZES = ("Squeeze", "Unsqueeze")


def normalise(model: onnx.ModelProto) -> None:
    densifier = _Densifier()
    _respell_imports(model)
    _drop_idle_import(model)
    _repair_description(model)
    hide_map_types(model.graph)
    for body in all_bodies(model):
        _repair_description(body)
        if isinstance(body, onnx.FunctionProto):
            _respell_imports(body)
            if body.domain == _DEFAULT_DOMAIN_ALIAS:
                body.domain = ""
        else:
            body.initializer.extend(densifier.dense(sparse) for sparse in body.sparse_initializer)
            body.ClearField("sparse_initializer")
        for node in body.node:
            _repair_description(node)
            if node.domain == _DEFAULT_DOMAIN_ALIAS:
                node.domain = ""
            _respell_deeploys_attributes(node)
            for attribute in node.attribute if node.op_type == "Constant" and not node.domain else ():
                if attribute.name == "sparse_value" and not attribute.ref_attr_name:
                    dense = densifier.dense(attribute.sparse_tensor)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense))


def _respell_imports(owner: onnx.ModelProto | onnx.FunctionProto) -> None:
    """Of a domain that is imported twice, onnx and onnxruntime both take the last version."""
    for entry in owner.opset_import:
        if entry.domain == _DEFAULT_DOMAIN_ALIAS:
            entry.domain = ""
    versions = {entry.domain: entry.version for entry in owner.opset_import}
    for entry in owner.opset_import:
        entry.version = versions[entry.domain]
    if not 1 <= versions.get("", 1) < 2**31:
        raise ModelError(f"there is no opset {versions['']}")


def _drop_idle_import(model: onnx.ModelProto) -> None:
    """Once our library is loaded, onnxruntime gives every model that it saves our domain, at version 1000."""
    if not any(node.domain == DOMAIN for body in all_bodies(model) for node in body.node):
        for entry in [
            entry for entry in model.opset_import if (entry.domain, entry.version) == (DOMAIN, 1000)
        ]:
            model.opset_import.remove(entry)


def _respell_deeploys_attributes(node: onnx.NodeProto) -> None:
    """Deeploy writes a node's description as an attribute, and a single axis as a bare number."""
    for attribute in list(node.attribute) if node.domain in ("", MICROSOFT) else ():
        if (attribute.name, attribute.type, attribute.ref_attr_name) == ("description", attribute.STRING, ""):
            node.doc_string = node.doc_string or attribute.s.decode(errors="backslashreplace")
            node.attribute.remove(attribute)
        elif (attribute.name, attribute.type) == ("axes", attribute.INT) and node.op_type in _SQUEEZES:
            attribute.CopyFrom(onnx.helper.make_attribute("axes", [attribute.i]))


def _repair_description(
    item: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto | onnx.NodeProto,
) -> None:
    """Exporters put source paths here, in any encoding. protobuf gives bytes for what is not UTF-8."""
    text: str | bytes = item.doc_string
    if isinstance(text, bytes):
        item.doc_string = text.decode(errors="backslashreplace")


class _Densifier:
    def __init__(self) -> None:
        self._bytes = 0

    def dense(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        name, shape = sparse.values.name, list(sparse.dims)
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise UnsupportedError(f"the sparse tensor {name!r} has external data; store it dense")
        check_tensor(sparse.values)
        check_tensor(sparse.indices)
        try:
            values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
            self._bytes += abs(math.prod(shape)) * values.itemsize
            if self._bytes > MOST_DENSIFIED_BYTES:
                raise UnsupportedError(
                    f"the sparse tensor {name!r} takes the dense total past the limit of 1 GiB"
                )
            if values.shape != indices.shape[:1] or indices.min(initial=0) < 0:
                raise ValueError("its indices do not match its values")
            dense = np.zeros(shape, values.dtype)
            dense.reshape(-1)[np.ravel_multi_index(indices.T, shape) if indices.ndim == 2 else indices] = (
                values
            )
            return onnx.numpy_helper.from_array(dense, name)
        except (IndexError, NotImplementedError, TypeError, ValueError) as fault:
            raise ModelError(f"the sparse tensor {name!r} is damaged: {fault}") from fault
