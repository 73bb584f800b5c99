"""What the outputs need to know of a tokenizer's single tokens. All of an engine's requests share it."""

import functools
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

BROKEN = "\ufffd"  # what the bytes of a partial character decode to
CONTEXT_TOKENS = 8  # how far back a token's text may depend on others


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self._size = size  # the model's, which may be padded
        self._own_texts: dict[int, str] = {}

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items() if entry.special}

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """Special or not."""
        return {token: entry.content for token, entry in self.tokenizer.get_added_tokens_decoder().items()}

    def holds_special_token(self, text: str) -> bool:
        return bool(self.special_tokens and self._special_pattern.search(text))

    def textless_ids(self, skip_special_tokens: bool) -> frozenset[int]:
        return self._unknown_and_special_ids if skip_special_tokens else self._unknown_ids

    def decode_token(self, token: int, context: Sequence[int]) -> str:
        """Its text after the tokens of `context`. A split character belongs to the token that completes it."""
        text = self._own_text(token)
        if text.startswith(BROKEN):
            for start in reversed(range(len(context))):
                if not self._own_text(context[start]).endswith(BROKEN):
                    break
                joined = self.tokenizer.decode([*context[start:], token], skip_special_tokens=False)
                if BROKEN not in joined:
                    return joined
        return "" if text.endswith(BROKEN) else text

    def _own_text(self, token: int) -> str:
        if token not in self._own_texts:
            # SentencePiece decoders drop the space that opens a text, so the token is read after a copy of itself.
            once, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
            self._own_texts[token] = " " + once if twice == f"{once} {once}" else once
        return self._own_texts[token]

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.special_tokens.values())))

    @functools.cached_property
    def _unknown_ids(self) -> frozenset[int]:
        return frozenset(token for token in range(self._size) if not self.tokenizer.id_to_token(token))

    @functools.cached_property
    def _unknown_and_special_ids(self) -> frozenset[int]:
        return self._unknown_ids.union(self.special_tokens)
