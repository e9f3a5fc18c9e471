"""Nets without a head, and padded tokens for them."""

import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn

WIDTH = 6


class Encoder(nn.Module):
    """Each token sees the mean of those that are no padding."""

    def __init__(self, ending=lambda net, hidden, mask: hidden, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.pooler = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ending, self.dropout = ending, nn.Dropout(dropout)

    def forward(self, input_ids, attention_mask):
        x = self.dropout(self.table(input_ids))
        hidden = self.norm(x + self.mix(x + masked_mean(x, attention_mask)[:, None]).tanh())
        return self.ending(self, hidden, attention_mask)


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def tokens(count, length=5, seed=0, prefix=""):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(1, length + 1, (count, 1))
    arrays = {"input_ids": random.integers(11, size=mask.shape), "attention_mask": mask.astype(np.int64)}
    return {prefix + name: array for name, array in arrays.items()}


def exported(net, inputs, outputs, opset=17, open_axes=("batch", "time")):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            tuple(map(torch.tensor, inputs.values())),
            file,
            dynamo=False,
            opset_version=opset,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: dict(enumerate(open_axes)) for name in inputs},
        )
    return onnx.load_from_string(file.getvalue())
