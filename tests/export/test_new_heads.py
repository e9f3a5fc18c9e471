"""`classes` on nets that have no head."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_poolgrad as pg
from tests.support.encoders import WIDTH, Encoder, exported, masked_mean, tokens
from tests.support.graphs import parse
from tests.support.sessions import run_model
from tests.support.training import assert_gradients_match, forward_of, labelled, names, stored


def with_new_layer(net, step):
    weights = stored(step)
    net.classifier = nn.Linear(*weights["classifier.weight"].shape[::-1])
    for name in ("weight", "bias"):
        getattr(net.classifier, name).data = torch.tensor(weights[f"classifier.{name}"])
    return net


def first_token(net, hidden, mask):
    return net.pooler(hidden[:, 0]).tanh()


def unit_mean(net, hidden, mask):
    return nn.functional.normalize(masked_mean(hidden, mask))


def tokens_only(net, hidden, mask):
    return hidden


def mean(net, hidden, mask):
    return masked_mean(hidden, mask)


def both(second):
    return lambda *given: (given[1], second(*given))


# The net's ending, its outputs' names, export's options, and what the new layer must read.
ENCODERS = {
    "tokens": (tokens_only, ["output"], {}, mean),
    "pooled": (unit_mean, ["output"], {}, unit_mean),
    "a projection": (lambda net, h, _: net.pooler(h[:, 0]), ["text_embeds"], {}, None),
    "bert": (both(first_token), ["last_hidden_state", "pooler_output"], {}, mean),
    "its pooler": (both(first_token), ["y", "pooler_output"], {"prediction": "pooler_output"}, first_token),
    "sentences": (both(unit_mean), ["token_embeddings", "sentence_embedding"], {}, unit_mean),
}


@pytest.mark.parametrize(("kind", "opset"), [("tokens", 11), *((kind, 17) for kind in ENCODERS)])
def test_an_encoder_trains_as_in_pytorch(kind, opset):
    ending, outputs, options, pooled = ENCODERS[kind]
    inputs, labels = tokens(4, 7), np.array([0, 2, 1, 2])
    step = pg.export_training_graph(
        exported(Encoder(ending), tokens(2), outputs, opset), classes=3, **options
    )
    net = with_new_layer(Encoder(pooled or ending), step)
    logits = net.classifier(net(*map(torch.tensor, inputs.values())))
    loss = nn.functional.cross_entropy(logits, torch.tensor(labels))
    assert_gradients_match(run_model(step, inputs | {"labels": labels}), net, loss)

    shipped = pg.Trainer(step).inference_model()
    onnx.checker.check_model(shipped, full_check=True)
    assert (names(shipped.graph.input), names(shipped.graph.output)) == (list(inputs), ["logits"])
    assert shipped.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 3
    np.testing.assert_allclose(
        run_model(shipped, inputs, library=False)["logits"], logits.detach(), atol=1e-5
    )


def test_an_encoder_learns_a_number_or_a_class_for_each_token():
    forward, inputs = exported(Encoder(), tokens(2), ["output"]), tokens(4)
    step = pg.export_training_graph(forward, "mse", classes=1, freeze="*")
    assert names(step.graph.output)[1:] == ["classifier.weight_grad", "classifier.bias_grad"]
    net = with_new_layer(Encoder(mean), step)
    error = net.classifier(net(*map(torch.tensor, inputs.values())))[:, 0] - torch.arange(4)
    loss = pg.Trainer(step).step(inputs | {"target": np.arange(4)})
    assert loss == pytest.approx(error.square().mean().item(), rel=1e-5)

    trainer = pg.Trainer(pg.export_training_graph(forward, "ctc", classes=3))
    assert trainer.predict(inputs)["logits"].shape == (4, 5, 3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.shortcut = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(2, 4, 1)

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


BACKBONES = {
    "maps": lambda: [Residual()],
    "pooled": lambda: [Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    "vgg": lambda: [nn.Conv2d(2, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    "mobilenet": lambda: [nn.Conv2d(2, 4, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    "silu": lambda: [nn.Conv2d(2, 4, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1)],
}


@pytest.mark.parametrize(("kind", "batch_size"), [("maps", 1), *((kind, None) for kind in BACKBONES)])
def test_a_backbone_trains_as_in_pytorch(kind, batch_size):
    torch.manual_seed(0)
    body, batch = nn.Sequential(*BACKBONES[kind]()), labelled(3)
    step = pg.export_training_graph(forward_of(body, batch_size), classes=5)
    features = body(torch.tensor(batch["input"])).reshape(3, 4, -1).mean(2)
    net = with_new_layer(body, step)
    loss = nn.functional.cross_entropy(net.classifier(features), torch.tensor(batch["labels"]))
    assert_gradients_match(run_model(step, batch), net, loss)


def framed(padding, read):
    return parse(
        f"""g (float[n, t, 2] x, {padding}) => (float[n, t, 2] hidden)
        <float[2] scale = {{1, 2}}, float zero = {{0}}> {{
            given = Cast<to = 1>({read}) total = ReduceMax<keepdims = 0>(given) nothing = Mul(total, zero)
            moved = Add(x, nothing) hidden = Mul(moved, scale)
        }}""",
        domains=(),
    )


@pytest.mark.parametrize(
    ("declared", "name", "given"),
    [
        ("float[n, t]", "input_mask", np.float32([[1, 0, 0], [1, 1, 0]])),
        ("bool[n, t]", "src_key_padding_mask", np.array([[0, 1, 1], [0, 0, 1]], bool)),
        ("int32[n]", "lengths", np.int32([1, 2])),
    ],
)
def test_padding_does_not_count(declared, name, given):
    step = pg.export_training_graph(framed(f"{declared} {name}", name), classes=3)
    x, weights = np.random.default_rng(0).random((2, 3, 2), np.float32), stored(step)
    pooled = np.stack([x[0, 0], x[1, :2].mean(0)]) * [1, 2]
    expected = pooled @ weights["classifier.weight"].T + weights["classifier.bias"]
    np.testing.assert_allclose(pg.Trainer(step).predict({"x": x, name: given})["logits"], expected, atol=1e-6)


def test_a_mask_of_unknown_meaning_is_refused():
    with pytest.raises(pg.PoolGradError, match="'padding_mask' marks as padding"):
        pg.export_training_graph(framed("bool[n, t] padding_mask", "padding_mask"), classes=3)


def test_a_classifier_that_also_gives_its_features_keeps_its_shape():
    net = Encoder(both(lambda net, hidden, _: net.pooler(hidden[:, 0])))
    step = pg.export_training_graph(exported(net, tokens(2), ["last_hidden_state", "logits"]), classes=3)
    assert stored(step)["pooler.weight"].shape == (3, WIDTH)
