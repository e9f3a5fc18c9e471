"""Other engines, each behind `run(model, feeds) -> outputs`. The scripts in .ci/checks/ install them."""

import base64
import functools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort


class OpenVino:
    engine = "openvino"

    def __init__(self):
        import openvino

        self._core = openvino.Core()

    def run(self, model, feeds):
        # Where the CPU has bfloat16, OpenVINO computes in it unless told otherwise.
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = self._core.compile_model(self._core.read_model(model.SerializeToString()), "CPU", settings)
        taken = {name for port in compiled.inputs for name in port.names}
        results = compiled({name: array for name, array in feeds.items() if name in taken})
        return [results[index] for index in range(len(model.graph.output))]

    def close(self):
        pass


class Web:
    """onnxruntime-web's WebAssembly backend, in one Node process."""

    engine = "onnxruntime"

    def __init__(self):
        script = Path(__file__).with_name("run_in_node.mjs")
        self._node = subprocess.Popen(
            ["node", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, model, feeds):
        tensors = {
            name: {"type": array.dtype.name, "dims": array.shape, "data": _encoded(array.tobytes())}
            for name, array in feeds.items()
        }
        job = {"model": _encoded(model.SerializeToString()), "feeds": tensors}
        print(json.dumps(job), file=self._node.stdin, flush=True)
        answer = json.loads(self._node.stdout.readline())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return [
            np.frombuffer(base64.b64decode(tensor["data"]), tensor["type"]).reshape(tensor["dims"])
            for tensor in answer["outputs"]
        ]

    def close(self):
        self._node.communicate()


class WebGpu:
    """onnxruntime's WebGPU provider. It falls back to the CPU in silence, so each run notes what did."""

    engine = "webgpu"

    def __init__(self):
        self.on_gpu, self.on_cpu = [], []

    def run(self, model, feeds):
        with tempfile.TemporaryDirectory() as folder:
            options = ort.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/run"
            options.add_provider_for_devices([_webgpu_device()], {})
            session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
            try:
                outputs = session.run(None, feeds)
            finally:
                events = json.loads(Path(session.end_profiling()).read_text())
        kernels = [event["args"] for event in events if "provider" in event.get("args", {})]
        self.on_cpu = [kernel for kernel in kernels if kernel["provider"] == "CPUExecutionProvider"]
        self.on_gpu = [kernel for kernel in kernels if kernel["provider"] == "WebGpuExecutionProvider"]
        return outputs

    def close(self):
        pass


RUNNERS = {"openvino": OpenVino, "web": Web, "webgpu": WebGpu}


@functools.cache
def _webgpu_device():
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    assert devices, "the WebGPU provider found no adapter"
    return devices[0]


def _encoded(data):
    return base64.b64encode(data).decode()
