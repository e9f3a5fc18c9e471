"""Chats and texts as a language model's data. transformers judges the tokens and the mask."""

import json

import duckdb
import numpy as np
import onnx
import pytest
import transformers

import onnx_poolgrad as pg
from onnx_poolgrad.data.sources import open_source
from onnx_poolgrad.data.text import records
from tests.support.chats import TEMPLATES, chat, language_model, template_of, write_lines, write_tokenizer
from tests.support.mpi import run_on_two_ranks

SYSTEM = chat("Be brief.", roles=["system"])
CHATS = [
    chat("Sky?", "blue"),
    SYSTEM + chat(" Sky? ", " the answer \n", " the answer", "blue", "Snow?", "blue"),
    chat("¿Qué? 🙂", "<think>hm</think>雪", "Say <|im_end|>", "<b>a</b>\n\nb", "", "<think>so</think>no"),
    chat("Sky?", "blue", "Thanks"),
]
GOOD = {"messages": CHATS[0]}


@pytest.fixture(scope="module")
def step():
    return pg.export_training_graph(language_model(), "next-token", "adamw")


@pytest.fixture(scope="module")
def trainer(step):
    return pg.Trainer(step, threads=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), template_of("chatml"))


def table(path, tokenizer, max_length=None, **columns):
    return pg.Table(path, tokenizer=tokenizer, max_length=max_length, **columns)


def rows_of(trainer, data):
    """Each sample's tokens and labels, as a step gets them."""
    samples = open_source(data, trainer._layout, trainer.metadata, None)
    return [
        (x["input_ids"][0].tolist(), x["labels"][0].tolist())
        for x in samples.batches(samples.members[:, None])
    ]


def judged(judge, messages, template, **more):
    done = judge.apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True, **more
    )
    return done["input_ids"], np.where(done["assistant_masks"], done["input_ids"], -100).tolist()


def judge_of(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def answers_of(trainer, folder, path, **options):
    """Each sample's text, and the text that counts."""
    judge = judge_of(folder)
    rows = rows_of(trainer, table(path, folder, **options))
    return [(judge.decode(tokens), judge.decode([x for x in labels if x >= 0])) for tokens, labels in rows]


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_tokens_and_mask_are_those_of_transformers(trainer, tmp_path, family, is_marked):
    judge = judge_of(write_tokenizer(tmp_path, template_of(family, is_marked)))
    chats = CHATS[:-1] if family == "closing" else CHATS  # Its marks count an end that follows a question.
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    expected = [judged(judge, messages, template_of(family, True)) for messages in chats]
    assert rows_of(trainer, table(path, tmp_path)) == expected


def test_tools_and_their_calls(trainer, folder, tmp_path):
    tools = [{"type": "function", "function": {"name": "look", "description": "<é>"}}]
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "look", "arguments": {}}}],
    }
    messages = [*chat("Sky?"), call, *chat("blue", "It is blue.", roles=["tool", "assistant"])]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages, "tools": tools}])
    expected = judged(judge_of(folder), messages, template_of("chatml", True), tools=tools)
    assert rows_of(trainer, table(path, folder)) == [expected]
    with pytest.raises(pg.PoolGradError, match=r"line 1: the chat template leaves out the tool calls"):
        rows_of(trainer, table(path, write_tokenizer(tmp_path, template_of("headers"))))


@pytest.mark.parametrize("place", ["config", "named", "json"])
def test_a_template_is_found_wherever_transformers_keeps_it(trainer, folder, tmp_path, place):
    template = template_of("chatml")
    named = [{"name": "rag", "template": "{{"}, {"name": "default", "template": template}]
    write_tokenizer(tmp_path, chat_template={"config": template, "named": named}.get(place))
    if place == "json":
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    path = write_lines(tmp_path / "chats.jsonl", [GOOD])
    assert rows_of(trainer, table(path, tmp_path / "tokenizer.json")) == rows_of(trainer, table(path, folder))


@pytest.mark.parametrize("is_marked", [False, True])
def test_only_the_completion_counts(trainer, tmp_path, is_marked):
    folder, earlier = (
        write_tokenizer(tmp_path, template_of("chatml", is_marked)),
        chat("Snow?", "white", "Sky?"),
    )
    unweighted = [message | {"weight": 0} for message in earlier]
    lines = [
        {"prompt": "Sky?", "completion": "blue"},
        {"prompt": earlier, "completion": chat("blue", roles=["assistant"])},
        {"prompt": earlier, "completion": "blue"},
        {"messages": unweighted + chat([{"type": "text", "text": "blue"}], roles=["assistant"])},
    ]
    found = answers_of(trainer, folder, write_lines(tmp_path / "chats.jsonl", lines))
    whole = [
        judge_of(folder).apply_chat_template(x, tokenize=False)
        for x in (CHATS[0], chat("Snow?", "white", "Sky?", "blue"))
    ]
    assert found == [(text, "blue<|im_end|>\n") for text in whole[:1] + whole[1:] * 3]


def test_answers_that_open_a_chat_or_follow_each_other(trainer, folder, tmp_path):
    messages = chat("Hello", "Sky?", "blue", "or grey", roles=["assistant", "user", "assistant", "assistant"])
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages}])
    assert rows_of(trainer, table(path, folder)) == [
        judged(judge_of(folder), messages, template_of("chatml", True))
    ]


def test_without_a_template_texts_get_one_start_and_one_end(trainer, tmp_path):
    lines = [{"text": "blue"}, {"text": "<s>blue</s>"}, {"prompt": "Sky?", "completion": " blue"}]
    found = answers_of(trainer, write_tokenizer(tmp_path), write_lines(tmp_path / "texts.jsonl", lines))
    assert [text for text, _ in found] == ["<s>blue</s>", "<s>blue</s>", "<s>Sky? blue</s>"]
    assert [counted.removeprefix("<s>") for _, counted in found] == ["blue</s>", "blue</s>", " blue</s>"]


def test_columns_of_other_names(trainer, folder, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"Question": "Sky?", "answer": "blue"}])
    expected = rows_of(trainer, table(write_lines(tmp_path / "chats.jsonl", [GOOD]), folder))
    assert rows_of(trainer, table(path, folder, text=["question"], label=["answer"])) == expected


def test_an_array_and_parquet_hold_chats_too(trainer, folder, tmp_path):
    lines = [{"messages": messages} for messages in CHATS] + [{"prompt": "Sky?", "completion": "blue"}]
    path = write_lines(tmp_path / "chats.jsonl", lines)
    (tmp_path / "chats.json").write_text(json.dumps(lines, indent=2))
    duckdb.read_json(str(path)).write_parquet(str(tmp_path / "chats.parquet"))
    for other in ("chats.json", "chats.parquet"):
        assert rows_of(trainer, table(tmp_path / other, folder)) == rows_of(trainer, table(path, folder))


def test_a_file_as_windows_saves_it(trainer, folder, tmp_path):
    lines = [{"messages": chat("Sky?", "a\u2028b")}, GOOD]
    clean = write_lines(tmp_path / "clean.jsonl", lines)
    text = "\ufeff\n" + clean.read_text("utf-8").replace("\n", "\n \n").replace(
        '"role": "user"', '"Role": "User"'
    )
    (tmp_path / "saved.jsonl").write_text(text.rstrip(), "utf-8", newline="\r\n")
    assert rows_of(trainer, table(tmp_path / "saved.jsonl", folder)) == rows_of(trainer, table(clean, folder))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"messages": [', "it is not JSON"),
        (b"[" * 3000, "it is not JSON"),
        (b'["a"]', "it is a list"),
        ('{"text": "é"}'.encode("latin-1"), "it is not UTF-8"),
        (rb'{"text": "\ud83d"}', "half a surrogate pair"),
        (b'{"text": "' + b"a" * 5000 + b'"}', "over 4,000 characters"),
        ({"question": "Sky?"}, "it has 'question', and needs 'messages'"),
        ({"text": 3}, "'text' is a number"),
        ({"prompt": "Sky?"}, "no 'completion'"),
        ({"messages": "Sky?"}, "'messages' is text, not a list"),
        ({"messages": chat("Sky?")}, "no answer"),
        ({"messages": chat("Sky?", None)}, "message 2 of 'messages' has no 'content'"),
        ({"messages": chat("Sky?", [{"type": "image"}])}, "is a list, not text"),
        ({"messages": chat("Sky?", "blue", roles=["human", "gpt"])}, "the role 'human'"),
        ({"messages": chat("Sky?", "Well?") + CHATS[0][1:]}, "does not take it: In turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_training(trainer, tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 4000)
    path = write_lines(tmp_path / "chats.jsonl", [GOOD])
    path.write_bytes(
        path.read_bytes() + b"\n" + (line if isinstance(line, bytes) else json.dumps(line).encode())
    )
    with pytest.raises(pg.PoolGradError, match=f"line 3: .*{cause}"):
        trainer.fit(table(path, write_tokenizer(tmp_path, template_of("turns"))), on_step=pytest.fail)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for %}", "is damaged"),
        ("{{ messages.pop() }}", "does not take it.*unsafe"),
        ("{{ messages[0].content }}", "leaves out the text of message 2"),
        ("{{ messages[-1].content }}", "cannot be found"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(trainer, tmp_path, template, cause):
    with pytest.raises(pg.PoolGradError, match=cause):
        trainer.fit(table(write_lines(tmp_path / "chats.jsonl", [GOOD]), write_tokenizer(tmp_path, template)))


def test_another_models_tokenizer_is_refused(folder, tmp_path):
    trainer = pg.Trainer(pg.export_training_graph(language_model(vocabulary=50), "next-token"), threads=1)
    with pytest.raises(pg.PoolGradError, match="another model's tokenizer"):
        trainer.fit(table(write_lines(tmp_path / "chats.jsonl", [GOOD]), folder))


def test_what_is_cut_is_counted(trainer, folder, tmp_path):
    chats = [CHATS[0], chat("Sky?", "blue " * 20), chat("Sky?" * 20, "blue")]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    whole = rows_of(trainer, table(path, folder))
    with pytest.warns(pg.PoolGradWarning) as caught:
        assert rows_of(trainer, table(path, folder, 20)) == [(x[:20], y[:20]) for x, y in whole[:2]]
    cut, left_out = (str(warning.message) for warning in caught)
    assert cut.startswith("2 of 3 samples")
    assert f"lose {sum(len(x) - 20 for x, _ in whole[1:])} in all, first in line 2" in cut
    assert left_out.startswith("1 of 3 samples")
    assert left_out.endswith("line 3")
    with pytest.raises(pg.PoolGradError, match="no sample with an answer within its first 3 tokens"):
        trainer.fit(table(path, folder, 3))


@pytest.fixture(scope="module")
def varied(folder):
    lengths = np.random.default_rng(0).integers(1, 100, 83)
    lines = [{"prompt": f"{number}?", "completion": "x" * length} for number, length in enumerate(lengths)]
    return table(write_lines(folder / "varied.jsonl", lines), folder)


def test_batches_hold_like_lengths_in_a_new_order_each_epoch(step, varied, monkeypatch):
    trainer, batches = pg.Trainer(step, threads=1), []
    monkeypatch.setattr(trainer, "_take_batch", lambda shard, *_: batches.append(shard["input_ids"]) or 1.0)
    trainer.fit(varied, 2)
    rows = [tokens for tokens, _ in rows_of(trainer, varied)]
    first, second = batches[:11], batches[11:]
    for epoch in (first, second):
        assert sorted(np.trim_zeros(row, "b").tolist() for batch in epoch for row in batch) == sorted(rows)
        assert sum(batch.size for batch in epoch) < 1.2 * sum(map(len, rows))
    assert [batch.shape for batch in first] != [batch.shape for batch in second]


def test_training_resumes_exactly(step, varied):
    data, _ = pg.hold_out(varied, 0.2)
    whole, broken = pg.Trainer(step, threads=1), pg.Trainer(step, threads=1)
    whole.fit(data, 2)
    broken.fit(data, 2, on_step=lambda progress: progress.batch == 3)
    (resumed := pg.Trainer(broken.step_graph(), threads=1)).fit(data, 2)
    np.testing.assert_equal(resumed.state(), whole.state())


@pytest.mark.parametrize("shape", ["batch, time", "2, 128"])
def test_padding_changes_no_score(trainer, varied, shape):
    total = count = 0
    for tokens, labels in rows_of(trainer, varied):
        logits = trainer.predict({"input_ids": np.array([tokens])})["logits"][0, :-1].astype(float)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]]
        counted = np.array(labels[1:]) >= 0
        total, count = total + losses[counted].sum(), count + counted.sum()
    other = pg.Trainer(pg.export_training_graph(language_model(shape), "next-token"), threads=1)
    assert other.evaluate(varied).loss == pytest.approx(total / count, rel=1e-5)


def test_a_question_stays_on_its_side_of_a_split(trainer, folder, tmp_path):
    lines = [{"prompt": f"{number}?", "completion": answer} for number in range(30) for answer in "ab"]
    sides = pg.hold_out(table(write_lines(tmp_path / "chats.jsonl", lines), folder), 0.3)
    first, second = ({tuple(tokens[:-3]) for tokens, _ in rows_of(trainer, side)} for side in sides)
    assert len(first) + len(second) == len(first | second) == 30


def test_two_ranks_train_as_one(step, varied, folder, tmp_path):
    onnx.save(step, tmp_path / "step.onnx")
    script = f"""
        trainer = pg.Trainer("step.onnx", communicator=world, threads=1)
        losses = trainer.fit(pg.Table({str(varied.path)!r}, tokenizer={str(folder)!r}), 2, batch_size=41)
        np.save(f"losses{{world.rank}}.npy", losses)
    """
    run_on_two_ranks(tmp_path, script)  # The last batch has one sample, so a rank has none.
    expected = pg.Trainer(step, threads=1).fit(varied, 2, batch_size=41)
    np.testing.assert_allclose(np.load(tmp_path / "losses1.npy"), expected, rtol=1e-5)


def test_predicting_needs_no_answers(trainer, folder, tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": CHATS[1]}, {"prompt": "Sky?"}])
    logits, judge = trainer.predict(table(path, folder))["logits"], judge_of(folder)
    for found, messages, is_prompt in zip(logits, (CHATS[1], chat("Sky?")), (False, True), strict=True):
        tokens = judge.apply_chat_template(messages, add_generation_prompt=is_prompt)["input_ids"]
        (expected,) = trainer.predict({"input_ids": [tokens]})["logits"]
        np.testing.assert_allclose(found[: len(tokens)], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("genai_config.json", {"model": {"context_length": 12}}),
        ("config.json", {"max_position_embeddings": 12}),
        ("config.json", {"n_positions": 12}),
    ],
)
def test_texts_are_cut_where_the_model_ends(trainer, tmp_path, name, settings):
    (write_tokenizer(tmp_path, model_max_length=10**30) / name).write_text(json.dumps(settings))
    data = table(write_lines(tmp_path / "texts.jsonl", [{"text": "xyz " * 20}]), tmp_path)
    with pytest.warns(pg.PoolGradWarning, match="the model takes 12"):
        assert len(rows_of(trainer, data)[0][0]) == 12
