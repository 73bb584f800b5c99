"""Tells llguidance which tokens are text.

On its own, it takes every added token in angle brackets for a special one, such as Qwen3's <think>. And where a
grammar's text spells a special token, it forces that token, which it then rejects.
"""

import bisect
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import is_lark_syntax
from tokenizers import Tokenizer

_SPECIAL_MARKER = b"\xff"  # llguidance's; no text starts so
_UNWRITTEN = "\U0010ffff\ufffe"  # two noncharacters
# Strings, comments and regular expressions are matched so that nothing inside them is taken for a token.
_LARK_PARTS = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?:#|//).*|/(?:\\.|[^/\\])*+/?|(<[^<>\s]++>)')
_ID_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


class _TokenizerWrapper(functools.partial[list[int]]):
    """A stand-in for llguidance's `TokenizerWrapper`, which llguidance calls to tokenize.

    The call runs no Python code, where a Ctrl-C would be raised, and would come back as an error of the grammar.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()  # their bytes are marked already
    eos_token_id: int
    tokens: list[bytes]


def referenced_tags(grammar: str, tags: Mapping[str, int]) -> frozenset[int]:
    """Returns the ids of the tags that a Lark grammar names as tokens: as <think>, or by id, as <[7]> or <[5-9]>."""
    # Line by line, since llguidance's test costs the square of a run of blank lines.
    if not tags or not any(map(is_lark_syntax, grammar.splitlines())):
        return frozenset()
    ids = sorted(tags.values())
    found: set[int] = set()
    for reference in set(_LARK_PARTS.findall(grammar)):
        if reference.startswith("<["):
            for first, last in _ID_RANGE.findall(reference):
                found.update(ids[bisect.bisect_left(ids, int(first)) : bisect.bisect_right(ids, int(last or first))])
        elif reference in tags:
            found.add(tags[reference])
    return frozenset(found)


def text_tags(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the added tokens that aren't special, and that a Lark grammar could name."""
    added = tokenizer.get_added_tokens_decoder()
    return {
        entry.content: token
        for token, entry in added.items()
        if not entry.special and entry.content.startswith("<") and entry.content.endswith(">")
    }


def grammar_vocabulary(tokenizer: Tokenizer, size: int, eos_ids: Sequence[int], reserved_ids: Collection[int]) -> Any:
    """Returns llguidance's tokenizer, where no text matches special tokens, or tags that are EOS or reserved."""
    added = tokenizer.get_added_tokens_decoder()
    tag_ids = set(text_tags(tokenizer).values())
    special_ids = {token for token, entry in added.items() if entry.special}
    special_ids |= tag_ids & {*eos_ids, *reserved_ids}
    encoder = llguidance.LLTokenizer(_without_tokens(tokenizer, special_ids), slices=[])

    def token_bytes(token: int) -> bytes:
        if token in special_ids:
            return _SPECIAL_MARKER + added[token].content.encode()
        if token in tag_ids:
            return tokenizer.decode([token]).encode()
        unknown = f"<[{token}]>".encode()  # as llguidance writes a token that has no bytes
        own = encoder.decode_bytes([token]) if token < encoder.vocab_size else unknown
        return _SPECIAL_MARKER + own if own == unknown or encoder.is_special_token(token) else own

    wrapper = _TokenizerWrapper(encoder.tokenize_str)
    wrapper.eos_token_id = eos_ids[0]
    # The model may have more tokens than the tokenizer, or fewer.
    wrapper.tokens = [token_bytes(token) for token in range(max(size, encoder.vocab_size))]
    return llguidance.LLTokenizer(wrapper, eos_token=list(eos_ids))  # type: ignore[arg-type]


def _without_tokens(tokenizer: Tokenizer, ids: Collection[int]) -> str:
    """Returns the JSON of a tokenizer that loses no text, and spells these added tokens like any other text."""
    description = json.loads(tokenizer.to_str())
    added = []
    for entry in description["added_tokens"]:
        entry |= {"lstrip": False, "rstrip": False, "normalized": False}
        if entry["id"] not in ids:
            added.append(entry)
        elif tokenizer.model.token_to_id(entry["content"]) is None:  # later tokens would move up if it were dropped
            added.append(entry | {"content": _UNWRITTEN + entry["content"]})
    return json.dumps(description | {"added_tokens": added, "padding": None, "truncation": None})
