"""Structured output: compiles grammars with llguidance, and follows a request through a grammar or a trace."""

import contextlib
import contextvars
import functools
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...utils.isolation import Failure, TimedOut, isolated
from ..params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 1 << 20
TRIAL_SECONDS = 5
_UNTRIED_CHARACTERS = 1 << 12  # too few for a deep chain of rules, and llguidance's own limits bound the rest
_CACHED_VOCABULARIES = 4  # one for each set of tags that grammars name as tokens

_owner: contextvars.ContextVar[str | None] = contextvars.ContextVar("owner", default=None)


@contextlib.contextmanager
def compiling_for(owner: str | None) -> Iterator[None]:
    """Caches the grammars that this thread compiles inside for one owner alone, since a hit shows in the time."""
    previous = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(previous)


class GrammarMatcher:
    """One request's place in a grammar."""

    def __init__(self, start: Any) -> None:
        self.error: str | None = None  # why the grammar can't go on
        self.start = start  # llguidance's matcher, which requests share
        self._own = None  # a copy of it; a request that is queued or finished needs none

    def accept(self, token: int) -> bool:
        self._matcher().consume_token(token)
        return self._is_sound()

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the next token's mask, and the one after each draft, as far as the grammar allows the drafts."""
        masks = [self._matcher().compute_bitmask()]
        if not self._is_sound():
            return []
        ahead = self._matcher().deep_copy() if drafts else None  # a draft must not be able to break the real one
        for draft in drafts:
            if ahead is None or not ahead.try_consume_tokens([draft]):
                break
            masks.append(ahead.compute_bitmask())
        return masks

    def replay(self, token_ids: list[int]) -> None:
        self.release()
        if token_ids:
            self._matcher().consume_tokens(token_ids)

    def release(self) -> None:
        self._own = None

    def _matcher(self) -> Any:
        if self._own is None:
            self._own = self.start.deep_copy()
        return self._own

    def _is_sound(self) -> bool:
        if self._matcher().is_error():
            self.error = error_reason(self._matcher().get_error())
        return self.error is None


class TraceMatcher:
    """Replays a request's given tokens, as a grammar that allows one token at each step."""

    error = None

    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        self._token_ids = token_ids
        self._mask_bytes = 4 * -(-vocab_size // 32)  # whole words
        self._position = 0

    def accept(self, token: int) -> bool:
        self._position += 1
        return True

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the next token's mask, and the one after each draft, as far as the drafts follow the trace."""
        upcoming = self._token_ids[self._position : self._position + 1 + len(drafts)]
        masks = [self._allow_only(upcoming[0])]
        for draft, expected, following in zip(drafts, upcoming, upcoming[1:], strict=False):
            if draft != expected:
                break
            masks.append(self._allow_only(following))
        return masks

    def replay(self, token_ids: list[int]) -> None:
        self._position = len(token_ids)

    def release(self) -> None:
        """Does nothing, since a trace has no parser to free."""

    def _allow_only(self, token: int) -> bytes:
        return (1 << token).to_bytes(self._mask_bytes, "little")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        build = functools.partial(_build_vocabulary, tokenizer, vocab_size, self._eos_ids)
        self._vocabulary = functools.lru_cache(maxsize=_CACHED_VOCABULARIES)(build)

    def compile(self, params: StructuredOutputsParams) -> Any:
        """Returns llguidance's matcher at the grammar's start."""
        if self._tokenizer is None or not self._eos_ids:
            raise ValueError("structured_outputs needs a tokenizer, and an end-of-sequence token to finish with")
        from .tokens import referenced_tags

        source = _source(params)
        # A tag that the grammar names as a token is no text to it, or /.*/ </think> would never leave the /.*/.
        reserved_ids = referenced_tags(source, self._tags) if params.kind == "grammar" else frozenset()
        return _compile(self._vocabulary(reserved_ids), params.kind, source, params.whitespace_pattern, _owner.get())

    @functools.cached_property
    def _tags(self) -> dict[str, int]:
        from .tokens import text_tags

        return text_tags(self._tokenizer.backend_tokenizer)


def _build_vocabulary(tokenizer: Any, size: int, eos_ids: list[int], reserved_ids: frozenset[int]) -> Any:
    from .tokens import grammar_vocabulary

    try:
        return grammar_vocabulary(tokenizer.backend_tokenizer, size, eos_ids, reserved_ids)
    except ValueError as error:
        raise ValueError(f"structured_outputs can't work with this tokenizer: {error}") from error


def _source(params: StructuredOutputsParams) -> str:
    value = {"type": "object"} if params.json_object else getattr(params, params.kind)
    parts = [value] if isinstance(value, str) else json.JSONEncoder(allow_nan=False).iterencode(value)
    source = io.StringIO(newline="")
    try:
        for part in parts:  # so that a huge schema is never written out whole
            if source.tell() + len(part) > MAX_GRAMMAR_CHARACTERS:
                break
            part.encode()
            source.write(part)
        else:
            return source.getvalue()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"structured_outputs.{params.kind} can't be written as JSON or UTF-8: {error}") from error
    raise ValueError(
        f"structured_outputs.{params.kind} has too many characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}"
    )


@functools.lru_cache(maxsize=32)
def _compile(vocabulary: Any, kind: str, source: str, whitespace: str | None, owner: str | None) -> Any:
    """Compiles a grammar. `owner` is only a part of the cache's key."""
    from .matcher import start_matcher

    if len(source) + len(whitespace or "") > _UNTRIED_CHARACTERS:
        _try_out(kind, source, whitespace)
    try:
        matcher = start_matcher(vocabulary, kind, source, whitespace)
    except ValueError as error:
        raise ValueError(f"structured_outputs.{kind} is not valid: {error_reason(str(error))}") from error
    if matcher.is_error():
        raise ValueError(f"structured_outputs.{kind} can't be used: {error_reason(matcher.get_error())}")
    return matcher


def _try_out(kind: str, source: str, whitespace: str | None) -> None:
    try:
        list(isolated(f"{__package__}.matcher:try_out", kind, source, whitespace, variables={}, seconds=TRIAL_SECONDS))
    except TimedOut:
        raise ValueError(f"structured_outputs.{kind} takes over the limit of {TRIAL_SECONDS} s to compile") from None
    except Failure as failure:
        raise ValueError(
            f"structured_outputs.{kind} crashes the grammar compiler; its rules or references nest too deep"
        ) from failure


def error_reason(error: str) -> str:
    """Shortens an error of llguidance's, which may quote all the source before it says what is wrong."""
    text = " ".join(error.replace("<non-verbose/>", "").split()).replace("NoExtensionBias", "it allows no token here")
    last = max(200, text.rfind("error:") if "error:" in text[200:] else len(text) - 200)
    return text if len(text) < 400 else f"{text[:200]} ... {text[last : last + 200]}"
