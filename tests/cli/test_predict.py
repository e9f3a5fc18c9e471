"""`predict`, judged by the saved model on plain onnxruntime and by scikit-learn's scores."""

import csv
import shlex
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from PIL import Image
from sklearn import metrics

import onnx_poolgrad as pg
from onnx_poolgrad.cli import main
from tests.support import tables
from tests.support.chats import FACTS, chat, language_model, template_of, write_lines, write_tokenizer
from tests.support.graphs import parse
from tests.support.images import TINTS, image_classifier, write_images

X = np.random.default_rng(0).normal(size=(45, 3)).astype(np.float32)
NAMES = ["-1", "=1+1", "a $b$ \x1b[2J"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    assert main([*shlex.split(command), "--threads", "1"]) == 0


def train(model, loss, flags):
    onnx.save(pg.export_training_graph(model, loss, check=False), "step.onnx")
    run(f"train step.onnx -o trained.onnx --inference-output model.onnx {flags}")


def linear(outputs=3, ending="Identity", batch="n"):
    model = parse(
        f"g (float[{batch}, 3] x) => (float[{batch}, {outputs}] y) {{ s = MatMul(x, w) y = {ending}(s) }}"
    )
    weights = np.random.default_rng(1).normal(size=(3, outputs)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def plain(x):
    session = onnxruntime.InferenceSession("model.onnx")
    first = session.get_inputs()[0]
    size = first.shape[0] if isinstance(first.shape[0], int) else 1
    return np.stack([session.run(None, {first.name: np.stack([row] * size)})[0][0] for row in x])


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


def write_table(path, **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def answers():
    with open("answers.csv", newline="", encoding="utf-8") as file:  # noqa: PTH123
        header, *rows = csv.reader(file)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def assert_near(cells, expected):
    np.testing.assert_allclose(np.array(cells, float), expected, rtol=1e-4, atol=1e-6)


def assert_scores_shown(out, true, said):
    precision, recall, _, count = metrics.precision_recall_fscore_support(true, said)
    expected = [[f"{p:.3f}", f"{r:.3f}", str(n)] for p, r, n in zip(precision, recall, count, strict=True)]
    assert [line.split()[-3:] for line in out.splitlines()[1 : 1 + len(count)]] == expected


@pytest.mark.parametrize("model", ["model.onnx", "trained.onnx"])
def test_a_classifier_on_a_table(model, tmp_path, capsys):
    true, features = X.argmax(1), dict(zip("abc", X.T, strict=True))
    write_table("rows.csv", kind=np.take(NAMES, true), **features)
    train(linear(), "cross-entropy", "--data rows.csv --label kind --epochs 8 --lr 0.1")
    expected = softmax(plain(X))
    capsys.readouterr()
    run(f"predict {model} --data rows.csv -o answers.csv --plot matrix.svg --batch-size 7")
    found, written = answers(), ["-1", "'=1+1", NAMES[2]]
    assert found["class"] == np.take(written, expected.argmax(1)).tolist()
    assert found["label"] == np.take(written, true).tolist()
    assert found["row"] == [str(number) for number in range(1, 46)]
    assert_near(found["probability"], expected.max(1))
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert_scores_shown(out, true, expected.argmax(1))
    assert r"a $b$ \x1b[2J" in (tmp_path / "matrix.svg").read_text()

    write_table("new.csv", note=true, **dict(reversed(features.items())))
    run(f"predict {model} --data new.csv -o answers.csv")
    assert list(answers()) == ["row", "class", "probability"]
    assert answers()["class"] == found["class"]


@pytest.mark.parametrize(
    ("outputs", "ending", "loss", "batch"),
    [
        (3, "Identity", "cross-entropy", "4"),
        (3, "Softmax", "cross-entropy", "n"),
        (3, "LogSoftmax", "cross-entropy", "n"),
        (1, "Identity", "bce", "n"),
        (1, "Sigmoid", "bce", "1"),
    ],
)
def test_probabilities_are_squashed_once(outputs, ending, loss, batch):
    truth = {"target": X[:, :1] > 0} if loss == "bce" else {"labels": X.argmax(1)}
    np.savez("data.npz", x=X, **truth)
    np.savez("new.npz", x=X)
    train(linear(outputs, ending, batch), loss, "--data data.npz")
    y = plain(X)
    if loss == "bce":
        y = y if ending == "Sigmoid" else 1 / (1 + np.exp(-y))
        expected = np.hstack([1 - y, y])
    else:
        expected = y if ending == "Softmax" else softmax(y)
    run("predict model.onnx --data new.npz -o answers.csv")
    assert_near(answers()["class"], expected.argmax(1))
    assert_near(answers()["probability"], expected.max(1))


def test_regression_and_several_labels(capsys):
    features, true = dict(zip("abc", X.T, strict=True)), (X[:, :2] > 0).astype(int)
    write_table("rows.csv", **features, hot=true[:, 0], wet=true[:, 1])
    train(linear(2), "mse", "--data rows.csv --label hot --label wet")
    run("predict model.onnx --data rows.csv -o answers.csv")
    assert_near([answers()["hot"], answers()["wet"]], plain(X).T)
    assert f"{metrics.mean_absolute_error(true[:, 1], plain(X)[:, 1]):.4g}" in capsys.readouterr().out

    train(linear(2), "bce", "--data rows.csv --label hot --label wet --overwrite")
    capsys.readouterr()
    run("predict model.onnx --data rows.csv -o answers.csv")
    assert_near(answers()["probability_wet"], 1 / (1 + np.exp(-plain(X)[:, 1])))
    assert answers()["class"] == ["|".join(np.compress(row, ["hot", "wet"])) for row in plain(X) > 0]
    assert_scores_shown(capsys.readouterr().out, true, plain(X) > 0)


def test_a_model_that_records_nothing_gives_its_numbers_unless_told(capsys):
    onnx.save(linear(), "model.onnx")
    np.savez("new.npz", x=X)
    run("predict model.onnx --data new.npz -o answers.csv")
    assert_near(answers()["y_2"], plain(X)[:, 2])
    assert "--loss cross-entropy" in capsys.readouterr().err
    run("predict model.onnx --data new.npz -o answers.csv --loss cross-entropy")
    assert_near(answers()["probability"], softmax(plain(X)).max(1))


def test_a_model_that_python_trained_records_its_loss():
    trainer = pg.Trainer(pg.export_training_graph(linear()), threads=1)
    trainer.fit({"x": X, "labels": X.argmax(1)})
    trainer.save("model.onnx", inference=True)
    np.savez("new.npz", x=X)
    run("predict model.onnx --data new.npz -o answers.csv")
    assert_near(answers()["probability"], softmax(plain(X)).max(1))


def test_a_new_last_layer_does_not_keep_the_old_classes_names(tmp_path):
    write_table("rows.csv", kind=np.take(list("xyz"), X.argmax(1)), **dict(zip("abc", X.T, strict=True)))
    train(linear(), "cross-entropy", "--data rows.csv --label kind")
    onnx.save(pg.export_training_graph("model.onnx", classes=4), "four.onnx")
    np.savez("new.npz", x=X)
    run("predict four.onnx --data new.npz -o answers.tsv")
    _, *rows = (tmp_path / "answers.tsv").read_text().splitlines()
    assert {row.split("\t")[1] for row in rows} <= set("0123")


def test_each_of_several_losses_has_its_own_columns_and_scores(capsys):
    model, kinds = linear(), np.take(list("xyz"), X.argmax(1))
    model.graph.node.append(onnx.helper.make_node("Neg", ["s"], ["z"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, ["n", 3]))
    write_table("rows.csv", kind=kinds, **dict(zip("abcuvw", [*X.T, *X.T], strict=True)))
    train(model, ["cross-entropy", "mse"], "--data rows.csv --label kind --label u --label v --label w")
    capsys.readouterr()
    run("predict model.onnx --data rows.csv -o answers.csv")
    out, err = capsys.readouterr()
    said = np.take(list("xyz"), plain(X).argmax(1))
    assert answers()["kind_class"] == said.tolist()
    assert_near(answers()["v"], -plain(X)[:, 1])
    assert_scores_shown(out, kinds, said)
    assert f"{metrics.mean_absolute_error(X[:, 1], -plain(X)[:, 1]):.4g}" in out
    assert not err


def test_photos_are_prepared_as_in_training(tmp_path, capsys):
    write_images(tmp_path / "photos", each=2)
    train(image_classifier(), "cross-entropy", "--data photos --mean 0.5 --deviation 0.2 --flip")
    (flat := tmp_path / "flat").mkdir()
    for name, tint in zip(["=a.png", "c.png", "d.png"], TINTS, strict=True):
        shutil.copy(f"photos/{tint}/0000.png", flat / name)
    pixels = np.stack([np.asarray(Image.open(path), np.float32) for path in sorted(flat.iterdir())])
    expected = softmax(plain((pixels.transpose(0, 3, 1, 2) / 255 - 0.5) / 0.2))
    (flat / "b.png").write_bytes((flat / "c.png").read_bytes()[:100])
    with pytest.warns(pg.PoolGradWarning, match="b.png"):
        scores = pg.Trainer("trained.onnx", threads=1).predict(flat)["scores"]
    assert_near(softmax(scores), expected)
    run("predict model.onnx --data flat -o answers.csv")
    assert answers()["file"] == ["'=a.png", "c.png", "d.png"]
    assert answers()["class"] == np.take(list(TINTS), expected.argmax(1)).tolist()
    assert_near(answers()["probability"], expected.max(1))


def test_masks_have_their_images_sizes(tmp_path, capsys):
    model = parse("g (float[n, 3, 8, 8] x) => (float[n, 3, 8, 8] y) { y = Conv(x, k) }")
    eye = np.eye(3, dtype=np.float32)[..., None, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(eye, "k"))
    true = np.random.default_rng(0).integers(3, size=(2, 2, 2), dtype=np.uint8).repeat(8, 1).repeat(12, 2)
    for kind, arrays in (("images", np.eye(3, dtype=np.uint8)[true] * 255), ("masks", true)):
        (tmp_path / "set" / kind).mkdir(parents=True)
        for name, array in zip("ab", arrays, strict=True):
            Image.fromarray(array).save(f"set/{kind}/{name}.png")
    train(model, "cross-entropy", "--data set")
    for _ in range(2):
        run("predict model.onnx --data set -o found/")
    np.testing.assert_equal([np.asarray(Image.open(f"found/{name}.png")) for name in "ab"], true)
    assert "mean IoU 100.00%" in capsys.readouterr().out
    run("predict model.onnx --data set/images -o answers.csv")
    assert_near(answers()["share_1"], (true == 1).mean((1, 2)))
    assert main(["predict", "model.onnx", "--data", "set/images", "-o", "set/masks"]) == 2
    assert "a.png of its own" in capsys.readouterr().err


def test_texts_keep_their_order_and_their_padding_does_not_count(tmp_path):
    model = parse(
        """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 4] hidden) {
            own = Gather(table, input_ids) seen = Cast<to = 1>(attention_mask)
            axes = Constant<value_ints = [2]>()
            wide = Unsqueeze(seen, axes) hidden = Add(own, wide)
        }"""
    )
    table = np.random.default_rng(0).normal(size=(320, 4)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, "model.onnx")
    texts = ["xyz"[n % 3] * (1 + n * 7 % 11) for n in range(70)]
    write_table("texts.csv", id=range(70), words=texts)
    judge = tokenizers.Tokenizer.from_file(str(write_tokenizer(tmp_path / "words") / "tokenizer.json"))
    judge.no_truncation()
    expected = [table[judge.encode(text).ids] + 1 for text in texts]
    run("predict model.onnx --data texts.csv --text words --tokenizer words --batch-size 2 -o answers.csv")
    assert_near([answers()[f"hidden_{n}"] for n in range(4)], np.array([x.mean(0) for x in expected]).T)

    trainer = pg.Trainer(pg.export_training_graph(model, "mse", check=False), threads=1)
    hidden = trainer.predict(pg.Table("texts.csv", text="words", tokenizer="words"), 2)["hidden"]
    for found, tokens in zip(hidden, expected, strict=True):
        assert_near(found[: len(tokens)], tokens)


def test_a_language_model_learns_and_answers(tmp_path, capsys):
    write_tokenizer(tmp_path / "words", template_of("chatml"))
    write_lines(tmp_path / "facts.jsonl", [{"messages": chat(*fact)} for fact in FACTS.items()])
    train(language_model(), "next-token", "--data facts.jsonl --tokenizer words --epochs 100 --lr 0.02")
    run("predict model.onnx --data facts.jsonl --tokenizer words -o answers.csv")
    assert answers() == {"line": ["1", "2", "3"], "answer": [*FACTS.values()], "label": [*FACTS.values()]}
    assert "3 of 3 answers" in capsys.readouterr().out
    write_table("questions.csv", Question=list(FACTS))
    run("predict trained.onnx --data questions.csv --text question --tokenizer words -o answers.csv")
    assert answers()["answer"] == [*FACTS.values()]


def test_a_refusal_leaves_every_file_as_it_was(tmp_path, capsys):
    features = dict(zip("abc", X.T, strict=True))
    write_table("rows.csv", kind=X.argmax(1), **features)
    write_table("new.csv", **features)
    write_table("bad.csv", **features | {"b": [*X[1:, 1], "?"]})
    train(linear(), "cross-entropy", "--data rows.csv --label kind")
    (tmp_path / "answers.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flags, cause in {
        "--data rows.csv -o rows.csv": "it holds the data",
        "--data rows.csv -o model.onnx": "it holds the model",
        "--data rows.csv -o trained.onnx": "it holds a model",
        "--data rows.csv -o answers.xlsx": "a CSV or TSV file",
        "--data rows.csv -o found/": "name a CSV file",
        "--data rows.csv -o answers.csv --prediction z": "'y'",
        "--data rows.csv -o answers.csv --batch-size 0": "at least 1",
        "--data rows.csv -o answers.csv --mean 0.5": "for a folder of images",
        "--data bad.csv -o answers.csv": "row 46, column 'b'",
        "--data new.csv -o answers.csv --plot matrix.png": "needs labels",
    }.items():
        assert main(["predict", "model.onnx", *flags.split()]) == 2
        assert cause in capsys.readouterr().err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_trainer_predicts_on_all_that_it_fits(tmp_path):
    onnx.save(linear(), "model.onnx")
    trainer, labels = pg.Trainer(pg.export_training_graph(linear(), check=False), threads=1), X.argmax(1)
    np.savez("data.npz", x=X, labels=labels)
    (tmp_path / "arrays").mkdir()
    np.save("arrays/x.npy", X)
    pairs = [(X[:40], labels[:40]), (X[40:], labels[40:])]
    for data in ("data.npz", "arrays", pairs, iter([X[:3], X[3:]]), [{"x": X, "labels": labels}]):
        assert_near(trainer.predict(data)["y"], plain(X))
    assert_near(trainer.predict({"x": X}, batch_size=3)["y"], plain(X))
    assert sum(len(trainer.predict(part)["y"]) for part in pg.hold_out("data.npz", 0.3)) == len(X)


def test_a_result_without_columns_and_two_heads():
    model = parse("g (float[n, 3] x) => (float[n] y) <float[3] w = {1, 2, 3}> { y = MatMul(x, w) }")
    features = dict(zip("abc", X.T, strict=True))
    write_table("rows.csv", **features, price=X.sum(1))
    train(model, "mse", "--data rows.csv --label price")
    run("predict model.onnx --data rows.csv -o answers.csv")
    assert_near(answers()["price"], plain(X))

    model.graph.node.append(onnx.helper.make_node("Mul", ["x", "w"], ["z"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, ["n", 3]))
    write_table("rows.csv", **features, price=X.sum(1), kind=np.take(list("xyz"), X.argmax(1)))
    train(model, ["mse", "cross-entropy"], "--data rows.csv --label price --label kind --overwrite")
    run("predict model.onnx --data rows.csv -o answers.csv")
    price, scores = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X})
    assert_near(answers()["price"], price)
    assert answers()["kind_class"] == np.take(list("xyz"), scores.argmax(1)).tolist()


def test_a_model_that_was_trained_on_pairs_embeds_one_text(tmp_path):
    words = tables.write_tokenizer(tmp_path / "words")
    texts = [row[0] for row in tables.review_rows(6)[1:]]
    write_table("pairs.csv", question=texts, answer=texts[::-1])
    train(
        tables.encoder(), "contrastive", f"--data pairs.csv --text question --text answer --tokenizer {words}"
    )
    run("predict model.onnx --data pairs.csv -o answers.csv")
    first = list(answers().values())[1:]
    run("predict model.onnx --data pairs.csv -o answers.csv --text answer")
    assert_near([column[::-1] for column in list(answers().values())[1:]], np.array(first, float))
