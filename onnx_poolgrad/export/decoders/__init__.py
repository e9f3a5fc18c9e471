"""Turns a language model that generates with a cache into one that reads whole texts.

The step graph trains that simpler net. The inference model is the user's own, which is recorded beforehand.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs, simplify_forward
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.decoders import branches, padding
from onnx_poolgrad.export.losses.options import LossOptions
from onnx_poolgrad.export.patterns import Finder
from onnx_poolgrad.format.interface import Interface, name_of
from onnx_poolgrad.graph.builder import Builder, WeightKeepingBuilder
from onnx_poolgrad.graph.decoders import (
    MASK,
    PAST_INPUTS,
    POSITIONS,
    DecoderInputs,
    decoder_inputs,
    empty_sizes,
    is_called_cache,
)
from onnx_poolgrad.graph.facts import dims_of, is_float, listed_dims
from onnx_poolgrad.graph.matching import match, op
from onnx_poolgrad.graph.nodes import attributes, label, op_key, rank_of
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION, without_padding
from onnx_poolgrad.graph.shape_inference import infer_model, refresh
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import uses_past

_UNPACKING = ("Cast", "Gather", "Split", "Squeeze", "Transpose")
_COUNTING = ("EmbedLayerNormalization", "ReduceSum")
_CACHE_SETTINGS = ("sliding_window_cache", "past_present_share_buffer")
_LAST_TOKEN = op.Unsqueeze(op.Gather("x", -1, when=lambda node: attributes(node).get("axis") == 1), 1)
_TRANSPOSED_TABLE = op.Gather(
    op.Transpose("table", when=lambda n: list(attributes(n).get("perm", (1, 0))) == [1, 0]),
    "rows",
    when=lambda n: not attributes(n).get("axis"),
)


class Decoder:
    def __init__(self, model: ir.Model, inputs: DecoderInputs) -> None:
        self._model, self._inputs = model, inputs
        self.tokens = inputs.tokens
        self.unfed: list[str] = []
        """The model's inputs that the step graph does without."""
        self.moves_padding = False
        """Whether each row's padding goes to its end, where no token of a causal net sees it."""

    @classmethod
    def of(cls, model: ir.Model, loss: LossOptions, wrt: Sequence[str]) -> Decoder | None:
        """Takes an inferred model. None unless it has inputs that training can do without."""
        if set(loss.losses) != {"next-token"} or (inputs := decoder_inputs(model.graph)) is None:
            return None
        caches = Finder({cache: [name_of(cache)] for cache in inputs.caches})
        if any(map(caches.find, wrt)):  # They stay, for their gradients' sake.
            return None
        is_plain = not (inputs.mask or inputs.positions or inputs.switches or inputs.caches)
        if is_plain:
            return None
        branches.share_weights(model.graph, inputs.switches)
        return cls(model, inputs)

    def judging_logits(self, loss: LossOptions) -> LossOptions:
        """The caches are float outputs too, but no rivals for the loss."""
        found = [name_of(y) for y in self._model.graph.outputs if is_float(y) and not _is_cache(y)]
        if loss.predictions or len(loss.losses) > 1 or not self._inputs.caches:
            return loss
        if len(logits := [name for name in found if "logit" in name.lower()] or found) != 1:
            return loss
        if re.fullmatch("(last_)?hidden_states?", logits[0]):
            raise UnsupportedError(f"the model gives {logits[0]!r} and no logits; export it with its head")
        return replace(loss, prediction=logits[0])

    def drop_caches(
        self, predictions: Sequence[ir.Value], outputs: Mapping[str, ir.Value], changed: Collection[ir.Value]
    ) -> dict[str, ir.Value]:
        """Returns the outputs that remain. Training has `changed` some weights, or given them adapters."""
        model, graph, inputs = self._model, self._model.graph, self._inputs
        if inputs.caches:
            outputs = {name: y for name, y in outputs.items() if y in predictions or not _is_cache(y)}
        branches.refuse_unshared(inputs.switches, changed)
        graph.outputs[:] = dict.fromkeys([*predictions, *outputs.values()])
        b = Builder(model.opset_imports[""], "prompt")
        for switch in inputs.switches:
            self._feed(b, switch, b.constant_like(np.zeros([1] * rank_of(switch)), switch))
        if inputs.switches:
            infer_model(model)
            simplify_forward(model)
        for cache in inputs.caches:
            for node, index in list(
                uses_past(cache.uses(), lambda n, at: n.op_type in _UNPACKING and not at)
            ):
                _read_nothing(node, index)
            self._feed(b, cache, b.zeros(empty_sizes(cache, inputs.tokens, b.size(inputs.tokens, 0)), cache))
        for value in inputs.positions:
            if value.name != POSITIONS or rank_of(value) != 2:
                batch, time = b.sizes(inputs.tokens, 2)
                lead = [size if isinstance(size, int) else batch for size in dims_of(value)[:-1]]
                self._feed(b, value, b.cast_like(b.Expand(b.arange(time), [*lead, time]), value))
        self._settle_padding(b)
        for node in list(graph):
            _simplify(node, b.opset)
        remove_unused(graph)
        infer_model(model)
        simplify_forward(model)
        return dict(outputs)

    def take_any_padding(self, outputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """Takes the net with its loss. Returns the net's outputs."""
        outputs = padding.take_any_padding(self._model, self._inputs, self.moves_padding, outputs)
        for node in self._model.graph if self.moves_padding else ():
            refresh(node, self._model)
            if _is_whole_slice(node):
                _pass_on(node, 0)
                refresh(node, self._model)
        return outputs

    def _feed(self, b: Builder, value: ir.Value, result: ir.Value) -> None:
        graph = self._model.graph
        value.replace_all_uses_with(result)
        graph.inputs.remove(value)
        self.unfed.append(name_of(value))
        _insert_first(graph, b)

    def _settle_padding(self, b: Builder) -> None:
        """A net without a cache or positions is left to its own mask, unless it only counts the tokens."""
        graph, inputs = self._model.graph, self._inputs
        attentions = [node for node in graph if op_key(node) == GROUPED_ATTENTION]
        uses = uses_past(inputs.mask.uses() if inputs.mask else (), lambda node, _: node.op_type == "Cast")
        readers = {node.op_type for node, _ in uses}
        is_masked = bool(readers) and readers.isdisjoint(_COUNTING)
        self.moves_padding = not inputs.others and bool(
            inputs.caches or inputs.positions or attentions or not is_masked
        )
        if not self.moves_padding:
            return
        if inputs.mask is None:
            mask = Interface(self._model).add_input(MASK, ir.DataType.INT64, dims_of(inputs.tokens)[:2])
            self._inputs = replace(inputs, mask=mask)
        lengths = without_padding(b, inputs.tokens)
        for node in attentions:
            if attributes(node).get("causal", 1):
                for index, value in enumerate(lengths, 5):
                    node.replace_input_with(index, value)
        _insert_first(graph, b)


def _insert_first(graph: ir.Graph, b: Builder) -> None:
    """Keeps the builder's nodes in their order, at the start of the graph."""
    placed = [node for node in b.nodes if node.graph is not None]
    if placed:
        graph.insert_after(placed[-1], b.nodes[len(placed) :])
    else:
        graph.insert_before(graph[0], b.nodes)


def _is_cache(output: ir.Value) -> bool:
    return is_called_cache(name_of(output)) or len(dims_of(output)) > 3


def _read_nothing(node: ir.Node, index: int) -> None:
    """Takes an empty cache away from a reader that can do without."""
    given = attributes(node)
    if index in PAST_INPUTS.get(op_key(node), ()) and given.get("k_quant_type", "NONE") == "NONE":
        node.replace_input_with(index, None)
        for name in _CACHE_SETTINGS:
            node.attributes.pop(name, None)
    elif (
        node.op_type == "Concat"
        and len(node.inputs) == 2
        and not isinstance(dims_of(node.inputs[index])[given["axis"]], int)
    ):
        _pass_on(node, 1 - index)


def _is_whole_slice(node: ir.Node) -> bool:
    """transformers cuts its mask to the length of the keys, which would hide all later sizes."""
    if op_key(node) != ("", "Slice") or len(node.inputs) < 4:
        return False
    starts, ends, axes, *steps = map(listed_dims, node.inputs[1:])
    dims, axis = dims_of(node.inputs[0]), (axes or [None])[0]
    is_simple = (
        starts == [0] and steps in ([], [[1]]) and isinstance(axis, int) and -len(dims) <= axis < len(dims)
    )
    return is_simple and isinstance(axis, int) and ends == [dims[axis]]


def _pass_on(node: ir.Node, index: int) -> None:
    """Makes the node an Identity of that input."""
    node.replace_input_with(0, node.inputs[index])
    node.resize_inputs(1)
    node.attributes.clear()
    node.op_type = "Identity"


def pruned_states(graph: ir.Graph) -> list[ir.Value]:
    """Where the model keeps only the last token for its head. Training keeps all."""
    return [node.outputs[0] for node in graph if _before_pruning(node) is not None]


def _before_pruning(node: ir.Node) -> ir.Value | None:
    found = match(_LAST_TOKEN, node) if "lm_head" in label(node) else None
    return found["x"] if found else None


def _simplify(node: ir.Node, opset: int) -> None:
    """Undoes what exporters do for the sake of generating, or of a small file."""
    b = WeightKeepingBuilder(opset, label(node))
    if op_key(node) == ("", "Transpose") and not node.attributes and len(dims_of(node.inputs[0])) == 2:
        node.attributes.add(ir.AttrInt64s("perm", [1, 0]))  # Then a tied head's product takes it in.
    elif (whole := _before_pruning(node)) is not None:
        hand_over_outputs(node, b, [whole])
    elif (found := match(_TRANSPOSED_TABLE, node)) and len(dims_of(found["table"])) == len(
        dims_of(found["rows"])
    ) == 2:
        # A tied table would be copied whole at every step.
        hand_over_outputs(
            node, b, [b.Transpose(b.Gather(found["table"], found["rows"], axis=1), perm=[1, 2, 0])]
        )
