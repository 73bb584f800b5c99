"""Turns a user's schema or grammar into llguidance's matcher."""

import json
import threading
from collections.abc import Iterator
from typing import Any

import llguidance

from ..params import json_spacing

_TRIAL_STACK_BYTES = 2 << 20  # well under a thread's usual, so what passes is safe at any depth of the caller's


def start_matcher(vocabulary: Any, kind: str, source: str, whitespace: str | None = None) -> Any:
    """Returns a matcher, whose error holds any fault. It raises ValueError only for text that can't be read."""
    if kind in ("json", "json_object"):
        spacing: Any = json_spacing(whitespace)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(source, defaults=spacing)
    elif kind == "choice":  # as one terminal, since the parser takes only 2,000 alternatives
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(source))
        grammar = llguidance.grammar_from("lark", f"start: CHOICE\nCHOICE: {choices}")
    else:
        grammar = llguidance.grammar_from("regex" if kind == "regex" else "grammar", source)
    # The defaults allow 500,000 symbols, 250,000 lexer states, 2,000 parser items in a row and 50,000 for a token.
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some grammars fail only here
    return matcher


def try_out(kind: str, source: str, whitespace: str | None) -> Iterator[None]:
    """Compiles a grammar in a process of its own, since some take llguidance minutes or overflow its stack."""
    threading.stack_size(_TRIAL_STACK_BYTES)
    trial = threading.Thread(target=start_matcher, args=(llguidance.LLTokenizer("byte"), kind, source, whitespace))
    trial.start()
    trial.join()
    yield
