"""Text to token ids, and back."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...core.errors import UserError


class Vocabulary:
    def __init__(self, tokenizer: Any, embedding_size: int | None = None) -> None:
        self._tokenizer = tokenizer
        self.embedding_size = embedding_size

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The text is not valid Unicode: it holds half of a surrogate pair.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(
            self._tokenizer.decode(
                list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """With special tokens, and with the first space, which SentencePiece drops at the start of a text."""
        lead, text = self._lead
        return self.decode([*lead, *ids], skip_special_tokens=False)[len(text) :]

    def check_embedded(self, ids: Sequence[int]) -> None:
        if self.embedding_size is not None and (token := max(ids, default=0)) >= self.embedding_size:
            raise UserError(
                f"The token {self.decode([token], skip_special_tokens=False)!r} has the id {token}, but the "
                f"model's embedding has {self.embedding_size} rows, for a tokenizer of "
                f"{len(self._tokenizer)} tokens. Remove it from the text, or resize the model's embedding."
            )

    @property
    def class_name(self) -> str:
        return type(self._tokenizer).__name__

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that are never split, such as a template's markers."""
        return {token: added.content for token, added in self._tokenizer.added_tokens_decoder.items()}

    @property
    def ids_by_token(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids stand for the same tokens."""
        vocabulary = sorted(self.ids_by_token.items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]

    @cached_property
    def _lead(self) -> tuple[list[int], str]:
        ids = self.encode("a")
        return ids, self.decode(ids, skip_special_tokens=False)
