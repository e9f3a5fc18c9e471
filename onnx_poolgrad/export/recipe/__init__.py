"""Writes into a step graph how its gradients become updates."""

from onnx_poolgrad.export.recipe.wiring import add_recipe

__all__ = ["add_recipe"]
