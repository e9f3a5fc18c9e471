"""Nets of the sizes that one trains in a browser."""

from __future__ import annotations

import transformers
from torch import Tensor, nn

from benchmarks.step.nets import CLASSES, CNN, OTHER, TRANSFORMER, VOCABULARY, Logits, Net

PLAIN, MLP = "three convolutions", "MLP"
"""The nets that `peers.mjs` has too."""


def _plain() -> nn.Module:
    layers = [
        layer
        for before, after in ((3, 32), (32, 64), (64, 128))
        for layer in (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, CLASSES))


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, CLASSES))


class _Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _resnet() -> nn.Module:
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "layer_type": "basic"}
    settings = transformers.ResNetConfig(num_labels=CLASSES, **sizes)
    return _Classifier(transformers.ResNetForImageClassification(settings))


def _mobilenet() -> nn.Module:
    settings = transformers.MobileNetV2Config(num_labels=CLASSES, tf_padding=False)
    return _Classifier(transformers.MobileNetV2ForImageClassification(settings))


def _bert() -> nn.Module:
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
    settings = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=CLASSES, **sizes)
    return Logits(transformers.BertForSequenceClassification(settings))


NETS = {
    PLAIN: Net(CNN, _plain, (32, 3, 32, 32)),
    "ResNet-18": Net(CNN, _resnet, (8, 3, 64, 64)),
    "MobileNetV2": Net(CNN, _mobilenet, (8, 3, 96, 96)),
    "BERT-mini": Net(TRANSFORMER, _bert, (8, 64), takes_tokens=True),
    MLP: Net(OTHER, _mlp, (64, 784)),
}
