"""An onnx ReferenceEvaluator that knows our operators."""

from __future__ import annotations

import os

import onnx
import onnx.inliner
from onnx.reference import ReferenceEvaluator

from onnx_poolgrad.reference.operators import OPERATORS
from onnx_poolgrad.schemas import DOMAIN


def evaluator(model_or_path: onnx.ModelProto | str | os.PathLike[str]) -> ReferenceEvaluator:
    if isinstance(model_or_path, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(model_or_path)
    else:
        model = onnx.load(model_or_path)
    others = [function for function in model.functions if function.domain != DOMAIN]
    del model.functions[:]
    model.functions.extend(others)
    if others:
        model = onnx.inliner.inline_local_functions(model)
    return ReferenceEvaluator(model, new_ops=list(OPERATORS))
