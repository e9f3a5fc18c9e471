"""The version of our files, and the suffixes that tie an output to its input."""

FORMAT_KEY = "onnx_poolgrad.format"
FORMAT_VERSION = 2

GRAD_SUFFIX = "_grad"
NEXT_SUFFIX = "_next"
