"""Which nodes draw random numbers."""

from __future__ import annotations

import onnx_ir as ir

from onnx_poolgrad.graph import traits
from onnx_poolgrad.graph.known_values import constant_list
from onnx_poolgrad.graph.nodes import optional_input


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        training = optional_input(node, 2)
        return training is not None and [0] not in map(constant_list, node.inputs[1:])
    return not node.domain and node.op_type in traits.RANDOM
