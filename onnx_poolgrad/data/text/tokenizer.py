"""A model's tokenizer, as Hugging Face saves it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx_poolgrad.errors import FileError, needing_extra
from onnx_poolgrad.io.files import AnyPath, as_path, read_config, reading

_NAME = "tokenizer.json"


class Tokenizer:
    """`definition` is the text of tokenizer.json, and `config` the content of tokenizer_config.json."""

    def __init__(self, definition: str, config: dict[str, Any], path: Path | None = None) -> None:
        with needing_extra("text", "reading text"):
            import tokenizers
        self.definition, self.config, self.path = definition, config, path
        try:
            self.backend = backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as fault:  # The library raises no narrower kind.
            raise FileError(f"{path or 'the recorded tokenizer'} is no tokenizer: {fault}") from fault
        self.special_tokens: dict[str, str] = {
            name: text
            for name, token in config.items()
            if name.endswith("_token")
            and isinstance(text := token.get("content") if isinstance(token, dict) else token, str)
        }
        """By their role, such as eos_token."""
        padding = self.special_tokens.get("pad_token") or (backend.padding or {}).get("pad_token", "")
        self.pad_id: int = backend.token_to_id(padding) or 0
        # The file keeps whatever these were when it was saved.
        backend.no_padding()
        backend.no_truncation()

    @classmethod
    def open(cls, path: AnyPath) -> Tokenizer:
        """From a folder with tokenizer.json, or that file."""
        file = as_path(path)
        file = file / _NAME if file.is_dir() else file
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= {key: x for key, x in read_config(file.with_name(name)).items() if x is not None}
        tokenizer = cls(read_text(file), config, file)
        # Some tokenizers, as GPT-2's, leave these to the model's own settings.
        model = read_config(file.with_name("config.json"))
        for name in ("bos_token", "eos_token"):
            if isinstance(number := model.get(f"{name}_id"), int) and number >= 0 and name not in config:
                tokenizer.special_tokens[name] = tokenizer.backend.id_to_token(number) or ""
        # As in transformers, a special token is never cut into pieces, listed as added or not.
        backend = tokenizer.backend
        listed = {token.content for token in backend.get_added_tokens_decoder().values()}
        unlisted = set(tokenizer.special_tokens.values()) - listed
        if known := sorted(text for text in unlisted if backend.token_to_id(text) is not None):
            backend.add_special_tokens(known)
            tokenizer.definition = backend.to_str()
        return tokenizer

    def longest_text(self) -> int | None:
        """The most tokens that the model takes, by any of its settings beside the tokenizer."""
        stated = [self.config.get("model_max_length")]
        if self.path is not None:
            model = read_config(self.path.with_name("config.json"))
            stated += [model.get("max_position_embeddings"), model.get("n_positions")]
            built = read_config(self.path.with_name("genai_config.json")).get("model")
            stated += [built.get("context_length")] if isinstance(built, dict) else []
        return min((size for size in stated if isinstance(size, int) and size > 1), default=None)

    def paths(self) -> list[Path]:
        """The files that decide its tokens."""
        if self.path is None:
            return []
        names = (
            "special_tokens_map.json",
            "tokenizer_config.json",
            "chat_template.jinja",
            "chat_template.json",
        )
        return [self.path, *filter(Path.is_file, map(self.path.with_name, names))]


def read_text(path: Path) -> str:
    with reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as fault:
            raise FileError(f"cannot read {path}: it is not UTF-8 text") from fault
