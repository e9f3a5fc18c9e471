"""The nets whose training steps are timed: from their makers' libraries, with random weights."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CLASSES = 10
VOCABULARY = 30_000
_ADAPTED = ("q_proj", "v_proj")


class Logits(nn.Module):
    """A text model, with tokens in and scores out."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, **self.options).logits


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU], width: int = 256) -> None:
        super().__init__()
        self.layers, self.head = kind(width, width, 2, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0].mean(1))


# Each library takes seconds to import, so a process imports only its own net's.
def _distilbert() -> nn.Module:
    import transformers

    settings = transformers.DistilBertConfig(num_labels=CLASSES)
    return Logits(transformers.DistilBertForSequenceClassification(settings))


def _smollm2() -> nn.Module:
    import transformers

    settings = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return Logits(transformers.LlamaForCausalLM(settings), use_cache=False)


def _from(library: str, function: str, *arguments: Any, **options: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(importlib.import_module(library), function)(*arguments, **options)


_torchvision = functools.partial(_from, "torchvision.models", "get_model", num_classes=CLASSES)
_timm = functools.partial(_from, "timm", "create_model", num_classes=CLASSES)
_monai = functools.partial(_from, "monai.networks.nets")


@dataclass(frozen=True)
class Net:
    kind: str
    make: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]
    labels_each_cell: bool = False
    export: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_adapted(self) -> bool:
        return "lora" in self.export

    def seeded(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make().train()

    def for_pytorch(self) -> nn.Module:
        net = self.seeded()
        if not self.is_adapted:
            return net
        import peft

        return peft.get_peft_model(net, peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(_ADAPTED)))

    def batch(self) -> dict[str, np.ndarray]:
        random, shape = np.random.default_rng(0), self.batch_shape
        x = random.integers(VOCABULARY, size=shape) if len(shape) == 2 else random.random(shape, np.float32)
        cells = shape[2:] if self.labels_each_cell else ()
        return {
            "input": x,
            "labels": x if self.is_adapted else random.integers(CLASSES, size=(len(x), *cells)),
        }

    def loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.is_adapted:
            from transformers.loss.loss_utils import ForCausalLMLoss

            return ForCausalLMLoss(scores, labels, scores.shape[-1])
        return nn.functional.cross_entropy(scores, labels)


CNN, TRANSFORMER, RECURRENT = "CNNs", "transformers", "recurrent nets"
_SMALL, _LARGE = (16, 3, 160, 160), (16, 3, 224, 224)

NETS = {
    "ResNet-18": Net(CNN, _torchvision("resnet18"), _LARGE),
    "ResNet-50": Net(CNN, _torchvision("resnet50"), _LARGE),
    "DenseNet-121": Net(CNN, _torchvision("densenet121"), _SMALL),
    "MobileNetV2": Net(CNN, _torchvision("mobilenet_v2"), _LARGE),
    "EfficientNet-B0": Net(CNN, _torchvision("efficientnet_b0"), _SMALL),
    "RegNetY-400MF": Net(CNN, _torchvision("regnet_y_400mf"), _LARGE),
    "ConvNeXt-Pico": Net(CNN, _timm("convnext_pico"), _SMALL),
    "U-Net": Net(CNN, _monai("BasicUNet", 2, 3, CLASSES, (16, 16, 32, 64, 128, 16)), _SMALL, True),
    "ResNet-18-1D": Net(
        CNN, _monai("resnet18", spatial_dims=1, n_input_channels=12, num_classes=CLASSES), (16, 12, 1000)
    ),
    "R3D-18": Net(CNN, _torchvision("r3d_18"), (4, 3, 8, 80, 80)),
    "ViT-S": Net(TRANSFORMER, _timm("vit_small_patch16_224", img_size=160), _SMALL),
    "DistilBERT": Net(TRANSFORMER, _distilbert, (8, 128)),
    "SmolLM2-135M-LoRA": Net(
        TRANSFORMER,
        _smollm2,
        (4, 128),
        export={"loss": "next-token", "lora": [f"*.{name}.weight" for name in _ADAPTED]},
    ),
    "LSTM": Net(RECURRENT, lambda: Recurrent(nn.LSTM), (32, 100, 256)),
    "GRU": Net(RECURRENT, lambda: Recurrent(nn.GRU), (32, 100, 256)),
}
