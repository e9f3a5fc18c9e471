"""Tiny language models whose weights follow from their names, and lie on a grid that 4 bits hold exactly."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
import transformers

WORDS, WINDOW = 48, 4
_SHARED: dict[str, Any] = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_GROUPED = _SHARED | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"tie_word_embeddings": False},
    "gemma3_text": _GROUPED
    | {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
    },
    "gpt2": _SHARED,
    "qwen2": _GROUPED | {"hidden_size": 64},
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gemma2": _GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "phi3": _GROUPED | {"hidden_size": 64, "original_max_position_embeddings": 64, "pad_token_id": 0},
}


def make_net(family: str) -> Any:
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in net.named_parameters():
        random = np.random.default_rng(zlib.crc32(name.encode()))
        levels = random.integers(-7, 8, parameter.shape)
        steps = random.uniform(0.025, 0.035, (len(parameter), 1)[: parameter.ndim]).astype(np.float32)
        if parameter.ndim == 2:
            levels[:, ::16] = -8  # The largest of each block, from which a quantiser takes its scale.
        elif name.endswith("weight") and "gemma" not in family:
            levels += 32
        parameter.data = torch.tensor(levels.astype(np.float32) * steps)
    return net.eval()
