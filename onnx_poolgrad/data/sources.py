"""Where batches come from: arrays, files, folders of images, and iterables."""

from onnx_poolgrad.data.images.folder import ImageFolder
from onnx_poolgrad.data.opening import Source, hold_out, locate, open_source
from onnx_poolgrad.data.samples import Batches, Samples
from onnx_poolgrad.data.splitting import carry_split
from onnx_poolgrad.data.streams import Stream

__all__ = [
    "Batches",
    "ImageFolder",
    "Samples",
    "Source",
    "Stream",
    "carry_split",
    "hold_out",
    "locate",
    "open_source",
]
