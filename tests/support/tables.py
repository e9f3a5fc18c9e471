"""Small tables, and nets that read them."""

import csv

import numpy as np
import onnx

from tests.support.graphs import parse

KINDS = ["apple", "lime", "plum"]
HEADER = ["width", "height", "weight", "kind"]
WORDS = {"good": ["fine", "great", "lovely"], "bad": ["awful", "dull", "poor"]}
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "film", "very", *WORDS["good"], *WORDS["bad"]]


def fruit(count=30, seed=0):
    """Features, and the places of their classes."""
    places = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(0, 0.3, (count, 3))
    return (np.eye(3)[places] * 2 + noise).round(2), places


def fruit_rows(count=30, seed=0):
    features, places = fruit(count, seed)
    return [HEADER, *([*map(str, x), KINDS[y]] for x, y in zip(features, places, strict=True))]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def with_weights(model, **shapes):
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def linear_net(outputs=3, inputs=3):
    text = f"g (float[n, {inputs}] x) => (float[n, {outputs}] y) {{ y = MatMul(x, w) }}"
    return with_weights(parse(text), w=(inputs, outputs))


def review_rows(count=24, seed=0):
    random = np.random.default_rng(seed)
    moods = [list(WORDS)[number % 2] for number in range(count)]
    texts = [f"a {'very ' * random.integers(4)}{random.choice(WORDS[mood])} film" for mood in moods]
    return [["review", "mood"], *zip(texts, moods, strict=True)]


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(pad_id=1, length=128)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def encoder():
    """It has no head, as sentence encoders come."""
    inputs = ", ".join(f"int64[batch, time] {x}" for x in ("input_ids", "attention_mask", "token_type_ids"))
    model = parse(
        f"""g ({inputs}) => (float[batch, time, 8] last_hidden_state) {{
            w = Gather(words, input_ids) t = Gather(types, token_type_ids) s = Add(w, t)
            last_hidden_state = Tanh(s)
        }}"""
    )
    return with_weights(model, words=(len(VOCABULARY), 8), types=(2, 8))
