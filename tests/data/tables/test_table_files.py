"""Files as people save them give the clean file's result, or a message that names the cause."""

import json
import sys

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_poolgrad as pg
from onnx_poolgrad.data.tables.files import open_table
from onnx_poolgrad.data.tables.numbers import Numbers
from tests.support.tables import fruit, fruit_rows, linear_net, write_csv

ROWS = fruit_rows()
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)
HEAD, BODY = CLEAN.split("\n", 1)
RECORDS = [dict(zip(ROWS[0], [*map(float, row[:3]), row[3]], strict=True)) for row in ROWS[1:]]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def trainer():
    return pg.Trainer(pg.export_training_graph(linear_net()), threads=1)


@pytest.fixture(scope="module")
def expected(trainer):
    features, places = fruit()
    return trainer.evaluate({"x": features, "labels": places})


def score(trainer, path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return trainer.evaluate(pg.Table(path, "kind"))


VARIANTS = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";").replace(".", ","),
    "tabs.CSV": CLEAN.replace(",", "\t"),
    "bars.txt": CLEAN.replace(",", "|"),
    "mark.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed ends.csv": CLEAN.replace("\n", "\r\n", 5).replace("lime\n", "lime\r"),
    "title.csv": "Kind\nFruit, 2024, by size, and kind\n,,,\n" + CLEAN,
    "empty rows.csv": "\n" + CLEAN.replace("plum\n", "plum\n\n , ,,\n"),
    "case.csv": HEAD.upper().replace(",", " ,") + "\n" + BODY.replace("lime", " Lime ", 1),
    "blanks.csv": CLEAN.replace(",", ", ").replace("plum", '"plum" '),
    "last separator.csv": CLEAN.replace("\n", ",\n"),
    "pandas.csv": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "joined.csv": CLEAN.replace("plum\n", f"plum\n{HEAD}\n", 1),
    "minus.csv": CLEAN.replace("-", "\u2212"),
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "keys.jsonl": LINES.replace(
        "\n", "\n" + json.dumps(dict(reversed(RECORDS[1].items()))) + "\n", 1
    ).replace(json.dumps(RECORDS[1]) + "\n", ""),
    "first keys.jsonl": LINES.replace(json.dumps(RECORDS[0]), json.dumps(dict(reversed(RECORDS[0].items())))),
    "key case.jsonl": LINES.replace("height", "Height", 2),
    "sep.csv": "sep=;\n" + CLEAN.replace(",", ";"),
    "joined marks.csv": "\ufeff" + CLEAN.replace("plum\n", f"plum\n\ufeff{HEAD}\n", 1),
    "unseen blanks.csv": CLEAN.replace("lime", "\u00a0lime\u200b", 1),
    "array [1]*.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_scores_as_the_arrays_do(trainer, expected, tmp_path, name):
    assert score(trainer, tmp_path / name, VARIANTS[name]) == expected


def test_parquet_is_one_local_file_whatever_its_name(trainer, expected, tmp_path, monkeypatch):
    source, folder = write_csv(tmp_path / "rows.csv", ROWS), tmp_path / "kind=pear"
    folder.mkdir()
    duckdb.read_csv(source).write_parquet(str(folder / "it's [a].parquet"))
    duckdb.read_csv(source).limit(4).write_parquet(str(folder / "it's a.parquet"))
    assert trainer.evaluate(pg.Table(folder / "it's [a].parquet", "kind")) == expected
    for path in (folder / "*.parquet", "s3://bucket/rows.parquet"):
        with pytest.raises(pg.PoolGradError, match="does not exist"):
            trainer.evaluate(pg.Table(path, "kind"))
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(pg.PoolGradError, match=r"onnx-poolgrad\[tables\]"):
        trainer.evaluate(pg.Table(folder / "it's a.parquet", "kind"))


FAULTS = {
    "empty.csv": ("", "is empty"),
    "header.csv": (HEAD, "no rows below its header"),
    "headless.csv": (BODY, "no header, and so no column 'kind'"),
    "percent.csv": (CLEAN + "1,2,3%,plum", "'3%' is no number; save the column as plain numbers"),
    "totals.csv": (CLEAN + "{:.2f},{:.2f},{:.2f},plum".format(*fruit()[0].sum(0)), "row 32 holds the sums"),
    "key twice.jsonl": (LINES + '{"width": 1, ' + json.dumps(RECORDS[0])[1:], "line 31 has the key 'width'"),
    "no order.jsonl": (LINES + "".join(json.dumps(x, sort_keys=True) + "\n" for x in RECORDS), "keys' order"),
    "gap.csv": (f"Title\n\n{CLEAN}1,,3,plum", "row 34, column 'height': the cell is empty"),
    "late.csv": (HEAD + "\n" + BODY * 40 + "1,2,n/a,plum", "row 1202, column 'weight': 'n/a' is no number"),
    "unit.csv": (CLEAN + "1,2,3 kg,plum", "'3 kg' is no number"),
    "underscore.csv": (CLEAN + "1,2,3_0,plum", "'3_0' is no number"),
    "huge.csv": (CLEAN + "1,2,1e39,plum", "'1e39' is no float32"),
    "comma.csv": (
        CLEAN + '1,2,"3,5",plum',
        "row 32, column 'weight': '3,5' is no number with a decimal point",
    ),
    "no class.csv": (CLEAN + "1,2,3,", "row 32, column 'kind': the cell is empty"),
    "typo.csv": (CLEAN + "1,2,3,plun", "4 classes.*'plun' in .*row 32"),
    "short.csv": (CLEAN + "1,2,plum", "row 32 has 3 cells, but the header in row 1 has 4"),
    "long.csv": (f"{HEAD}\n1,2,3,5,plum\n{BODY}", "row 2 has 5 cells"),
    "quote.csv": (f'{HEAD}\n1,2,3,plum\n1,2,3,"lime\n{BODY}', "row 3: a quotation mark"),
    "more.csv": (CLEAN.replace("\n", ",7\n"), "4 columns beside the label"),
    "twice.csv": (CLEAN.replace("height", "width"), "several columns called 'width'"),
    "latin.csv": (CLEAN.replace("plum", "prün").encode("latin-1"), "not UTF-8"),
    "cut.jsonl": (LINES + "\n" + LINES[:20], "line 32 is no whole JSON object"),
    "null.jsonl": (
        LINES + '{"width": null, "height": 1, "weight": 1, "kind": "plum"}',
        "line 31, column 'width'",
    ),
    "list.jsonl": (LINES.replace('"plum"', '["plum"]'), "line 3, column 'kind': the cell is neither"),
    "damaged.parquet": (CLEAN, "cannot read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(trainer, tmp_path, name):
    text, message = FAULTS[name]
    with pytest.raises(pg.PoolGradError, match=message):
        score(trainer, tmp_path / name, text)


def first_column(path, text):
    path.write_text(text, encoding="utf-8")
    file = open_table(path, ["a"])
    numbers = Numbers(file, file.columns)
    return np.concatenate([numbers.read(x["a"], np.dtype(float)) for x in file.chunks(["a"])]).tolist()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("a,b\n1.234,1", 1.234),
        ("a;b\n1,234;0,5", 1.234),
        ("a;b\n1.234;0.5", 1.234),
        ('a,b\n"1,234",0.5', 1234),
        ("a;b\n1.234;1\n" + "5;1\n" * 600 + "1.234,5;1", 1234),
        ("a;b\n1\u00a0234,5;1", 1234.5),
        ("a\n1,5\n2,5", 1.5),
        ("a;b\n1,234;1", None),
        ("a;b\n1.234;1", None),
        ("a;b\n1.234;0,5", None),
        ('a,b\n"1,234",1', None),
    ],
)
def test_three_digits_after_a_mark_are_settled_by_other_cells_or_refused(tmp_path, text, first):
    if first is None:
        with pytest.raises(pg.PoolGradError, match=r"row 2, column 'a': '1.234' may be 1234"):
            first_column(tmp_path / "t.csv", text)
    else:
        assert first_column(tmp_path / "t.csv", text)[0] == first


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.text("ab ,;\t\"\n'é", min_size=1).map(lambda text: f"x{text}x".replace(" \n", "\n")), min_size=1
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_that_a_csv_writer_saves_comes_back(tmp_path_factory, texts, separator):
    texts = [" ".join(filter(None, text.split(" "))).replace(" \n", "\n") for text in texts]
    rows = [["text", "kind"], *([text, "a"] for text in texts)]
    path = write_csv(tmp_path_factory.mktemp("texts") / "t.csv", rows, delimiter=separator)
    (chunk,) = open_table(path, ["text", "kind"]).chunks(["text"])
    assert list(chunk["text"].cells) == texts


def test_a_tsv_file_may_leave_its_quotation_marks_bare(tmp_path):
    texts = ['"So it begins', "and goes on", 'and ends"', '"Fine" indeed']
    (tmp_path / "t.tsv").write_text("text\tkind\n" + "".join(f"{text}\ta\n" for text in texts))
    (chunk,) = open_table(tmp_path / "t.tsv", ["text"]).chunks(["text"])
    assert list(chunk["text"].cells) == texts


def test_parquet_numbers_keep_their_values_and_a_gap_is_named(trainer, tmp_path):
    path = tmp_path / "t.parquet"
    rows = "SELECT * FROM (VALUES (1.234::DOUBLE, 2, '0,5', 0), (0.1, {}, '1,5', 2)) t(a, b, c, kind)"
    duckdb.sql(rows.format(7)).write_parquet(str(path))
    arrays = {"x": np.array([[1.234, 2, 0.5], [0.1, 7, 1.5]]), "labels": np.array([0, 2])}
    assert trainer.evaluate(pg.Table(path, "kind")) == trainer.evaluate(arrays)
    duckdb.sql(rows.format("NULL")).write_parquet(str(path))
    with pytest.raises(pg.PoolGradError, match="row 2, column 'b': the cell is empty"):
        trainer.evaluate(pg.Table(path, "kind"))
