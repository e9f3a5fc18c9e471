"""Runs a model on stock onnxruntime."""

import onnxruntime

import onnx_poolgrad as pg


def open_session(model, library=True, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(pg.get_library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run_model(model, feeds, library=True):
    """All outputs of a ModelProto, by name and in order."""
    session = open_session(model, library)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
