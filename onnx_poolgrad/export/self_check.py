"""Compares what export made with the user's own file, on plain onnxruntime and a made-up batch.

It is a net for faults of ours that nobody would see. Where the file is large, or does not run on made-up
data, there is nothing to compare with.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from onnx_poolgrad.errors import PoolGradError, UnsupportedError, quietly
from onnx_poolgrad.export.inference_model import inference_model
from onnx_poolgrad.format.interface import LOSS, name_of
from onnx_poolgrad.format.keys import GRAD_SUFFIX, NEXT_SUFFIX
from onnx_poolgrad.format.recipe import GRADIENT_NORM, RUN_SEED, STATUS
from onnx_poolgrad.format.roles import SEED
from onnx_poolgrad.graph.builder import Builder
from onnx_poolgrad.graph.domains import DOMAIN
from onnx_poolgrad.graph.drawing import is_random
from onnx_poolgrad.graph.extraction import extract, named_values
from onnx_poolgrad.graph.facts import is_float
from onnx_poolgrad.graph.nodes import attributes, captured, inner_nodes
from onnx_poolgrad.graph.pytorch_calls import call_of, differs_in_eval
from onnx_poolgrad.graph.tidying import tidy
from onnx_poolgrad.graph.walking import downstream
from onnx_poolgrad.operators.dropout import KEY_LENGTH
from onnx_poolgrad.operators.registry import SCHEMAS
from onnx_poolgrad.probing.decoders import made_up_prompt
from onnx_poolgrad.probing.inputs import is_mask, other_samples
from onnx_poolgrad.probing.runs import Arrays, Probe, distance, nudged, stored_bytes, tolerance_of
from onnx_poolgrad.rewrites.recognise.logarithms import may_be_inexact
from onnx_poolgrad.runtime.library import find_library

_MOST_STORED_BYTES = 2**27
_MOST_INPUT_ELEMENTS = 2**23
_SECONDS = 10
_NOISE_MARGIN = 30
_LEAST_SCALE = 1e-2
"""A saturated activation gives next to nothing, but rounds as its input does."""
_WAY_OUT = "; this is a fault of onnx-poolgrad's. If you have made sure that it does no harm, pass --no-check"


class SelfCheck:
    def __init__(self, model: ir.Model, is_wanted: bool) -> None:
        """Takes the model as it was read."""
        self._file = model.clone() if is_wanted and stored_bytes(model) <= _MOST_STORED_BYTES else None
        self._in_training: set[str] = set()
        self._in_inference: set[str] = set()
        self._tolerance = 0.0

    def note_forward(self, model: ir.Model, fresh: Collection[ir.Value]) -> None:
        """Finds the tensors that must be as in the file: those that no noise or `fresh` layer reaches."""
        if self._file is None:
            return
        theirs, ours = self._file.graph, model.graph
        _stop_dropout(theirs)
        same = named_values(theirs).keys() - _reached(theirs, _is_not_as_meant) - _reached(ours, roots=fresh)
        normalised = _reached(theirs, _uses_batch), _reached(ours, _uses_batch)
        computed = {name_of(y) for node in ours for y in node.outputs if is_float(y)}
        self._in_training = (same & computed) - (normalised[0] ^ normalised[1]) - {LOSS}
        self._in_inference = same - normalised[0] - _reached(ours, differs_in_eval)
        self._tolerance = tolerance_of(named_values(ours).values())

    def compare(self, step: ir.Model, has_inference_model: bool, is_decoder: bool = False) -> None:
        """Raises UnsupportedError if the step's forward pass or its inference model is not the file's."""
        if (file := self._file) is None:
            return
        steady = step.clone()
        _stop_dropout(steady.graph)
        seeds = [value for value in steady.graph.inputs if value.name in (SEED, RUN_SEED)]
        last = _last_of(steady.graph, self._in_training - _reached(steady.graph, is_random, seeds))
        values = named_values(file.graph)
        file.graph.outputs.extend([values[name] for name in last if not values[name].is_graph_output()])
        # One session at a time, as each has its own copy of the weights.
        open_file = functools.partial(Probe, file, is_literal=True, seconds=_SECONDS)
        try:
            given = made_up_prompt(file) if is_decoder else {}
            feeds, expected = open_file().first_run(file, given, _MOST_INPUT_ELEMENTS)
        except PoolGradError:
            return

        def difference(model: ir.Model, names: Collection[str]) -> str | None:
            """Rounding can tip a Round or a TopK, so it counts only if a second batch shows it too."""
            ours = Probe(model, seconds=_SECONDS)
            if not (suspects := self._distances(ours.run(feeds), expected, names)):
                return None
            second = other_samples(feeds, [name for name in feeds if not is_mask(name)], 1)
            wanted, noise = map(open_file().run, (second, nudged(second)))
            for name, far in self._distances(ours.run(second), wanted, suspects).items():
                if far > _NOISE_MARGIN * distance(noise[name], wanted[name]):
                    off = f"{far:.2%} off what onnxruntime computes from the model"
                    return f"{name!r} is {off}, on a made-up batch"
            return None

        found = None
        # A step that cannot run says so itself, at once. Some are meant for other engines.
        with contextlib.suppress(PoolGradError):
            found = difference(_forward_part(steady, last), last) if last else None
        if found:
            raise UnsupportedError(f"in the training step, {found}{_WAY_OUT}")
        if has_inference_model:
            try:
                with quietly():
                    found = difference(inference_model(step), self._in_inference)
            except PoolGradError as fault:
                # It is not our fault if onnxruntime's optimiser, or the time limit, stops the file too.
                with contextlib.suppress(PoolGradError):
                    Probe(file, seconds=_SECONDS / 2).run(feeds)
                    found = str(fault)
        if found:
            raise UnsupportedError(f"in the inference model, {found}{_WAY_OUT}")

    def _distances(self, got: Arrays, expected: Arrays, names: Collection[str]) -> dict[str, float]:
        floats = [name for name in got if name in names and expected[name].dtype.kind in "fV"]
        distances = {name: distance(got[name], expected[name], _LEAST_SCALE) for name in floats}
        return {name: far for name, far in distances.items() if far > self._tolerance}


def _stop_dropout(graph: ir.Graph) -> None:
    """Without the library our nodes run as their fallbacks, which have the ratio built in."""
    for node in list(graph.all_nodes()):
        if node.op_type == "Dropout":
            node.resize_inputs(1)
        elif node.domain == DOMAIN and "ratio" in node.attributes and node.graph and find_library():
            b = Builder(graph.opset_imports[""], "key")
            node.attributes.add(ir.AttrFloat32("ratio", 0.0))
            node.replace_input_with(SCHEMAS[node.op_type].inputs.index("key"), b.constant([0] * KEY_LENGTH))
            node.graph.insert_before(node, b.nodes)


def _is_not_as_meant(node: ir.Node) -> bool:
    """Whether onnxruntime's result of a node in the user's file is no yardstick."""
    if node.op_type == "SoftmaxCrossEntropyLoss":  # PyTorch's exporter only notes its smoothing.
        return bool(call_of(node).argument(5, "label_smoothing"))
    return is_random(node) or may_be_inexact(node)


def _uses_batch(node: ir.Node) -> bool:
    """Before opset 14, a BatchNorm's further outputs put it in training mode."""
    return "BatchNorm" in node.op_type and (
        len(node.outputs) > 1 or bool(attributes(node).get("training_mode"))
    )


def _reached(
    graph: ir.Graph,
    is_source: Callable[[ir.Node], bool] = lambda node: False,
    roots: Collection[ir.Value] = (),
) -> set[str]:
    sources = [y for node in graph if any(map(is_source, (node, *inner_nodes(node)))) for y in node.outputs]
    return set(map(name_of, downstream(graph, [*roots, *sources])))


def _last_of(step: ir.Graph, names: Collection[str]) -> list[str]:
    """The tensors among `names` that come last on the way to the loss. Fusion leaves few others."""
    results = (y for y in step.outputs if y.name not in (GRADIENT_NORM, STATUS))
    needed: set[ir.Value | None] = {y for y in results if not name_of(y).endswith((GRAD_SUFFIX, NEXT_SUFFIX))}
    found = []
    for node in reversed(step):
        wanted = [output for output in node.outputs if output in needed]
        found += [name_of(output) for output in wanted if output.name in names]
        if any(output.name not in names for output in wanted):
            needed.update(node.inputs, captured(node))
    return found


def _forward_part(step: ir.Model, names: Sequence[str]) -> ir.Model:
    part = extract(step, names)
    called = {node.op_identifier() for node in part.graph.all_nodes()}
    for identifier in [key for key in part.functions if key not in called]:
        del part.functions[identifier]
    tidy(part)
    return part
