"""Small tables, and nets that read them."""

import csv
import shutil

import numpy as np
import onnx

from tests.support.graphs import parse
from tests.support.images import class_maps, segmenter, write_segments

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


def write_examples(folder):
    """Small stand-ins for the files that the manual's pages on tables and segmentation name."""
    for name, seed in (("fruit", 0), ("more_fruit", 1), ("new_fruit", 2)):
        write_csv(folder / f"{name}.csv", fruit_rows(60, seed))
    write_csv(folder / "reviews.csv", review_rows(60))
    write_csv(folder / "new_reviews.csv", [row[:1] for row in review_rows(4)])
    pairs = zip(review_rows()[1:], review_rows(seed=1)[1:], strict=True)
    write_csv(folder / "questions.csv", [["question", "answer"], *([a[0], b[0]] for a, b in pairs)])
    (write_tokenizer(folder / "MiniLM") / "onnx").mkdir()
    onnx.save(encoder(), folder / "MiniLM/onnx/model.onnx")
    onnx.save(segmenter(), folder / "unet.onnx")
    write_segments(folder / "scans", class_maps(24))
    shutil.copytree(folder / "scans/images", folder / "new_scans")
