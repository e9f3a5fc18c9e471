"""Reverse-mode differentiation of ONNX graphs. Only `register_gradient` is public."""

from onnx_poolgrad.autodiff.driver import differentiate
from onnx_poolgrad.autodiff.forward import prepare_forward, simplify_forward
from onnx_poolgrad.autodiff.reach import Role, find_roles
from onnx_poolgrad.autodiff.registry import register_gradient
from onnx_poolgrad.discovery import import_all

import_all("onnx_poolgrad.autodiff.rules")

__all__ = [
    "Role",
    "differentiate",
    "find_roles",
    "prepare_forward",
    "register_gradient",
    "simplify_forward",
]
