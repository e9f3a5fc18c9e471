"""Turns chats and texts into a language model's tokens."""

from __future__ import annotations

import functools

import numpy as np

from onnx_poolgrad.data.text.answers import AnswerFinder, Span
from onnx_poolgrad.data.text.records import Chat, Completion
from onnx_poolgrad.data.text.rendering import load_templates
from onnx_poolgrad.data.text.tokenizer import Tokenizer
from onnx_poolgrad.errors import DataError
from onnx_poolgrad.graph.known_values import Array


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = [token.content for token in tokenizer.backend.get_added_tokens_decoder().values()]
        self._finders = {name: AnswerFinder(x, added) for name, x in load_templates(tokenizer).items()}

    def encode(self, record: Chat | Completion, max_length: int) -> tuple[Array, Array, int]:
        """The first tokens, whether each is part of an answer, and how many there are in all."""
        record = self._as_chat(record)
        if not record.has_answer:
            raise DataError("it has no 'completion' and no answer from the assistant to learn")
        if isinstance(record, Chat):
            text, spans = self._finder(record).find(record)
        else:
            prompt, answer = record.prompt or "", record.text or ""
            text = prompt + answer.removesuffix(self._end) + self._end
            spans = iter([(len(prompt), len(text))] if answer.strip() or prompt else [])
        first, ids, offsets = self._tokens(text, isinstance(record, Completion))
        starts, ends = np.array(offsets[: max_length - len(first)], np.int64).reshape(-1, 2).T
        is_answer = np.zeros(len(starts), bool)
        for start, end in spans:
            if not len(ends) or start > ends[-1]:
                break
            is_answer |= (ends > start) & (starts < end)
        return np.array((first + ids)[:max_length]), np.pad(is_answer, (len(first), 0)), len(first + ids)

    def prompt(self, record: Chat | Completion) -> tuple[list[int], str | None]:
        """The tokens that ask for the last answer, and that answer if the record has it."""
        record = self._as_chat(record)
        if isinstance(record, Completion):
            text, answer = (
                (record.text or "", None) if record.prompt is None else (record.prompt, record.text)
            )
        else:
            asked = record.messages[: -1 if record.messages[-1]["role"] == "assistant" else None]
            answer = next((message["content"] for message in record.messages[len(asked) :]), None)
            text = self._finder(record).prompt(Chat(asked, [], record.variables))
        first, ids, _ = self._tokens(text, isinstance(record, Completion))
        if not first + ids:
            raise DataError("its prompt is empty")
        return first + ids, answer

    def stop_tokens(self) -> set[int]:
        """Those that end an answer."""
        ends = [self._end] if "eos_token" in self.tokenizer.special_tokens or not self._finders else []
        ends += [token.rstrip("\n") for finder in self._finders.values() for token in finder.end_of_turn]
        return {number for number in map(self.tokenizer.backend.token_to_id, ends) if number is not None}

    def _as_chat(self, record: Chat | Completion) -> Chat | Completion:
        """A model that has a template is asked through it."""
        if isinstance(record, Completion) and record.prompt is not None and self._finders:
            return record.as_chat()
        return record

    def _finder(self, chat: Chat) -> AnswerFinder:
        if not self._finders:
            raise DataError(
                f"it has messages, but no chat template lies beside {self.tokenizer.path}; use the tokenizer "
                "of an instruction-tuned model, or give 'prompt' and 'completion' as text"
            )
        return self._finders[
            "tool_use" if "tools" in chat.variables and len(self._finders) > 1 else "default"
        ]

    def _tokens(self, text: str, is_plain: bool) -> tuple[list[int], list[int], list[Span]]:
        """What the tokenizer puts first, unless a template or the user has; then the text's own tokens."""
        try:
            text.encode()
            encoding = self.tokenizer.backend.encode(text, add_special_tokens=False)
        except UnicodeError:
            raise DataError("it holds half a surrogate pair, which is no character") from None
        except Exception as fault:  # The library raises no narrower kind.
            raise DataError(f"the tokenizer fails on it: {fault}") from fault
        ids = encoding.ids
        return (
            self._start if is_plain and ids[: len(self._start)] != self._start else [],
            ids,
            encoding.offsets,
        )

    @functools.cached_property
    def _start(self) -> list[int]:
        encoding = self.tokenizer.backend.encode("a")
        return list(encoding.ids[: [*encoding.sequence_ids, 0].index(0)])

    @functools.cached_property
    def _end(self) -> str:
        end = self.tokenizer.special_tokens.get("eos_token", "")
        if self.tokenizer.backend.token_to_id(end) is None:
            raise DataError(f"no tokenizer_config.json beside {self.tokenizer.path} names its eos_token")
        return end
