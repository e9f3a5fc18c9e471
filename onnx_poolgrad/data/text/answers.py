"""Finds the answers in the text that a chat template writes.

Few templates mark them, and many write a turn differently once another follows it. So the messages before
and after an answer are tagged, which shows the stretch of the whole text that holds it. The answer starts
where that stretch parts from the template's prompt, and ends with the token that ends a turn.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator

from onnx_poolgrad.data.text.records import Chat, Message
from onnx_poolgrad.data.text.rendering import CLOSE, OPEN, ChatTemplate
from onnx_poolgrad.errors import DataError

Span = tuple[int, int]

_BEFORE, _AFTER = "\ufdd2", "\ufdd3"
_MARK = re.compile(f"[{OPEN}{CLOSE}]")
_TURNS = [("user", "Hello"), ("assistant", _BEFORE), ("user", "Bye")]
_PROBE = Chat([{"role": role, "content": content} for role, content in _TURNS], [1])


class AnswerFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._template = template
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})\n*")

    def prompt(self, chat: Chat) -> str:
        """The text after which the model gives the next answer."""
        return self._render(chat, chat.messages, is_prompt=True)

    def find(self, chat: Chat) -> tuple[str, Iterator[Span]]:
        """The whole chat's text, and the places of its answers in order."""
        if any(tag in m["content"] for m in chat.messages for tag in (OPEN, CLOSE, _BEFORE, _AFTER)):
            raise DataError("it holds one of U+FDD0 to U+FDD3, which are not characters")
        marked = self._template.render(chat.messages, chat.variables)
        text = _MARK.sub("", marked)
        if text != marked and len(chat.answers) == sum(m["role"] == "assistant" for m in chat.messages):
            for at in chat.answers:
                _check_written(chat, at, text)
            places = [mark.start() - count for count, mark in enumerate(_MARK.finditer(marked))]
            return text, zip(places[::2], places[1::2], strict=False)
        return text, (self._span(chat, at, text) for at in chat.answers)

    def _span(self, chat: Chat, at: int, text: str) -> Span:
        messages, is_last = list(chat.messages), at == len(chat.messages) - 1
        if at:
            content = messages[at - 1]["content"]
            messages[at - 1] = _tagged(messages[at - 1], len(content.rstrip()), _BEFORE)
        if not is_last:
            content = messages[at + 1]["content"]
            messages[at + 1] = _tagged(messages[at + 1], len(content) - len(content.lstrip()), _AFTER)
        tagged = _BEFORE * (not at) + self._render(chat, messages) + _AFTER * is_last
        parts = re.fullmatch(f"(.*){_BEFORE}(.*){_AFTER}(.*)", tagged, re.DOTALL)
        if not parts or "".join(parts.groups()) != text:
            raise DataError(
                f"the chat template drops or moves a message next to message {at + 1}, so that answer cannot "
                "be found; mark the answers in the template with {% generation %}"
            )
        offset, stretch = len(parts[1]), parts[2]
        if at:
            start = self._start(stretch, self._since_tag(chat, messages[:at], is_prompt=True))
        else:
            start = max(0, stretch.rfind(messages[0]["content"].strip()))
        end = self._end(stretch, stretch if is_last else self._since_tag(chat, messages[: at + 1]))
        _check_written(chat, at, stretch[:end])
        return offset + start, offset + end

    def _start(self, stretch: str, prompt: str) -> int:
        """A prompt may go on with a token that the answer lacks, such as <think>."""
        shared = len(os.path.commonprefix([prompt, stretch]))  # noqa: RUF071
        return next(
            (x.start() for x in self._token.finditer(prompt) if x.start() < shared < x.end(1)), shared
        )

    def _end(self, stretch: str, as_last: str) -> int:
        """`as_last` is how the stretch reads if the chat ends with it."""
        endings, end = self.end_of_turn, 0
        if not (endings and self._always_prompts):
            endings = endings + [match[0] for match in self._token.finditer(as_last)][-1:]
            end = len(as_last) if stretch.startswith(as_last) else 0
        return max([end, *(stretch.rindex(x) + len(x) for x in endings if x in stretch)])

    @functools.cached_property
    def end_of_turn(self) -> list[str]:
        """The special token that follows an answer in the middle of a chat, if one does."""
        found = self._token.match(self._since_tag(_PROBE, _PROBE.messages).lstrip())
        return [found[0]] if found else []

    @functools.cached_property
    def _always_prompts(self) -> bool:
        """Such a template opens another answer even after the last."""
        return self._render(_PROBE, _PROBE.messages) == self.prompt(_PROBE)

    def _since_tag(self, chat: Chat, messages: list[Message], is_prompt: bool = False) -> str:
        return self._render(chat, messages, is_prompt).rpartition(_BEFORE)[2]

    def _render(self, chat: Chat, messages: list[Message], is_prompt: bool = False) -> str:
        return _MARK.sub("", self._template.render(messages, chat.variables, is_prompt))


def _tagged(message: Message, at: int, tag: str) -> Message:
    """The tag goes inside any white space, which templates trim."""
    return message | {"content": message["content"][:at] + tag + message["content"][at:]}


def _check_written(chat: Chat, at: int, text: str) -> None:
    """Templates drop what they do not know, without a word."""
    message = chat.messages[at]
    if calls := message.get("tool_calls"):
        try:
            wanted = [str(call.get("function", call)["name"]) for call in calls]
        except (AttributeError, KeyError, TypeError):
            raise DataError(f"the tool calls of message {at + 1} are no list of named functions") from None
    else:
        wanted = message["content"].rpartition("</think>")[2].split()[-1:]
    if not all(word in text for word in wanted):
        raise DataError(
            f"the chat template leaves out the {'tool calls' if calls else 'text'} of message {at + 1}"
        )
