"""The nets and jobs that are timed: from their makers' libraries, with random weights."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.step.workers import COMMAND, EVALUATE, FIT, PREDICT, STEP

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


class Bag(nn.Module):
    """A large table, of which a batch uses few rows."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(500_000, 64), nn.Linear(64, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.table(tokens).mean(1))


class Encoder(nn.Module):
    """A text model without a head of its own."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.head, self.options = model, nn.Linear(model.config.hidden_size, CLASSES), options

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.model(input_ids=tokens, **self.options).last_hidden_state.mean(1))


def _mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))


def _lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, CLASSES)),
    )


def _encoder(name: str, is_decoder: bool = False, **settings: Any) -> Callable[[], nn.Module]:
    """Four layers of width 384 of one of transformers' models."""

    def make() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        sizes = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}
        model = kind(kind.config_class(vocab_size=VOCABULARY, **sizes, **settings))
        return Encoder(model, **({"use_cache": False} if is_decoder else {}))

    return make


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
    call: str = STEP
    batches: int = 1
    epochs: int = 1
    head: str = ""  # the one layer that trains
    takes_tokens: bool = False

    @property
    def is_adapted(self) -> bool:
        return "lora" in self.export

    def seeded(self) -> nn.Module:
        torch.manual_seed(0)
        return self.make().train(not self.head)

    def for_pytorch(self) -> nn.Module:
        net = self.seeded()
        if self.head:
            net.requires_grad_(False).get_submodule(self.head).requires_grad_()
        if not self.is_adapted:
            return net
        import peft

        return peft.get_peft_model(net, peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(_ADAPTED)))

    def batch(self) -> dict[str, np.ndarray]:
        random, shape = np.random.default_rng(0), (self.batches * self.batch_shape[0], *self.batch_shape[1:])
        x = random.integers(VOCABULARY, size=shape) if self.takes_tokens else random.random(shape, np.float32)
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


KINDS = CNN, TRANSFORMER, RECURRENT, OTHER = "CNNs", "transformers", "recurrent", "other"
_SMALL, _LARGE = (16, 3, 160, 160), (16, 3, 224, 224)
_DISENTANGLED = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
_DECODER = {"is_decoder": True, "intermediate_size": 1024, "num_key_value_heads": 2, "head_dim": 64}
_CAPPED = {"sliding_window": 256, "attn_implementation": "eager"}  # PyTorch's fused attention has no cap
_text = functools.partial(Net, OTHER, takes_tokens=True)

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
    "DistilBERT": Net(TRANSFORMER, _distilbert, (8, 128), takes_tokens=True),
    "SmolLM2-135M-LoRA": Net(
        TRANSFORMER,
        _smollm2,
        (4, 128),
        export={"loss": "next-token", "lora": [f"*.{name}.weight" for name in _ADAPTED]},
        takes_tokens=True,
    ),
    "LSTM": Net(RECURRENT, lambda: Recurrent(nn.LSTM), (32, 100, 256)),
    "GRU": Net(RECURRENT, lambda: Recurrent(nn.GRU), (32, 100, 256)),
    "MLP": Net(OTHER, _mlp, (32, 32)),
    "MLP-fit": Net(OTHER, _mlp, (32, 32), call=FIT, batches=200),
    "LeNet-fit": Net(OTHER, _lenet, (64, 1, 28, 28), call=FIT, batches=50),
    "LeNet-command": Net(OTHER, _lenet, (64, 1, 28, 28), call=COMMAND, batches=300),
    "Embedding": _text(Bag, (256, 20)),
    "ResNet-18-batch-1": Net(OTHER, _torchvision("resnet18"), (1, 3, 224, 224)),
    "ResNet-18-head": Net(OTHER, _torchvision("resnet18"), _SMALL, call=FIT, batches=4, epochs=3, head="fc"),
    "MobileNetV2-predict": Net(OTHER, _torchvision("mobilenet_v2"), (8, 3, 224, 224), call=PREDICT),
    "ResNet-18-evaluate": Net(OTHER, _torchvision("resnet18"), _SMALL, call=EVALUATE, batches=4),
    "DeBERTa": _text(_encoder("DebertaV2Model", intermediate_size=1536, **_DISENTANGLED), (4, 256)),
    "Swin-T": Net(OTHER, _timm("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2)), (4, 3, 224, 224)),
    "T5": _text(_encoder("T5EncoderModel", d_ff=1536), (4, 256)),
    "Gemma-2": _text(_encoder("Gemma2Model", **_DECODER, **_CAPPED), (2, 512)),
    "Llama-2048": _text(_encoder("LlamaModel", **_DECODER), (1, 2048)),
}

GPU_FOLDER = "gpu"
_GPU_SAMPLES = {"U-Net": (3, 256, 256), "R3D-18": (3, 16, 112, 112)}


def _for_gpu(name: str, net: Net) -> Net:
    """At batch 32, with samples of the size that is usual on a GPU."""
    sample = _GPU_SAMPLES.get(name, (_LARGE if net.batch_shape == _SMALL else net.batch_shape)[1:])
    make = _timm("vit_small_patch16_224") if name == "ViT-S" else net.make
    return replace(net, make=make, batch_shape=(32, *sample))


GPU_NETS = {name: _for_gpu(name, net) for name, net in NETS.items() if net.call == STEP}


def net_in(folder: Path) -> Net:
    return (GPU_NETS if folder.parent.name == GPU_FOLDER else NETS)[folder.name]
