"""Models as skl2onnx writes them, judged by scikit-learn."""

import numpy as np
import pytest
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import onnx_poolgrad as pg
from tests.support.sessions import run_model
from tests.support.tables import HEADER, KINDS, fruit, review_rows, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FEATURES, PLACES = fruit()
FEATURES = np.float32(FEATURES)


def trainer_of(estimator, loss="cross-entropy", **conversion):
    model = skl2onnx.to_onnx(estimator, **conversion or {"X": FEATURES[:1]})
    return pg.Trainer(
        pg.export_training_graph(model, loss), "sgd", learning_rate=0.5, weight_decay=0, threads=1
    )


def table_of(path, answers):
    return pg.Table(
        write_csv(path, [HEADER, *([*x, y] for x, y in zip(FEATURES, answers, strict=True))]), "kind"
    )


@pytest.mark.parametrize("classes", [KINDS, [7, 3, 5], ["yes", "no", "no"], [0, 1, 1]], ids=str)
def test_a_logistic_regression_takes_the_step_that_its_gradient_gives(tmp_path, classes):
    answers = np.take(classes, PLACES)
    estimator = LogisticRegression(C=0.01).fit(FEATURES, answers)
    trainer = trainer_of(estimator)
    (loss,) = trainer.fit(table_of(tmp_path / "t.csv", answers))
    assert loss == pytest.approx(log_loss(answers, estimator.predict_proba(FEATURES)), rel=1e-5)

    errors = estimator.predict_proba(FEATURES) - (answers[:, None] == estimator.classes_)
    errors = errors[:, -len(estimator.coef_) :]
    estimator.coef_ -= 0.5 * errors.T @ FEATURES / len(errors)
    estimator.intercept_ -= 0.5 * errors.mean(0)
    labels, maps = run_model(trainer.inference_model(), {"X": FEATURES}, library=False).values()
    assert labels.tolist() == estimator.predict(FEATURES).tolist()
    found = [[row[name] for name in estimator.classes_.tolist()] for row in maps]
    np.testing.assert_allclose(found, estimator.predict_proba(FEATURES), atol=1e-5)


@pytest.mark.parametrize(("loss", "count"), [("log_loss", 3), ("modified_huber", 3), ("modified_huber", 2)])
def test_the_probabilities_of_an_sgd_classifier_are_not_squashed_again(loss, count):
    labels = PLACES % count
    estimator = SGDClassifier(loss, alpha=1, random_state=0).fit(FEATURES, labels)
    trainer = trainer_of(estimator)
    expected = log_loss(labels, estimator.predict_proba(FEATURES))
    assert trainer.step({"X": FEATURES, "labels": labels}) == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(trainer.step({"X": 1000 * FEATURES, "labels": labels}))


def test_a_ridge_regression_trains_to_the_least_squares(tmp_path):
    trainer = trainer_of(Ridge(100).fit(FEATURES, PLACES), "mse")
    table = table_of(tmp_path / "t.csv", PLACES)
    for _ in range(400):
        trainer.step({"X": FEATURES, "target": PLACES}, 0.2)
    best = np.mean((Ridge(0).fit(FEATURES, PLACES).predict(FEATURES) - PLACES) ** 2)
    assert trainer.evaluate(table).loss == pytest.approx(best, rel=0.01)


def test_a_perceptron_keeps_its_classes_when_a_file_lacks_one(tmp_path):
    answers = np.take(KINDS, PLACES)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(4, max_iter=5, random_state=0))
    trainer = trainer_of(pipeline.fit(FEATURES, answers))
    answers[PLACES == 0] = "plum"
    expected = log_loss(answers, pipeline.predict_proba(FEATURES), labels=KINDS)
    assert trainer.fit(table_of(tmp_path / "t.csv", np.char.upper(answers))) == [
        pytest.approx(expected, rel=1e-5)
    ]
    with pytest.raises(pg.PoolGradError, match="has 'pear', but the graph's classes are 'apple'"):
        trainer_of(pipeline).fit(table_of(tmp_path / "t.csv", np.where(PLACES, answers, "pear")))


@pytest.mark.filterwarnings("error::onnx_poolgrad.PoolGradWarning")
@pytest.mark.parametrize("by_name", [True, False])
def test_gaps_are_taken_only_where_they_are_imputed_and_strings_where_they_are_encoded(tmp_path, by_name):
    cells = FEATURES.astype(object)
    cells[::4, 0] = np.nan
    steps = [("gaps", SimpleImputer(), [0]), ("whole", StandardScaler(), [1])]
    types = [("X", FloatTensorType([None, 3]))]
    if by_name:
        cells[:, 2] = np.take(["red", "green"], PLACES % 2)
        steps.append(("colour", OneHotEncoder(), [2]))
        types = [(name, FloatTensorType([None, 1])) for name in ("size (cm)", "age")]
        types.append(("colour", StringTensorType([None, 1])))
    pipeline = make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(cells, PLACES)
    trainer, expected = (
        trainer_of(pipeline, initial_types=types),
        log_loss(PLACES, pipeline.predict_proba(cells)),
    )

    rows = [["Size (cm)", "Age", "Colour", "kind"]]
    rows += [
        [*(str(x).replace("nan", "").title() for x in row), y] for row, y in zip(cells, PLACES, strict=True)
    ]
    table = pg.Table(write_csv(tmp_path / "t.csv", [row[:: -1 if by_name else 1] for row in rows]), "kind")
    assert trainer.evaluate(table).loss == pytest.approx(expected, rel=1e-5)
    assert trainer.fit(pg.hold_out(table, 0.2)[0], 2) and trainer.evaluate(table).loss < expected

    rows[2][1] = ""
    with pytest.raises(pg.PoolGradError, match="row 3, column 'Age': the cell is empty"):
        trainer.fit(write_csv(tmp_path / "gap.csv", rows))

    if by_name:
        rows[2][1:3] = "1", "blue"
        with pytest.raises(pg.PoolGradError, match="row 3, column 'Colour': 'blue' is none of the model's"):
            trainer.fit(write_csv(tmp_path / "gap.csv", rows))


def test_a_pipeline_that_counts_words_takes_a_text_column(tmp_path):
    texts, moods = zip(*review_rows()[1:], strict=True)
    pipeline = make_pipeline(CountVectorizer(lowercase=False), LogisticRegression()).fit(texts, moods)
    trainer = trainer_of(pipeline, initial_types=[("input", StringTensorType([None, 1]))])
    path = write_csv(tmp_path / "t.csv", [[*row, "other"] for row in review_rows()])
    first, second = trainer.fit(pg.Table(path, "mood", "review"), 2)
    assert second < first == pytest.approx(log_loss(moods, pipeline.predict_proba(texts)), rel=1e-5)


def test_a_logistic_regression_takes_a_new_last_layer():
    model = skl2onnx.to_onnx(LogisticRegression().fit(FEATURES, PLACES), FEATURES[:1])
    results = pg.Trainer(pg.export_training_graph(model, classes=5), threads=1).predict({"X": FEATURES})
    assert list(results["output_probability"][0]) == [0, 1, 2, 3, 4]


def test_divergence_is_not_blamed_on_the_gaps_that_a_model_imputes():
    gappy = np.where(np.eye(30, 3) > 0, np.nan, FEATURES)
    trainer = trainer_of(make_pipeline(SimpleImputer(), Ridge()).fit(gappy, PLACES), "mse")
    with pytest.raises(pg.PoolGradError, match="a lower learning rate"):
        trainer.step({"X": gappy, "target": np.full((30, 1), 1e30)})
