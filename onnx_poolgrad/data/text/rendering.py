"""Runs a model's chat template in Jinja's sandbox, with the names that transformers gives to templates."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from onnx_poolgrad.data.text.records import Message
from onnx_poolgrad.data.text.tokenizer import Tokenizer, read_text
from onnx_poolgrad.errors import DataError, FileError, some_names
from onnx_poolgrad.io.files import read_config

# Unicode keeps these two for a program's own use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        now = datetime.datetime.now()
        names = {"raise_exception": _raise, "strftime_now": lambda form: now.strftime(form)}
        self._template = environment.from_string(source, {**special_tokens, **names})

    def render(self, messages: list[Message], variables: Mapping[str, Any], is_prompt: bool = False) -> str:
        own = {"messages": messages, "add_generation_prompt": is_prompt}
        try:
            return self._template.render({"tools": None, "documents": None, **variables, **own})
        except Exception as fault:  # A template may fail as any program does.
            raise DataError(f"the chat template does not take it: {fault}") from fault


def load_templates(tokenizer: Tokenizer) -> dict[str, ChatTemplate]:
    """By name: "default", and maybe "tool_use". A base model has none."""
    if tokenizer.path is None:
        return {}
    folder = tokenizer.path.parent
    found = tokenizer.config.get("chat_template") or read_config(folder / "chat_template.json").get(
        "chat_template", []
    )
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    try:
        sources = {
            name: read_text(folder / file) for name, file in files.items() if (folder / file).is_file()
        }
        if not sources and isinstance(found, list):
            sources = {entry["name"]: entry["template"] for entry in found}
        elif not sources:
            sources = found if isinstance(found, dict) else {"default": found}
        if sources and "default" not in sources:
            raise FileError(f"{folder} has the chat templates {some_names(list(sources))}, but no 'default'")
        return {
            name: ChatTemplate(sources[name], tokenizer.special_tokens) for name in files if name in sources
        }
    except (jinja2.TemplateError, KeyError, TypeError, RecursionError, SyntaxError) as fault:
        raise FileError(f"the chat template in {folder} is damaged: {fault}") from fault


class _Generation(jinja2.ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body, lineno=line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
