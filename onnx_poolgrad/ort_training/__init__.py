"""The Python API of onnxruntime-training 1.19, on stock onnxruntime. Import it for `onnxruntime.training`."""

from onnx_poolgrad.ort_training import api, artifacts, onnxblock

__all__ = ["api", "artifacts", "onnxblock"]


def __getattr__(name: str) -> object:
    if name in ("ORTModule", "amp", "optim", "ortmodule"):
        raise ImportError(
            f"onnx_poolgrad has no {name}, which speeds up training inside PyTorch; "
            "onnx_poolgrad.torch.export_module takes a PyTorch module to ONNX"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
