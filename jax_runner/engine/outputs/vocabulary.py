"""What the outputs need to know of a tokenizer's single tokens. All of an engine's requests share it."""

import functools
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

BROKEN = "\ufffd"  # what the bytes of a partial character decode to
CONTEXT_TOKENS = 8  # how far back a token's text may depend on others
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's token for one byte


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self._size = size  # the model's, which may be padded
        self._own_texts: dict[int, str] = {}
        self._own_bytes: dict[int, tuple[int, ...]] = {}

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items() if entry.special}

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each added token, special or not."""
        return {token: entry.content for token, entry in self.tokenizer.get_added_tokens_decoder().items()}

    def holds_special_token(self, text: str) -> bool:
        return bool(self.special_tokens and self._special_pattern.search(text))

    def textless_ids(self, skip_special_tokens: bool) -> frozenset[int]:
        return self._unknown_and_special_ids if skip_special_tokens else self._unknown_ids

    def decode_token(self, token: int, context: Sequence[int]) -> str:
        """Returns a token's text after those of `context`. A split character belongs to the token that completes it."""
        text = self._own_text(token)
        if text.startswith(BROKEN):
            for start in reversed(range(len(context))):
                if not self._own_text(context[start]).endswith(BROKEN):
                    break
                joined = self.tokenizer.decode([*context[start:], token], skip_special_tokens=False)
                if BROKEN not in joined:
                    return joined
        return "" if text.endswith(BROKEN) else text

    def token_bytes(self, token: int) -> tuple[int, ...]:
        """Returns the bytes that a token adds to a text in UTF-8, which may be only a part of a character."""
        if token not in self._own_bytes:
            self._own_bytes[token] = tuple(self._read_bytes(token))
        return self._own_bytes[token]

    def _read_bytes(self, token: int) -> bytes:
        text = self._own_text(token)
        if BROKEN not in text:
            return text.encode()
        # Decoding has lost the bytes, so they are read from the token's spelling in the vocabulary.
        piece = self.tokenizer.id_to_token(token) or ""
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if token in self.added_tokens:
            return piece.encode()
        alphabet = _byte_level_alphabet()
        return bytes(map(alphabet.__getitem__, piece)) if alphabet.keys() >= set(piece) else text.encode()

    def _own_text(self, token: int) -> str:
        if token not in self._own_texts:
            # SentencePiece decoders drop the space that opens a text, so the token is read after a copy of itself.
            once, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
            second = twice.removeprefix(once)
            self._own_texts[token] = second if second.lstrip(" ") == once.lstrip(" ") else once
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


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character stands for in a byte-level vocabulary, such as GPT-2's."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
