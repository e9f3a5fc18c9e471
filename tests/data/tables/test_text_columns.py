"""Text columns give the tokens that the tokenizer itself pads."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import onnx_poolgrad as pg
from tests.support.graphs import parse
from tests.support.tables import VOCABULARY, encoder, review_rows, with_weights, write_csv, write_tokenizer

ROWS = review_rows()
TEXTS, OTHERS = [row[0] for row in ROWS[1:]], [row[0] for row in review_rows(seed=1)[1:]]
LABELS = np.array([row[1] == "good" for row in ROWS[1:]], np.int64)


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path / "tokenizer")


def tokens_of(folder, texts, most=99, prefix=""):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=1)
    tokenizer.enable_truncation(most)
    rows = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {prefix + name: np.array([getattr(row, x) for row in rows]) for name, x in fields.items()}


def trainer_of(*loss, **options):
    return pg.Trainer(pg.export_training_graph(encoder(), *loss, **options), learning_rate=0.05, threads=1)


def test_a_classifier_learns_and_carries_its_tokenizer(tmp_path, folder):
    path, trainer = write_csv(tmp_path / "t.csv", ROWS), trainer_of(classes=2)
    with pytest.warns(
        pg.PoolGradWarning, match=f"{sum('very very' in x for x in TEXTS)} of the texts .* cut at 6"
    ):
        trainer.fit(pg.Table(path, "mood", "Review", folder, max_length=6), 8, 8)
        arrays = tokens_of(folder, TEXTS, 6) | {"labels": LABELS}
        (folder / "tokenizer.json").unlink()
        scores = pg.Trainer(trainer.step_graph(), threads=1).evaluate(path)
    assert scores.loss == pytest.approx(trainer.evaluate(arrays).loss, rel=1e-5)
    assert scores.accuracy > 0.75


def test_two_columns_are_one_pair_for_a_label_and_two_sides_for_the_contrastive_loss(tmp_path, folder):
    pairs = list(zip(TEXTS, OTHERS, strict=True))
    records = [{"b": b, "a": a, "score": n / 7} for n, (a, b) in enumerate(pairs)]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))

    trainer = trainer_of("mse", classes=1)
    expected = trainer.evaluate(tokens_of(folder, pairs) | {"target": np.arange(len(pairs)) / 7})
    assert trainer.evaluate(pg.Table(path, "score", ["a", "b"], folder)).loss == pytest.approx(expected.loss)

    trainer = trainer_of("contrastive")
    expected = trainer.evaluate(tokens_of(folder, TEXTS) | tokens_of(folder, OTHERS, prefix="paired_"))
    table = pg.Table(path, text=["a", "b"], tokenizer=folder)
    assert trainer.evaluate(table).loss == pytest.approx(expected.loss, rel=1e-5)
    losses = trainer.fit(table, 5)
    assert losses[-1] < losses[0]
    (ours,), (theirs,) = (trainer.predict(data).values() for data in (table, tokens_of(folder, TEXTS)))
    np.testing.assert_allclose(ours[:, :4], theirs[:, :4], atol=1e-6)  # Each text has so many tokens.
    with pytest.raises(pg.PoolGradError, match="every row is a matching pair"):
        trainer.fit(pg.Table(path, "score", ["a", "b"], folder))


def test_a_net_without_a_mask_sees_the_same_padding_in_every_batch(tmp_path, folder):
    net = parse(
        """g (int64[batch, time] ids) => (float[batch, 2] y) {
            w = Gather(words, ids) y = ReduceMean<axes = [1], keepdims = 0>(w)
        }"""
    )
    trainer = pg.Trainer(pg.export_training_graph(with_weights(net, words=(len(VOCABULARY), 2))), threads=1)
    trainer.fit(pg.Table(path := write_csv(tmp_path / "t.csv", ROWS), "mood", tokenizer=folder))
    expected = trainer.evaluate({"ids": tokens_of(folder, TEXTS)["input_ids"], "labels": LABELS})
    assert trainer.evaluate(path, 1).loss == pytest.approx(expected.loss)


def test_what_does_not_fit_is_refused(tmp_path, folder):
    trainer, path = trainer_of(classes=2), write_csv(tmp_path / "t.csv", ROWS)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 16}')
    for table, message in [
        (pg.Table(path, "mood"), "name its column with --text"),
        (pg.Table(path, "mood", "mood", folder), "both the text and the label"),
        (pg.Table(path, "mood", "review", folder, 2), "adds 2 of its own"),
        (pg.Table(path, "mood", "review", folder, 17), "at most 16 tokens"),
        (
            pg.Table(write_csv(tmp_path / "gap.csv", [*ROWS, [" ", "bad"]]), "mood", "review", folder),
            "row 26, column 'review': the cell is empty",
        ),
    ]:
        with pytest.raises(pg.PoolGradError, match=message):
            trainer.fit(table)
    trainer.fit(pg.Table(path, "mood", "review", folder))
    (file := folder / "tokenizer.json").write_text(file.read_text().replace("film", "book"))
    with pytest.raises(pg.PoolGradError, match="another tokenizer"):
        trainer.fit(pg.Table(path, tokenizer=folder))


def test_a_broken_off_epoch_resumes_exactly_from_a_state_file(tmp_path, folder):
    path, (whole, first, second) = write_csv(tmp_path / "t.csv", ROWS), (trainer_of(classes=2) for _ in "abc")
    whole.fit(table := pg.Table(path, "mood", "review", folder), 2, 4)
    first.fit(table, 1, 4, on_step=lambda step: step.batch == 2)
    first.save_state(tmp_path / "state.safetensors")
    second.load_state(tmp_path / "state.safetensors")
    second.fit(path, 2)
    assert np.array_equal(second.state()["words"], whole.state()["words"])


@pytest.mark.parametrize(("places", "most"), [("Range(zero, size, one)", 6), ("CumSum(mask, one)", 4)])
def test_texts_are_cut_to_the_positions_that_the_net_has(tmp_path, folder, places, most):
    net = parse(
        f"""g (int64[n, t] ids, int64[n, t] mask) => (float[n, t, 8] hidden)
        <int64 zero = {{0}}, int64 one = {{1}}> {{
            shape = Shape(ids) size = Gather(shape, one) places = {places}
            w = Gather(words, ids) p = Gather("position_embeddings.weight", places) hidden = Add(w, p)
        }}"""
    )
    net = with_weights(net, words=(len(VOCABULARY), 8), **{"position_embeddings.weight": (6, 8)})
    trainer = pg.Trainer(pg.export_training_graph(net, classes=2, check=False), threads=1)
    with pytest.warns(pg.PoolGradWarning, match=f"cut at {most} tokens"):
        trainer.fit(pg.Table(write_csv(tmp_path / "t.csv", ROWS), "mood", "review", folder))
