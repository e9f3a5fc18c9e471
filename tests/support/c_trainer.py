"""The C trainer, through ctypes."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import onnx_poolgrad as pg


class CError(Exception):
    pass


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("type", c_int), ("dims", POINTER(c_int64))),
        *(("rank", c_size_t), ("data", c_void_p), ("bytes", c_size_t)),
    )

    def described(self):
        return self.name.decode(), (onnx.helper.tensor_dtype_to_np_dtype(self.type), self.dims[: self.rank])


def runtime_path():
    """onnxruntime's wheel has its C library too."""
    folder = Path(onnxruntime.__file__).parent / "capi"
    return next(x for pattern in ("libonnxruntime.*", "onnxruntime.dll") for x in folder.glob(pattern))


@functools.cache
def libraries():
    runtime, library = ctypes.CDLL(str(runtime_path())), ctypes.CDLL(str(pg.get_library_path()))
    runtime.OrtGetApiBase.restype = library.poolgrad_open.restype = c_void_p
    library.poolgrad_last_error.restype = c_char_p
    return c_void_p(runtime.OrtGetApiBase()), library


class CTrainer:
    def __init__(self, bundle, threads=1):
        base, self.library = libraries()
        self.handle = c_void_p(self.library.poolgrad_open(base, str(bundle).encode(), threads))
        if not self.handle:
            raise CError(self.library.poolgrad_last_error().decode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.poolgrad_close(self.handle)

    def call(self, name, *arguments):
        if getattr(self.library, f"poolgrad_{name}")(self.handle, *arguments):
            raise CError(self.library.poolgrad_last_error().decode())

    def feed(self, batch):
        for name, given in batch.items():
            x = np.asarray(given, order="C")
            kind, dims = onnx.helper.np_dtype_to_tensor_dtype(x.dtype), (c_int64 * x.ndim)(*x.shape)
            self.call("feed", name.encode(), kind, dims, c_size_t(x.ndim), c_void_p(x.ctypes.data))

    def step(self, batch):
        self.feed(batch)
        self.call("step", byref(loss := c_float()))
        return loss.value

    def evaluate(self, batch):
        self.feed(batch)
        self.call("evaluate", byref(loss := c_float()), byref(accuracy := c_float()))
        return loss.value, accuracy.value

    def listed(self, function):
        self.call(function, byref(first := POINTER(Tensor)()), byref(count := c_size_t()))
        return first[: count.value]

    def predict(self, batch):
        self.feed(batch)
        found = [(*x.described(), ctypes.string_at(x.data, x.bytes)) for x in self.listed("predict")]
        return {name: np.frombuffer(data, dtype).reshape(dims) for name, (dtype, dims), data in found}

    def weights(self):
        kinds = dict(map(Tensor.described, self.listed("weights")))
        arrays = {name: np.empty(dims, dtype) for name, (dtype, dims) in kinds.items()}
        for name, x in arrays.items():
            self.call("get_weight", name.encode(), c_void_p(x.ctypes.data), c_size_t(x.nbytes))
        return arrays

    def set_weight(self, name, x):
        self.call("set_weight", name.encode(), c_void_p(x.ctypes.data), c_size_t(x.nbytes))

    def steps(self):
        self.call("steps", byref(steps := c_int64()))
        return steps.value
