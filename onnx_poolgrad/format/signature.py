"""What export changes of a model's inputs, noted so that the inference model has the user's again."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.metadata import json_entry
from onnx_poolgrad.graph import known_values
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.facts import Dim, Fact, fact_of, may_equal
from onnx_poolgrad.graph.nodes import all_graphs, label, op_key
from onnx_poolgrad.graph.shape_inference import declare, infer_model
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.graph.walking import item_inputs, upstream

SIGNATURE_KEY = "onnx_poolgrad.signature"
OPENING_SCOPE = "open_batch"
"""Opens the names of the nodes that work out sizes from an opened batch axis."""


@dataclass
class Signature:
    inputs: list[str] = field(default_factory=list)
    """In the file's order, if any has a default."""
    defaults: dict[str, list[Dim] | None] = field(default_factory=dict)
    """The declared shapes of the inputs with defaults, which the step graph takes for stored tensors."""
    fixed: dict[str, int] = field(default_factory=dict)
    """The size that the file has in place of the opened batch axis's symbol."""

    @classmethod
    def of(cls, model: ir.Model) -> Signature:
        """Of a freshly read model. Up to IR 3 every constant had to be an input, and none could be fed."""
        inputs = model.graph.inputs if model.ir_version > 3 else []
        shapes = {name_of(value): fact_of(value).dims for value in inputs if value.is_initializer()}
        defaults = {name: None if dims is None else list(dims) for name, dims in shapes.items()}
        return cls(list(map(name_of, inputs)) if defaults else [], defaults)

    @classmethod
    def read(cls, step: ir.Model) -> Signature:
        with json_entry(step.metadata_props, SIGNATURE_KEY) as fields:
            return cls(**{name: type(empty)(fields.get(name, empty)) for name, empty in vars(cls()).items()})

    def write(self, step: ir.Model) -> None:
        if self != Signature():
            step.metadata_props[SIGNATURE_KEY] = json.dumps(dataclasses.asdict(self))

    def restore(self, model: ir.Model) -> None:
        """Takes a net whose only inputs are data."""
        graph = model.graph
        for name, dims in self.defaults.items():
            if (value := graph.initializers.get(name)) is not None and value.const_value is not None:
                stored = value.const_value.shape.numpy()
                value.dtype = value.const_value.dtype
                # A new last layer has other sizes than the file's.
                value.shape = ir.Shape(dims if dims is not None and may_equal(stored, dims) else stored)
                declare(value, fact_of(value))
                graph.inputs.append(value)
        places = {name: place for place, name in enumerate(self.inputs)}
        graph.inputs[:] = sorted(graph.inputs, key=lambda value: places.get(name_of(value), len(places)))
        if self.fixed:
            self._fix_batch(model)

    def _fix_batch(self, model: ir.Model) -> None:
        graph = model.graph
        for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
            if (dims := fact_of(value).dims) is not None:
                value.shape = ir.Shape(
                    [self.fixed.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
                )
                declare(value, Fact(value.dtype, fact_of(value).dims))
        infer_model(model)
        # Compilers for phones and NPUs want a Reshape's sizes as constants, as the user's file had them.
        b = Builder(model.opset_imports[""], OPENING_SCOPE)
        for node in graph:
            is_ours = label(node).startswith(f"{OPENING_SCOPE}/")
            if is_ours and (known := known_values.constant(node.outputs[0])) is not None:
                node.outputs[0].replace_all_uses_with(b.constant(known))
        graph.extend(b.nodes)
        tidy(model)


def switches(graph: ir.Graph) -> set[ir.Value]:
    """The values whose contents choose an If's branch. Taken for constants, they would lose the other one."""
    ifs = [node for body in all_graphs(graph) for node in body if op_key(node) == ("", "If")]
    found = upstream((value for node in ifs for value in node.inputs if value is not None), item_inputs)
    return {value for value in found if value.const_value is not None and value.const_value.size == 1}
