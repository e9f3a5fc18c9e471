"""Turns a language model that generates with a cache into one that reads whole texts.

The step graph trains that simpler net. The inference model is the user's own, which is recorded beforehand.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.forward import hand_over_outputs, simplify_forward
from onnx_poolgrad.errors import UnsupportedError
from onnx_poolgrad.export.losses.options import LossOptions
from onnx_poolgrad.export.patterns import Finder
from onnx_poolgrad.export.storage import is_copy_of
from onnx_poolgrad.format.interface import Interface, is_answer, name_of
from onnx_poolgrad.graph.builder import Builder, Operand, WeightKeepingBuilder
from onnx_poolgrad.graph.decoders import (
    MASK,
    PAST_INPUTS,
    POSITIONS,
    DecoderInputs,
    decoder_inputs,
    empty_sizes,
    is_called_cache,
)
from onnx_poolgrad.graph.facts import Dim, dims_of, fact_of, is_float, listed_dims
from onnx_poolgrad.graph.matching import match, op
from onnx_poolgrad.graph.nodes import attributes, captured, dtype_of, label, op_key, rank_of
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION, padding_last, without_padding
from onnx_poolgrad.graph.shape_inference import declare, infer_model, refresh
from onnx_poolgrad.graph.tidying import remove_unused
from onnx_poolgrad.graph.walking import reads_items, upstream, uses_past

_INT64 = ir.DataType.INT64
_COUNTED = -1
"""The default of `position_ids`, which stands for the number of tokens before each."""
_UNPACKING = ("Cast", "Gather", "Split", "Squeeze", "Transpose")
_COUNTING = ("EmbedLayerNormalization", "ReduceSum")
_CACHE_SETTINGS = ("sliding_window_cache", "past_present_share_buffer")
_LAST_TOKEN = op.Unsqueeze(op.Gather("x", -1, when=lambda node: attributes(node).get("axis") == 1), 1)
_TRANSPOSED_TABLE = op.Gather(
    op.Transpose("table").named("turned"), "rows", when=lambda n: not attributes(n).get("axis")
)


class Decoder:
    def __init__(self, model: ir.Model, inputs: DecoderInputs) -> None:
        self._model, self._inputs = model, inputs
        self.tokens, self._mask = inputs.tokens, inputs.mask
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
        return None if is_plain else cls(model, inputs)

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

    def share_weights(self) -> None:
        """Has the two branches of a merged decoder read one tensor, where each has a copy of its own."""
        graph = self._model.graph
        for node in self._switched():
            later, first = (_stored_in(node, branch) for branch in ("then_branch", "else_branch"))
            by_size = collections.defaultdict(list)
            for value in first:
                if value not in later:
                    by_size[value.dtype, *dims_of(value)].append(value)
            for copy in (value for value in later if value not in first):
                twins = by_size[copy.dtype, *dims_of(copy)]
                # Equal tensors of different layers come in the same order in both branches.
                if (twin := next((value for value in twins if is_copy_of(value, copy)), None)) is not None:
                    twins.remove(twin)
                    copy.replace_all_uses_with(twin)
        remove_unused(graph)

    def drop_caches(
        self, predictions: Sequence[ir.Value], outputs: Mapping[str, ir.Value], changed: Collection[ir.Value]
    ) -> dict[str, ir.Value]:
        """Returns the outputs that remain. Training has `changed` some weights, or given them adapters."""
        model, graph, inputs = self._model, self._model.graph, self._inputs
        if inputs.caches:
            outputs = {name: y for name, y in outputs.items() if y in predictions or not _is_cache(y)}
        self._refuse_unshared(changed)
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
        """Takes the net with its loss, and makes mask and positions optional. Returns the net's outputs."""
        graph, mask = self._model.graph, self._mask
        tokens = self._inputs.tokens
        positions = next((x for x in self._inputs.positions if x.is_graph_input()), None)
        labels = [x for x in graph.inputs if is_answer(name_of(x)) and not x.is_initializer()]
        uses = {x: list(x.uses()) for x in (tokens, mask, positions, *labels) if x is not None}
        b, new = Builder(self._model.opset_imports[""], "padding"), {}
        sizes, ranks, order = b.sizes(tokens, 2), None, None
        if mask is not None:
            _make_optional(mask, 1)
            # A mask that is given may also cover tokens that the net puts in front.
            wanted = sizes if self.moves_padding else b.Where(b.Equal(b.Size(mask), 1), sizes, b.constant(1))
            new[mask] = _expanded(b, mask, wanted, self.moves_padding)
            ranks, order = padding_last(b, b.cast(b.cast(new[mask], ir.DataType.BOOL), _INT64))
        if positions is not None:
            _make_optional(positions, _COUNTED)
            counted = b.arange(sizes[1]) if ranks is None else b.Slice(ranks, [-sizes[1]], [2**31], [1])
            given = _expanded(b, positions, sizes, True)
            new[positions] = b.Where(b.Equal(given, _COUNTED), b.cast_like(counted, given), given)
        if self.moves_padding and order is not None:
            new = {x: _moved(b, new.get(x, x), order) for x in uses}
        for old, value in new.items():
            for node, index in uses[old]:
                if old.is_initializer() or reads_items(node, index):
                    node.replace_input_with(index, value)
        graph.insert_before(graph[0], b.nodes)
        if self.moves_padding and ranks is not None:
            b = Builder(b.opset, "padding")
            outputs = {name: _moved_back(b, y, ranks, dims_of(tokens)[1]) for name, y in outputs.items()}
            graph.extend(b.nodes)
        infer_model(self._model)
        for node in graph if self.moves_padding else ():
            refresh(node, self._model)
            if _is_whole_slice(node):
                _pass_on(node, 0)
                refresh(node, self._model)
        return dict(outputs)

    def _switched(self) -> list[ir.Node]:
        uses = (use for switch in self._inputs.switches for use in switch.uses())
        return [
            node
            for node, _ in uses_past(uses, lambda n, _: n.op_type in ("Cast", "Squeeze"))
            if node.op_type == "If"
        ]

    def _refuse_unshared(self, changed: Collection[ir.Value]) -> None:
        for node in self._switched():
            later, first = (_stored_in(node, branch) for branch in ("then_branch", "else_branch"))
            for weight in (value for value in later if value in changed and value not in first):
                raise UnsupportedError(
                    f"the model reads {weight.name!r} only when it has a cache, so training would not reach "
                    "it; export a model that is not merged"
                )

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
        if self._mask is None:
            self._mask = Interface(self._model).add_input(MASK, _INT64, dims_of(inputs.tokens)[:2])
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


def _stored_in(choice: ir.Node, branch: str) -> dict[ir.Value, None]:
    """The stored tensors that a branch reads, directly or through the nodes before it, in order."""
    read = [x for node in choice.attributes[branch].as_graph().all_nodes() for x in node.inputs if x]
    outer = set(captured(choice))
    return dict.fromkeys(x for x in upstream(x for x in read if x in outer) if x.is_initializer())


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
    """Undoes what onnxruntime-genai's builder does for the sake of generating."""
    b = WeightKeepingBuilder(opset, label(node))
    if (whole := _before_pruning(node)) is not None:
        hand_over_outputs(node, b, [whole])
    elif (found := match(_TRANSPOSED_TABLE, node)) and len(dims_of(found["table"])) == len(
        dims_of(found["rows"])
    ) == 2:
        # A tied table would be copied whole at every step.
        hand_over_outputs(
            node, b, [b.Transpose(b.Gather(found["table"], found["rows"], axis=1), perm=[1, 2, 0])]
        )


def _make_optional(value: ir.Value, default: int) -> None:
    """Its sizes lose their names, which would make a runtime expect the tokens' sizes."""
    assert value.graph is not None
    value.const_value = ir.tensor(np.full((1, 1), default, dtype_of(value).numpy()), name=value.name)
    value.graph.register_initializer(value)
    value.shape = ir.Shape([None, None])
    declare(value, fact_of(value))


def _expanded(b: Builder, x: ir.Value, sizes: Operand, is_exact: bool) -> ir.Value:
    """The Reshape fails on other sizes, and shows inference which they are."""
    wide = b.Expand(x, sizes)
    return b.Reshape(wide, sizes) if is_exact else wide


def _moved_back(b: Builder, y: ir.Value, ranks: ir.Value, time: Dim) -> ir.Value:
    if len(dims := dims_of(y)) != 3:
        return y
    order = [0, 2, 1] if dims[1] != time == dims[2] else [0, 1, 2]
    return b.transpose(_moved(b, b.transpose(y, order), ranks), order)


def _moved(b: Builder, x: ir.Value, order: ir.Value) -> ir.Value:
    if rank_of(x) == 2:
        return b.GatherElements(x, order, axis=1)
    return b.GatherND(x, b.Unsqueeze(order, [2]), batch_dims=1)
