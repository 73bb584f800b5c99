"""Joins a query and a document into one prompt, as a cross-encoder reads them."""

import functools
import itertools
from typing import Any

from ...utils import checks
from .prompt_reader import PromptReader, TokenizedPrompt
from .tokenization import AS_MANY_AS_FIT, Tokenization, truncate

type _Template = list[tuple[int | None, int, int]]  # each part's text or None, its token if it is special, its type


class PairReader:
    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader

    def read(self, index: int, query: Any, document: Any, tokenization: Tokenization) -> TokenizedPrompt:
        reader = self._reader
        name = f"pair {index}"
        max_tokens = reader.max_model_len if tokenization.max_tokens == AS_MANY_AS_FIT else tokenization.max_tokens
        texts = []
        for role, text in (("query", query), ("document", document)):
            checks.instance(f"the {role} of {name}", text, str, "a string")
            texts.append(reader.encode(f"the {role} of {name}", text, False, to_truncate=max_tokens is not None))
        template = [part for part in self._template if tokenization.add_special_tokens or part[0] is not None]
        if max_tokens is not None:
            num_special = len(template) - len(texts)
            if max_tokens < len(template):
                raise ValueError(f"{name} can't be cut to {max_tokens} tokens, since {num_special} are special")
            lengths = _longest_first(len(texts[0]), len(texts[1]), max_tokens - num_special)
            side = tokenization.side or reader.pooling_side
            texts = [truncate(ids, length, side) for ids, length in zip(texts, lengths, strict=True)]

        token_ids: list[int] = []
        token_types: list[int] = []
        for text_index, special_id, token_type in template:
            part = [special_id] if text_index is None else texts[text_index]
            token_ids += part
            token_types += [token_type] * len(part)
        if not token_ids:
            raise ValueError(f"{name} is empty; it needs at least one token")
        reader.check_length(name, 0, len(token_ids))
        reader.check_vocabulary(name, token_ids)
        first_text_len = reader.find_second_text(name, token_types) if self._has_token_types else None
        return TokenizedPrompt(None, token_ids, first_text_len=first_text_len)

    @property
    def _has_token_types(self) -> bool:
        """A model whose tokenizer's files leave them out was trained on type 0 alone."""
        names = self._reader.tokenizer.init_kwargs.get("model_input_names")
        return self._reader.num_token_types > 1 and (not names or "token_type_ids" in names)

    @functools.cached_property
    def _template(self) -> _Template:
        """From a sample. Having the tokenizer cut a pair would change its settings, which other threads share."""
        sample = self._reader.tokenizer.backend_tokenizer.encode("a", "b")
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        template: _Template = []
        for text_index, run in itertools.groupby(tokens, key=lambda token: token[0]):
            parts = list(run)
            template += parts if text_index is None else parts[:1]
        return template


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths that transformers keeps: the shorter text has up to half the room, and the longer has the rest."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
