"""Two commands train and a third predicts. Plain onnxruntime must agree with what that writes."""

import csv
import itertools

import numpy as np
import onnx
import pytest
import skl2onnx
from PIL import Image
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tokenizers import Tokenizer

from onnx_poolgrad.cli import main
from tests.support.images import PAINTS, class_maps, segmenter, write_segments
from tests.support.sessions import run_model
from tests.support.tables import KINDS, fruit, fruit_rows, write_csv


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_job(export, train, predict):
    assert main(["export", *export, "-o", "step.onnx"]) == 0
    assert main(["train", "step.onnx", *train, "-o", "out.onnx", "--inference-output", "model.onnx"]) == 0
    assert main(["predict", "model.onnx", *predict]) == 0


def answers_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["class"] for row in rows], [float(row["probability"]) for row in rows]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_perceptron_from_scikit_learn(tmp_path):
    features, places = fruit(seed=2)
    features, kinds = np.float32(features), np.take(KINDS, places).tolist()
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(8, max_iter=1, random_state=0))
    assert pipeline.fit(features, kinds).score(features, kinds) < 0.7
    onnx.save(skl2onnx.to_onnx(pipeline, features[:1]), "mlp.onnx")
    write_csv(tmp_path / "rows.csv", fruit_rows(90))
    write_csv(tmp_path / "new.csv", [row[2::-1] for row in fruit_rows(seed=2)], delimiter=";")
    train = ["--data", "rows.csv", "--label", "kind", "--epochs", "10", "--lr", "0.03"]
    run_job(["mlp.onnx"], train, ["--data", "new.csv", "-o", "answers.csv"])

    classes, probabilities = answers_in(tmp_path / "answers.csv")
    labels, maps = run_model(onnx.load("model.onnx"), {"X": features}, library=False).values()
    assert classes == labels.tolist() == kinds
    np.testing.assert_allclose(probabilities, [max(row.values()) for row in maps], atol=1e-4)


@pytest.mark.parametrize(("channels", "loss"), [(3, "cross-entropy"), (1, "bce")])
def test_a_segmentation_net(tmp_path, channels, loss):
    maps = class_maps(12)
    masks = maps if channels == 3 else (maps == 1) * 255
    onnx.save(segmenter(channels), "net.onnx")
    write_segments(
        tmp_path / "scans",
        maps[:10],
        lambda x: Image.fromarray(np.uint8(x if channels == 3 else (x == 1) * 255)),
    )
    (tmp_path / "new").mkdir()
    Image.fromarray(PAINTS[maps[11]].repeat(3, 1)).save("new/wide.png")
    train = ["--data", "scans", "--flip", "--epochs", "20", "--batch-size", "4", "--lr", "0.3"]
    run_job(["net.onnx", "--loss", loss], train, ["--data", "new", "-o", "masks/"])
    assert np.array_equal(np.asarray(Image.open("masks/wide.png")), masks[11].repeat(3, 1))


TOPICS = {
    "food": "soup bread cheese pasta salad rice cake pizza stew noodles",
    "sport": "football tennis rugby hockey golf cricket boxing cycling basketball swimming",
    "weather": "rain snow fog wind thunder frost hail sunshine drizzle storms",
}
FRAMES = [
    "We talked about {} all day.",
    "Is there {} tomorrow?",
    '"More {}," she said',
    "I never liked {}, really",
]


@pytest.mark.slow
def test_a_sentence_encoder_names_the_topics_of_words_that_it_was_not_trained_on(tmp_path):
    from huggingface_hub import snapshot_download

    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model.onnx", "*token*.json"])

    def rows(part):
        words = [(word, topic) for topic, text in TOPICS.items() for word in text.split()[part]]
        return [(frame.format(word), topic) for frame, (word, topic) in itertools.product(FRAMES, words)]

    texts, topics = map(list, zip(*rows(slice(7, None)), strict=True))
    write_csv(tmp_path / "rows.csv", [("Text", "Topic"), *rows(slice(7))])
    write_csv(tmp_path / "new.csv", [["text"], *([text] for text in texts)])
    train = ["--data", "rows.csv", "--text", "text", "--label", "topic", "--tokenizer", folder]
    train += ["--lr", "1e-4", "--epochs", "4", "--batch-size", "8"]
    run_job(
        [f"{folder}/onnx/model.onnx", "--classes", "3"], train, ["--data", "new.csv", "-o", "answers.csv"]
    )

    classes, probabilities = answers_in(tmp_path / "answers.csv")
    print(f"accuracy {np.mean(np.array(classes) == topics):.1%} on {len(topics)} new sentences")
    assert np.mean(np.array(classes) == topics) > 0.9
    encodings = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(row, field) for row in encodings]) for name, field in fields.items()}
    (logits,) = run_model(onnx.load("model.onnx"), feeds, library=False).values()
    np.testing.assert_allclose(probabilities, np.exp(logits).max(1) / np.exp(logits).sum(1), atol=1e-3)
