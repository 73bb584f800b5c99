"""Pairs queries with documents, and joins a pair into the one prompt that a cross-encoder reads."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ...utils import checks
from ..inputs.prompt_reader import PromptReader, TokenizedPrompt
from ..inputs.prompts import as_prompt_list
from ..inputs.tokenization import AS_MANY_AS_FIT, Tokenization, truncate

type _Template = list[tuple[int | None, int, int]]  # each part's text or None, its token if it is special, its type


class Pairs:
    """The arguments of `score`: documents, and one query for all of them or one for each."""

    def __init__(self, queries: Any, documents: Any) -> None:
        self.queries = as_prompt_list(queries)
        self.documents = as_prompt_list(documents)
        if len(self.queries) not in (1, len(self.documents)):
            counts = f"{len(self.queries)} queries for {len(self.documents)} documents"
            raise ValueError(f"score got {counts}; give one, or one each")

    def texts(self) -> list[tuple[str, str]]:
        """Returns each document with its query, once it has checked that all are strings."""
        pairs = self.match([*self.queries, *self.documents])
        for index, (query, document) in enumerate(pairs):
            checks.instance(f"the query of pair {index}", query, str, "a string")
            checks.instance(f"the document of pair {index}", document, str, "a string")
        return pairs

    def match[Item](self, items: Sequence[Item]) -> list[tuple[Item, Item]]:
        """Pairs up a list that has an item for each query, followed by one for each document."""
        return list(zip(itertools.cycle(items[: len(self.queries)]), items[len(self.queries) :]))


class PairReader:
    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader

    def read(self, index: int, query: str, document: str, tokenization: Tokenization) -> TokenizedPrompt:
        reader = self._reader
        name = f"pair {index}"
        max_tokens = reader.max_model_len if tokenization.max_tokens == AS_MANY_AS_FIT else tokenization.max_tokens
        texts = [
            reader.encode(f"the {role} of {name}", text, add_special_tokens=False, to_truncate=max_tokens is not None)
            for role, text in (("query", query), ("document", document))
        ]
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
        first_text_len = reader.model_inputs.find_second_text(name, token_types) if self._has_token_types else None
        return TokenizedPrompt(None, token_ids, first_text_len=first_text_len)

    @property
    def _has_token_types(self) -> bool:
        """Whether pairs have type 1. A model whose tokenizer's files omit the types was trained on type 0 alone."""
        names = self._reader.tokenizer.init_kwargs.get("model_input_names")
        return self._reader.model_inputs.has_token_types and (not names or "token_type_ids" in names)

    @functools.cached_property
    def _template(self) -> _Template:
        """A pair's layout, from a sample. Having the tokenizer cut a pair would change its shared settings."""
        sample = self._reader.tokenizer.backend_tokenizer.encode("a", "b")
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        template: _Template = []
        for text_index, run in itertools.groupby(tokens, key=lambda token: token[0]):
            parts = list(run)
            template += parts if text_index is None else parts[:1]
        return template


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths that transformers keeps: the shorter text has up to half the room, the longer the rest."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
