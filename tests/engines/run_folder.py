"""Runs each model of a folder with nothing but onnxruntime: run_folder.py FOLDER [LIBRARY]."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

if __name__ == "__main__":
    folder, *libraries = sys.argv[1:]
    for path in Path(folder).glob("*.onnx"):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_profiling, options.profile_file_prefix = True, str(path)
        for library in libraries:
            options.register_custom_ops_library(library)
        session = ort.InferenceSession(str(path), options)
        with np.load(path.with_suffix(".in.npz")) as feeds:
            np.savez(path.with_suffix(".out.npz"), *session.run(None, dict(feeds)))
        events = json.loads(Path(session.end_profiling()).read_text())
        path.with_suffix(".ran.json").write_text(
            json.dumps([event["args"].get("op_name") for event in events])
        )
