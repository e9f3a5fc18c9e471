"""What a line of chat data may hold."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_poolgrad.data.tables.files import json_rows
from onnx_poolgrad.errors import DataError, some_names
from onnx_poolgrad.io.files import reading

Message = dict[str, Any]

MOST_CHARACTERS = 2**22
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "environment")
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """The places of the messages to learn."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the template, such as `tools`."""

    @property
    def has_answer(self) -> bool:
        return bool(self.answers)


@dataclass(frozen=True)
class Completion:
    """A plain text is the completion of no prompt."""

    prompt: str | None
    text: str | None

    @property
    def has_answer(self) -> bool:
        return self.text is not None

    def as_chat(self) -> Chat:
        turns = {"user": self.prompt, "assistant": self.text}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        return Chat(messages, list(range(1, len(messages))))


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Those of a JSON Lines file with the numbers of their lines, or else the rows of an array or Parquet."""
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = json_rows(path) or iter(lambda: file.readline(MOST_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            try:
                if len(line) > MOST_CHARACTERS:
                    raise DataError(f"it has over {MOST_CHARACTERS:,} characters")
                if not line.isspace():
                    yield number, _object(line)
            except DataError as fault:
                raise DataError(f"{path}, line {number}: {fault}") from fault


def _object(line: str) -> dict[str, Any]:
    try:
        line.encode()
        fields = json.loads(line)
    except UnicodeError:
        raise DataError("it is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as fault:
        cause = f"{fault.msg}: column {fault.pos + 1}" if isinstance(fault, json.JSONDecodeError) else fault
        raise DataError(f"it is not JSON ({cause}); each line must hold one whole object") from fault
    if not isinstance(fields, dict):
        raise DataError(f"it is {_kind(fields)}; each line must hold one object")
    return fields


def parse_record(given: Mapping[str, Any], columns: Mapping[str, str]) -> Chat | Completion:
    """`columns` are the user's own names for the prompt, the completion or the text."""
    fields = _folded(given)
    if columns:
        fields = {
            role: fields[name.casefold()] for role, name in columns.items() if name.casefold() in fields
        }
        if fields.keys() <= {"completion"}:
            raise DataError(f"it has no {next(iter(columns.values()))!r}")
    if "messages" in fields:
        return _chat([], _messages(fields, "messages"), fields)
    if "prompt" not in fields:
        if "text" not in fields or "completion" in fields:
            has = some_names(list(fields)) or "nothing"
            raise DataError(f"it has {has}, and needs 'messages', or 'prompt' and 'completion', or 'text'")
        if not isinstance(fields["text"], str):
            raise DataError(f"'text' is {_kind(fields['text'])}, not text")
        return Completion(None, fields["text"])
    prompt, completion = fields["prompt"], fields.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str | None):
        return Completion(prompt, completion)
    answer = [] if completion is None else _messages(fields, "completion", "assistant")
    return _chat(_messages(fields, "prompt", "user"), answer, fields)


def _chat(prompt: list[Message], rest: list[Message], fields: dict[str, Any]) -> Chat:
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise DataError(f"'chat_template_kwargs' is {_kind(variables)}, not an object")
    for name in fields.keys() & {"tools", "documents"}:
        if not isinstance(fields[name], list):
            raise DataError(f"{name!r} is {_kind(fields[name])}, not a list")
        variables = variables | {name: fields[name]}
    places = enumerate(rest, len(prompt))
    answers = [at for at, message in places if message["role"] == "assistant" and message.get("weight") != 0]
    return Chat(prompt + rest, answers, variables)


def _messages(fields: dict[str, Any], name: str, role: str | None = None) -> list[Message]:
    """A text stands for one message of the `role`."""
    given = fields[name]
    if role and isinstance(given, str):
        return [{"role": role, "content": given}]
    if not isinstance(given, list) or not given:
        raise DataError(f"{name!r} is {_kind(given)}, not {'text or ' * bool(role)}a list of messages")
    return [_message(item, f"message {number} of {name!r}") for number, item in enumerate(given, 1)]


def _message(given: object, what: str) -> Message:
    if not isinstance(given, dict):
        raise DataError(f"{what} is {_kind(given)}, not an object with 'role' and 'content'")
    message = _folded(given)
    if (
        missing := {"role", "content"}
        - message.keys()
        - ({"content"} if message.get("tool_calls") else set())
    ):
        raise DataError(f"{what} has no {max(missing)!r}")
    role, content = str(message["role"]).strip().lower(), message.get("content", "")
    if role not in _ROLES:
        raise DataError(f"{what} has the role {role[:40]!r}, not 'system', 'user', 'assistant' or 'tool'")
    if isinstance(content, list) and all(
        isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"the content of {what} is {_kind(content)}, not text")
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"the weight of {what} is neither 0 nor 1")
    if reasoning := next((message[name] for name in _REASONING if name in message), None):
        message |= dict.fromkeys(_REASONING[:2], reasoning)  # Templates differ in the name that they read.
    return message | {"role": role, "content": content}


def _folded(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Tools that write a table as JSON give null for what a row lacks."""
    return {name.strip().casefold(): value for name, value in fields.items() if value is not None}


def _kind(value: object) -> str:
    kinds = {dict: "an object", list: "a list" if value else "an empty list", str: "text", int: "a number"}
    return (kinds | {float: "a number"}).get(type(value)) or json.dumps(value, default=str)
