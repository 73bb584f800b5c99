"""Refuses a text that is far too long before it is tokenized, which takes some hundred bytes for each character."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

PIECE_CHARACTERS = 1 << 16  # a text no longer than this is simply tokenized
_USUAL_TOKEN_CHARACTERS = 4
_MAX_COMPOSED = 4  # the most characters that Unicode composes into one
_LAST_BYTES = range(0xC0)  # those that a character can end in
# Normalizers and pre-tokenizers that never shorten a text, unless their behaviour is to remove what they split at.
_KEEPING_STEPS = {"NFD", "NFKD", "Lowercase", "Prepend", "ByteLevel", "Metaspace", "Digits", "Split", "Punctuation"}


class TextLengthChecker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def excess(self, text: str, max_tokens: int, encode: Callable[[str], list[int]]) -> str | None:
        """Returns why a text must have over `max_tokens` tokens, or None if only tokenizing all of it can tell."""
        if len(text) <= max(PIECE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * max_tokens):
            return None
        kept = self._without_stripped_space(text, max_tokens)
        max_characters = max_tokens * self._max_token_characters
        if len(kept) - sum(map(kept.count, self._unknown_characters or ())) > max_characters:
            return f"has {len(text):,} characters, and at most {max_characters:,.0f} can fit"
        num_tokens = 0
        for start in range(0, len(kept), PIECE_CHARACTERS):
            # A cut may break a token into many. The factor of two is for merges that it changes further away.
            num_tokens += max(0, len(encode(kept[start : start + PIECE_CHARACTERS])) - self._longest_token)
            if num_tokens > 2 * max_tokens:
                return f"has {len(text):,} characters and over {num_tokens:,} tokens, which can't fit"
        return None

    def _without_stripped_space(self, text: str, max_tokens: int) -> str:
        """Returns the text without the white space that its added tokens swallow, which may be any amount."""
        for entry in self._tokenizer.get_added_tokens_decoder().values():
            if (entry.lstrip or entry.rstrip) and entry.content in text:
                parts = text.split(entry.content, maxsplit=max_tokens)  # with more of them, it can't fit anyway
                if entry.lstrip:
                    parts[:-1] = [part.rstrip() for part in parts[:-1]]
                if entry.rstrip:
                    parts[1:] = [part.lstrip() for part in parts[1:]]
                text = entry.content.join(parts)
        return text

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @functools.cached_property
    def _max_token_characters(self) -> float:
        """The most characters of a text that one token can stand for. It is infinite if there is no such bound."""
        if self._unknown_characters is None:
            return math.inf
        return self._longest_token * math.prod(map(_shrinkage, self._all_steps))

    @functools.cached_property
    def _unknown_characters(self) -> list[str] | None:
        """The characters of which a run is dropped, or becomes one token. None if they are too many to list."""
        model = self._tokenizer.model
        if not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
            return None
        if model.unk_token is not None and not model.fuse_unk:
            return []
        if model.byte_fallback and all(model.token_to_id(f"<0x{byte:02X}>") is not None for byte in range(256)):
            return []
        if any(step["type"] == "ByteLevel" for step in self._all_steps):
            unknown = [chr(byte) for byte in _LAST_BYTES if model.token_to_id(_byte_level_symbol(byte)) is None]
            return unknown if "".join(unknown).isascii() else None
        return None

    @functools.cached_property
    def _all_steps(self) -> list[dict[str, Any]]:
        return [*_steps(self._tokenizer.normalizer), *_steps(self._tokenizer.pre_tokenizer)]


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    """Yields the steps of a normalizer or a pre-tokenizer, as tokenizer.json has them."""
    pending = [] if component is None else [json.loads(component.__getstate__())]
    while pending:
        step = pending.pop()
        if step["type"] == "Sequence":
            pending += step.get("normalizers", step.get("pretokenizers"))
        else:
            yield step


def _shrinkage(step: dict[str, Any]) -> float:
    """Returns the most characters that a step turns into one."""
    if step["type"] in _KEEPING_STEPS and step.get("behavior") != "Removed":
        return 1
    if step["type"] in ("NFC", "NFKC"):
        return _MAX_COMPOSED
    if step["type"] == "Replace" and "String" in step["pattern"] and step["content"]:
        return max(1, math.ceil(len(step["pattern"]["String"]) / len(step["content"])))
    return math.inf


def _byte_level_symbol(last_byte: int) -> str:
    """Returns a byte's symbol in a byte-level vocabulary. In UTF-8, `chr(last_byte)` ends in that byte."""
    [(symbols, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(chr(last_byte))
    return symbols[-1]
