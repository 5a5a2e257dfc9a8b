"""A model folder's tokenizer, loaded in the same way for the sampler and the server."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ..core.errors import UserError, first_line
from .chat.format import ChatFormat
from .chat.template import ChatTemplate
from .chat.vocabulary import Vocabulary
from .files.source import adapter_base, is_adapter, read_json_object

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


class ChatTokenizer(Vocabulary):
    def __init__(
        self,
        tokenizer: Any,
        named_ends: frozenset[int],
        context_length: int | None,
        *,
        embedding_size: int | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        today: datetime.date | None = None,
    ) -> None:
        super().__init__(tokenizer, embedding_size)
        self.context_length = context_length
        self.chat = ChatFormat(ChatTemplate(tokenizer, template_kwargs or {}, today), self, named_ends)

    @classmethod
    def load(
        cls, path: Path, template_kwargs: Mapping[str, Any] | None = None, today: datetime.date | None = None
    ) -> Self:
        from transformers import AutoTokenizer

        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                path, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {path}: {first_line(error)}") from error
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{path} has no tokenizer files. Save the model's tokenizer there too.")
        outer = _settings(path / "config.json")
        config = {**outer, **(outer.get("text_config") or {})}
        files = (outer, config, _settings(path / "generation_config.json"))
        ends = (tokenizer.eos_token_id, *(file.get("eos_token_id") for file in files))
        return cls(
            tokenizer,
            frozenset(token for end in ends for token in _as_list(end)),
            next((config[key] for key in _CONTEXT_KEYS if (config.get(key) or 0) > 0), None),
            embedding_size=config.get("vocab_size"),
            template_kwargs=template_kwargs,
            today=today,
        )

    @property
    def end_token_ids(self) -> frozenset[int]:
        """Those of the tokenizer, of the model's configs and of the chat template."""
        return self.chat.end_token_ids

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def load_tokenizer(
    path: Path, template_kwargs: Mapping[str, Any] | None = None, today: datetime.date | None = None
) -> ChatTokenizer:
    """A folder's tokenizer, with the sizes that an adapter's folder leaves to its base."""
    tokenizer = ChatTokenizer.load(path, template_kwargs, today)
    if is_adapter(path):
        base = ChatTokenizer.load(adapter_base(path).path)
        tokenizer.context_length, tokenizer.embedding_size = base.context_length, base.embedding_size
    return tokenizer


def _settings(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
