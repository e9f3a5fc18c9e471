"""A language model's answers, each token the likeliest."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.autodiff.fused_nodes import compute_as_in_training, guard_quantized_tables
from onnx_poolgrad.cli.output import say
from onnx_poolgrad.cli.predict.cells import writing_rows
from onnx_poolgrad.data.batches import Arrays
from onnx_poolgrad.data.text.chats import Chats
from onnx_poolgrad.data.text.padding import rounded_length
from onnx_poolgrad.errors import DataError, UnsupportedError, warn
from onnx_poolgrad.export.losses.predictions import is_float
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.decoders import decoder_inputs
from onnx_poolgrad.graph.extraction import extract
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.nodes import op_key, optional_input
from onnx_poolgrad.graph.padding_masks import GROUPED_ATTENTION
from onnx_poolgrad.io.safe_writing import refuse_overwriting
from onnx_poolgrad.probing.decoders import first_feeds
from onnx_poolgrad.runtime.placement import Placement
from onnx_poolgrad.runtime.sessions import Session

_LONGEST_ANSWER = 256


def write_answers(model: ir.Model, chats: Chats, options: argparse.Namespace, placement: Placement) -> None:
    encoder, decoder = chats.open_encoder(), _Decoder(model, placement)

    for file in encoder.tokenizer.paths():
        refuse_overwriting([options.output], file, "the tokenizer")

    def prompts() -> Iterator[tuple[int, list[int], str | None]]:
        for line, record in chats.records():
            with chats.naming(line):
                prompt, expected = encoder.prompt(record)
                if len(prompt) >= limit:
                    raise DataError(
                        f"its prompt has {len(prompt)} tokens, and the most is {limit}; see --max-length"
                    )
            yield line, prompt, expected

    limit, stops = chats.max_length(encoder.tokenizer, decoder.length), encoder.stop_tokens()
    labelled = sum(expected is not None for *_, expected in prompts())  # Finds a bad line at once.
    count = same = cut = 0
    with writing_rows(options.output) as add:
        for line, prompt, expected in prompts():
            room = limit - len(prompt) if options.max_length else min(limit - len(prompt), _LONGEST_ANSWER)
            tokens = list(
                itertools.takewhile(
                    lambda x: x not in stops, itertools.islice(decoder.after(prompt, limit), room)
                )
            )
            answer = encoder.tokenizer.backend.decode(tokens).strip()
            add([("line", [line]), ("answer", [answer]), *[("label", [expected])] * bool(labelled)], [count])
            count, cut = count + 1, cut + (len(tokens) == room)
            same += expected is not None and answer == expected.strip()
        if not count:
            raise DataError("the data holds no samples")
    if cut:
        warn(f"{cut} of {count} answers did not end, and are cut; --max-length gives them more tokens")
    if labelled:
        say(f"{same} of {labelled} answers equal their labels")


class _Decoder:
    def __init__(self, model: ir.Model, placement: Placement) -> None:
        inputs = decoder_inputs(model.graph)
        if inputs is None or inputs.others or is_float(inputs.tokens):
            raise UnsupportedError("the model needs more than tokens, so it cannot answer a text alone")
        self._model, self._inputs = model, inputs
        for node in model.graph.all_nodes():  # This setting needs a cache that does not grow.
            node.attributes.pop("sliding_window_cache", None)
        size = dims_of(inputs.tokens)[1]
        self.length = size if isinstance(size, int) else None
        outputs = list(map(name_of, model.graph.outputs))
        self._logits = "logits" if "logits" in outputs else outputs[0]
        presents = {
            name_of(x): name_of(x).replace("past_key_values", "present").replace("past", "present")
            for x in inputs.caches
        }
        # Without its caches, the model reads the whole text again for each token.
        # That is faster too where each length of a cache would be compiled.
        self._wants_few_shapes = placement.backend.compiles_graphs
        is_cached = set(presents.values()) <= set(outputs) and not self._wants_few_shapes
        self._presents = presents if is_cached else {}
        part = extract(model, [self._logits, *self._presents.values()])
        if self._wants_few_shapes:  # The branch for caches has other shapes.
            feeds = first_feeds(model, np.zeros((1, 1), np.int64))
            for switch in (x for x in part.graph.inputs if name_of(x) in map(name_of, inputs.switches)):
                switch.const_value = ir.tensor(feeds[name_of(switch)])
                part.graph.register_initializer(switch)
        # Only onnxruntime's kernels for GPUs take the norms of the queries and keys.
        if any(op_key(node) == GROUPED_ATTENTION and optional_input(node, 14) for node in part.graph):
            compute_as_in_training(part)
        else:
            guard_quantized_tables(part)
        self._session = Session(part, (), placement)

    def after(self, prompt: list[int], limit: int = _LONGEST_ANSWER) -> Iterator[int]:
        """No padding goes beyond the `limit`."""
        tokens = list(prompt)
        caches: Arrays = {}
        while True:
            length = rounded_length(len(tokens), limit) if self._wants_few_shapes else len(tokens)
            padding = [0] * ((self.length or length) - len(tokens))
            feeds = first_feeds(self._model, np.array([tokens + padding]))
            if caches:
                feeds |= caches | {
                    name: feeds[name][..., -1:]
                    for name in map(name_of, [self._inputs.tokens, *self._inputs.positions])
                }
                feeds |= {name: np.ones_like(feeds[name]) for name in map(name_of, self._inputs.switches)}
            results = self._session.fetch({}, feeds)
            caches = {past: results[present] for past, present in self._presents.items()}
            tokens.append(int(results[self._logits][0, -1 - len(padding)].argmax()))
            yield tokens[-1]
