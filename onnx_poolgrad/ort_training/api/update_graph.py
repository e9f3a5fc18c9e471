"""Makes an optimizer model, which works on sequences, a graph with an input and a `_next` for each tensor."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_poolgrad.autodiff.sequences import listed_items
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.format.keys import NEXT_SUFFIX
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.editing import Refusals
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.io.files import AnyPath
from onnx_poolgrad.io.models import load_model
from onnx_poolgrad.ort_training.errors import ApiError
from onnx_poolgrad.ort_training.onnxblock.optim import CLIPPER, GRADIENTS, MOMENT_INPUTS, RATE, STEP, WEIGHTS
from onnx_poolgrad.rewrites.pipeline import rewrite_in_place
from onnx_poolgrad.rewrites.read.state import expose_updates

NORMS = "norms"


def read_update(path: AnyPath, weights: Sequence[ir.Value]) -> ir.Model:
    """Item i of a sequence is the input `<sequence>/<i>`, with the type and shape of `weights[i]`."""
    model = _with_results(path)
    graph, lists = model.graph, {}
    for old in [value for value in graph.inputs if value.name not in (RATE, STEP)]:
        items = [ir.val(f"{old.name}/{index}", w.dtype, w.shape) for index, w in enumerate(weights)]
        lists[name_of(old) + NEXT_SUFFIX] = items
        graph.inputs.remove(old)
        graph.inputs.extend(items)
        graph.insert_before(graph[0], ir.node("SequenceConstruct", items, outputs=[old]))
    rewrite_in_place(model)
    b, results = Builder(model.opset_imports[""], "item"), []
    for sequence in [value for value in graph.outputs if value.name in lists]:
        known = listed_items(sequence)  # None in a model that `rewrite` has given loops
        for index, old in enumerate(lists[name_of(sequence)]):
            new = known[index] if known else b.SequenceAt(sequence, index)
            new.name = name_of(old) + NEXT_SUFFIX
            results.append(b.shaped_like(new, old))
    graph.extend(b.nodes)
    graph.outputs[:] = results
    tidy(model)
    return model


def trial_of(update: ir.Model) -> ir.Model:
    """A graph that keeps none of the update's results, and gives the vector of their NORMS."""
    trial = update.clone()
    graph, norms = trial.graph, []
    for index, result in enumerate(graph.outputs):
        norms.append(ir.val(f"{NORMS}/{index}"))
        node = ir.node("L2Norm", [result], domain=DOMAIN, outputs=norms[-1:])
        graph.insert_after(result.producer() or graph[-1], node)  # So that the result dies at once.
    graph.outputs[:] = [ir.val(NORMS)]
    graph.append(ir.node("Concat", norms, {"axis": 0}, outputs=graph.outputs))
    rewrite_in_place(trial)
    return trial


def _with_results(path: AnyPath) -> ir.Model:
    """The model, with a `_next` output for each sequence that it changes."""
    model = load_model(path)
    names = {value.name for value in model.graph.inputs}
    if not {RATE, WEIGHTS, GRADIENTS} <= names <= {RATE, STEP, WEIGHTS, GRADIENTS, *MOMENT_INPUTS}:
        raise ApiError(f"{path} is no optimizer model: it must take {RATE}, {WEIGHTS} and {GRADIENTS}")
    for node in model.graph:
        # Clipping changes the stored gradients too.
        if node.op_type == CLIPPER and (source := node.inputs[0]) is not None and source.name == GRADIENTS:
            (clipped,) = node.outputs
            clipped.name, clipped.type = GRADIENTS + NEXT_SUFFIX, source.type
            model.graph.outputs.append(clipped)
    expose_updates(model, refusals := Refusals())
    refusals.raise_any("cannot convert the model")
    if WEIGHTS + NEXT_SUFFIX not in map(name_of, model.graph.outputs):
        raise ApiError(f"{path} is no optimizer model: it does not update {WEIGHTS}")
    return model
