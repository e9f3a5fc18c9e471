"""Our operators, a folder for each family. A module lists its records in OPERATORS."""

from onnx_poolgrad.discovery import import_all
from onnx_poolgrad.operators.registry import register

for _module in import_all(__name__):
    for _operator in getattr(_module, "OPERATORS", ()):
        register(_operator)
