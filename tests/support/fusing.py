"""Compiles a forward model for our kernels, as `predict` does."""

from onnx_poolgrad.graph import traits
from onnx_poolgrad.io.models import load_model, to_proto
from onnx_poolgrad.rewrites.backends.backend import Compilation
from onnx_poolgrad.rewrites.backends.catalogue import CUSTOM


def fused(model):
    editable = load_model(model)
    Compilation(editable, CUSTOM).run([*CUSTOM.reading, *CUSTOM.passes])
    return to_proto(editable)


def work(model):
    idle = traits.VIEWS | {"Constant"}
    return [node.op_type for node in model.graph.node if node.op_type not in idle]
