"""What a back end is, and how its passes are run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_poolgrad.engines import ONNXRUNTIME, Engine
from onnx_poolgrad.graph.editing import Refusals, Rule
from onnx_poolgrad.graph.tidying import Unused
from onnx_poolgrad.rewrites.dumping import dump
from onnx_poolgrad.rewrites.options import RewriteOptions

Pass = Callable[["Compilation"], None]
"""Edits the model. The function's name is the pass's."""
Forms = Callable[[ir.Node], Rule | None]
"""Names the rule that may have another form for a node."""


@dataclass(frozen=True)
class Backend:
    """What a runtime can run, and the passes that bring a graph there."""

    name: str
    reading: tuple[Pass, ...]
    """From a file to a gradient graph. Export builds one itself, and skips these."""
    passes: tuple[Pass, ...]
    forms: tuple[Forms, ...]
    """For the pass `lower`: what replaces the standard nodes that the runtime lacks or gets wrong."""
    engine: Engine = ONNXRUNTIME
    runs: Callable[[ir.Node], bool] = lambda node: False
    """Whether it runs this node of ours itself. The others get their standard form."""
    is_standard: bool = False
    """Whether it writes only operators of ONNX's default domain."""
    has_kernels: bool = False
    """Whether it runs on the CPU with our native library, and so takes a file of any target as it is."""
    compiles_graphs: bool = False
    """Whether it makes one program of a whole graph of our operators, for each shape of the data."""
    keeps_node_order: bool = False
    """Whether it runs node by node. One that compiles whole graphs may read a buffer at any time."""
    wants_static_shapes: bool = False
    """Whether it leaves the arithmetic of open sizes to the CPU, so that each shape is worth a session."""
    whole: Backend | None = None
    """If it converts only a part of the graph, the back end that converts all."""

    @property
    def target(self) -> str:
        """As users name it."""
        return "standard" if self.is_standard else self.name

    @property
    def takes_fused(self) -> bool:
        """Whether it runs the custom target's fused layers as such, in either precision."""
        return self.has_kernels or self.compiles_graphs

    def without(self, *dropped: Pass | Forms) -> Backend:
        return replace(
            self,
            reading=tuple(step for step in self.reading if step not in dropped),
            passes=tuple(step for step in self.passes if step not in dropped),
            forms=tuple(form for form in self.forms if form not in dropped),
        )


@dataclass
class Compilation:
    """A model on its way through a back end's passes."""

    model: ir.Model
    backend: Backend
    options: RewriteOptions = field(default_factory=RewriteOptions)
    refusals: Refusals = field(default_factory=Refusals)
    spared: Unused = ()
    """What was unused in the file, which is not ours to remove."""
    is_fused: bool = False

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def run(self, passes: Iterable[Pass]) -> None:
        for step in passes:
            step(self)
            dump(self.model, f"{self.backend.name}-{step.__name__}")
