"""The version of our files, the key of class names, and the suffixes that tie an output to its input."""

FORMAT_KEY = "onnx_poolgrad.format"
FORMAT_VERSION = 2
SCALARS_KEY = "onnx_poolgrad.scalars"
"""In a state file, the recipe's settings and counters."""

CLASS_NAMES_KEY = "class_names"

GRAD_SUFFIX = "_grad"
NEXT_SUFFIX = "_next"
