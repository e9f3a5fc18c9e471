"""A table trains as the same numbers in arrays do."""

import json
import tracemalloc

import numpy as np
import pytest

import onnx_poolgrad as pg
from onnx_poolgrad.data.tables import row_file
from tests.support.graphs import parse
from tests.support.tables import HEADER, KINDS, fruit, fruit_rows, linear_net, with_weights, write_csv

FEATURES, PLACES = fruit()


def trainer_of(loss="cross-entropy", outputs=3, **options):
    return pg.Trainer(pg.export_training_graph(linear_net(outputs), loss, **options), threads=1)


def labelled(path, *columns, names=("kind",)):
    return write_csv(
        path, [[*HEADER[:3], *names], *([*x, *y] for x, *y in zip(FEATURES, *columns, strict=True))]
    )


@pytest.mark.parametrize("in_memory", [0, 2**20])
def test_training_holding_out_and_resuming_are_those_of_arrays(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(row_file, "_MOST_BYTES_IN_MEMORY", in_memory)
    path, ours, theirs = write_csv(tmp_path / "t.csv", fruit_rows()), trainer_of(), trainer_of()
    rest, held_out = pg.hold_out({"x": FEATURES, "labels": PLACES}, 0.3)
    theirs.fit(rest, 2, 4)
    ours.fit(pg.hold_out(pg.Table(path, "Kind"), 0.3)[0], 1, 4, on_step=lambda step: step.batch == 2)
    ours = pg.Trainer(ours.step_graph(), threads=1)
    ours.fit(pg.hold_out(path, 0.3)[0], 2)
    assert np.array_equal(ours.state()["w"], theirs.state()["w"])
    assert ours.evaluate(pg.hold_out(path, 0.3)[1]) == theirs.evaluate(held_out)
    assert json.loads(ours.metadata["class_names"]) == KINDS


def test_later_files_go_by_the_recorded_names(tmp_path):
    trainer = trainer_of()
    trainer.fit(table := pg.Table(write_csv(tmp_path / "t.csv", fruit_rows()), "kind"))
    expected = trainer.evaluate({"x": FEATURES[PLACES > 0], "labels": PLACES[PLACES > 0]})
    rows = [["note", *(cell.upper() for cell in row[::-1])] for row in fruit_rows() if row[3] != "apple"]
    rows[1:] = [["seen", *row[1:]] for row in rows[1:]]
    assert trainer.evaluate(write_csv(tmp_path / "other.csv", rows)) == expected
    write_csv(table.path, rows)
    assert trainer.evaluate(table) == expected

    rows[3][1] = "pear"
    with pytest.raises(pg.PoolGradError, match="row 4, column 'KIND' has 'pear', but the graph's classes"):
        trainer.fit(write_csv(tmp_path / "other.csv", rows))
    with pytest.raises(pg.PoolGradError, match="no column 'width' for the model's input"):
        trainer.fit(write_csv(tmp_path / "other.csv", [row[:-1] for row in rows]))


@pytest.mark.parametrize(
    ("cells", "classes", "places"),
    [
        (["2", "0.0", "2"], ["0", "1", "2"], [2, 0, 2]),
        (["10", "9", "1"], ["1", "9", "10"], [2, 1, 0]),
        (["01", "1", "007"], ["01", "1", "007"], [0, 1, 2]),
        (["a", "A", "b"], ["A", "a", "b"], [1, 0, 2]),
        (["1", "-100", "0"], ["0", "1", "2"], [1, -100, 0]),
    ],
)
def test_how_classes_are_numbered(tmp_path, cells, classes, places):
    trainer = trainer_of()
    trainer.fit(table := pg.Table(labelled(tmp_path / "t.csv", np.take(cells, PLACES)), "kind"))
    assert json.loads(trainer.metadata["class_names"]) == classes
    assert trainer.evaluate(table) == trainer.evaluate({"x": FEATURES, "labels": np.take(places, PLACES)})


def test_several_label_columns_keep_their_order(tmp_path):
    target = np.stack([PLACES == 0, PLACES != 1], 1)
    path = labelled(tmp_path / "t.csv", target[:, 0], target[:, 1] * 1, names=("sweet", "red"))
    for loss, task in (("bce", "labels"), ("mse", "numbers")):
        trainer = trainer_of(loss, 2)
        trainer.fit(pg.Table(path, ["sweet", "red"]))
        expected = trainer.evaluate({"x": FEATURES, "target": target})
        assert trainer.evaluate(pg.Table(path, ["RED", "sweet"])) == expected
        assert json.loads(trainer.metadata["table_columns"])["task"] == task
    with pytest.raises(pg.PoolGradError, match="row 4, column 'red': '2' is not from 0 to 1"):
        trainer_of("bce", 2).fit(
            pg.Table(labelled(path, PLACES * 0, PLACES, names=("sweet", "red")), ["sweet", "red"])
        )


@pytest.mark.parametrize(("cells", "target"), [(["spam", "ham", "ham"], [1, 0, 0]), ([1, 0, 0.25],) * 2])
def test_one_output_learns_two_classes_or_a_probability(tmp_path, cells, target):
    trainer, table = (
        trainer_of("bce", 1),
        pg.Table(labelled(tmp_path / "t.csv", np.take(cells, PLACES)), "kind"),
    )
    assert trainer.evaluate(table) == trainer.evaluate({"x": FEATURES, "target": np.take(target, PLACES)})


def test_each_head_gets_its_own_column(tmp_path):
    net = parse("g (float[n, 3] x) => (float[n, 3] a, float[n, 1] b) { a = MatMul(x, v) b = MatMul(x, w) }")
    step = pg.export_training_graph(with_weights(net, v=(3, 3), w=(3, 1)), ["cross-entropy", "mse"])
    path = labelled(tmp_path / "t.csv", np.take(KINDS, PLACES), PLACES / 2, names=("kind", "price"))
    trainer = pg.Trainer(step, threads=1)
    expected = trainer.evaluate({"x": FEATURES, "a_labels": PLACES, "b_target": PLACES / 2})
    assert trainer.evaluate(pg.Table(path, ["kind", "price"])) == expected


def test_wrong_options_are_refused(tmp_path):
    path, trainer = write_csv(tmp_path / "t.csv", fruit_rows()), trainer_of()
    for options, message in [
        ({}, "name the column to learn with --label"),
        ({"label": 3}, "expected a column's name"),
        ({"label": ["kind", "KIND"]}, "named twice"),
        ({"label": ["kind", "width"]}, "the label columns are 'kind', 'width'"),
        ({"label": "kind", "text": "width"}, "needs --tokenizer"),
        ({"label": "kind", "max_length": 0}, "the maximum length is 0"),
    ]:
        with pytest.raises(pg.PoolGradError, match=message):
            trainer.fit(pg.Table(path, **options))


def test_the_cells_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(row_file, "_MOST_BYTES_IN_MEMORY", 0)
    trainer, peaks = pg.Trainer(pg.export_training_graph(linear_net(inputs=100)), threads=1), []
    for count in (700, 700, 2800):
        path = write_csv(tmp_path / "t.csv", [[*range(100), "kind"], *[[*[1] * 100, 2]] * count])
        tracemalloc.start()
        try:
            trainer.fit(pg.Table(path, "kind"), batch_size=100)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] - peaks[1] < 2100 * 100  # A row's numbers take 400 bytes.


def test_a_class_may_be_written_as_numpy_saves_it(tmp_path):
    trainer, some = trainer_of(), np.maximum(PLACES, 1)
    trainer.fit(pg.Table(labelled(tmp_path / "t.csv", PLACES), "kind"))
    path = labelled(tmp_path / "u.csv", [f"{place:.18e}" for place in some])
    assert trainer.evaluate(path) == trainer.evaluate({"x": FEATURES, "labels": some})
