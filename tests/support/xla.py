"""Runs a model on XLA, as a trainer's session would."""

from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.runtime.placement import place
from onnx_poolgrad.runtime.sessions import Session


def run_on_xla(model, feeds):
    """All outputs of a ModelProto, by name and in order."""
    outputs = Session(load_model(model), feeds, place(1, ["xla"])).fetch({}, feeds)
    return {y.name: outputs[y.name] for y in model.graph.output}
