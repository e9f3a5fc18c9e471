"""Where batches come from: arrays, files, folders of images, and iterables."""

from onnx_poolgrad.training.sources.image_folder import ImageFolder
from onnx_poolgrad.training.sources.opening import Source, hold_out, locate, open_source
from onnx_poolgrad.training.sources.samples import Batches, Samples
from onnx_poolgrad.training.sources.splitting import carry_split
from onnx_poolgrad.training.sources.streams import Stream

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
