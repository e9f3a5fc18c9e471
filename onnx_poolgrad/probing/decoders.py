"""The inputs with which a language model starts on a prompt."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_poolgrad.errors import ModelError
from onnx_poolgrad.format.interface import name_of
from onnx_poolgrad.graph.decoders import PAST_INPUTS, decoder_inputs, empty_sizes
from onnx_poolgrad.graph.facts import dims_of
from onnx_poolgrad.graph.known_values import Array
from onnx_poolgrad.graph.nodes import dtype_of, op_key
from onnx_poolgrad.graph.shape_inference import infer_model


def first_feeds(model: ir.Model, tokens: Array) -> dict[str, Array]:
    """For prompts of one length: their mask and positions, and empty caches."""
    if (inputs := decoder_inputs(model.graph)) is None:
        raise ModelError("the model has no input for tokens")
    batch, time = tokens.shape[:2]
    feeds = {inputs.tokens: tokens}
    feeds |= {value: np.zeros([1] * len(dims_of(value))) for value in inputs.switches}
    if inputs.mask is not None:
        feeds[inputs.mask] = np.ones((batch, time))
    for value in inputs.positions:
        lead = [size if isinstance(size, int) else batch for size in dims_of(value)[:-1]]
        feeds[value] = np.broadcast_to(np.arange(time), [*lead, time])
    if any(not isinstance(dims_of(cache)[-1], int) for cache in inputs.caches):
        infer_model(model)
    for cache in inputs.caches:
        sizes = empty_sizes(cache, inputs.tokens, batch)
        feeds[cache] = np.zeros([*sizes[:-1], _head_size(cache) or sizes[-1]])
    return {name_of(value): array.astype(dtype_of(value).numpy()) for value, array in feeds.items()}


def made_up_prompt(model: ir.Model) -> dict[str, Array]:
    """Any vocabulary has these tokens."""
    if (inputs := decoder_inputs(model.graph)) is None:
        return {}
    dims, random = dims_of(inputs.tokens), np.random.default_rng(0)
    shape = [size if isinstance(size, int) else usual for size, usual in zip(dims, (2, 9, 1), strict=False)]
    return first_feeds(model, random.integers(3, size=shape) if len(dims) == 2 else random.normal(size=shape))


def _head_size(cache: ir.Value) -> int | None:
    """onnxruntime-genai's builder does not state it, but the attention that reads the cache shows it."""
    for node, index in cache.uses():
        places = PAST_INPUTS.get(op_key(node), ())
        if index in places and len(node.outputs) > (present := 1 + places.index(index)):
            size = (dims_of(node.outputs[present]) or [None])[-1]
            return size if isinstance(size, int) else None
    return None
