"""Chooses a model's format, by vLLM's names for its parsers or from the chat template."""

import re
from collections.abc import Mapping
from typing import Any

from ...utils import checks
from .harmony import CHANNEL, MESSAGE, HarmonyFormat
from .syntax import CALL, ReplyFormat
from .tagged import THINK, THINK_END, CallStyle, TaggedFormat
from .xml_calls import FUNCTION

_STYLES = {
    "hermes": CallStyle.HERMES,
    "qwen3_json": CallStyle.HERMES,
    "qwen3_coder": CallStyle.XML,
    "qwen3_xml": CallStyle.XML,
    "llama3_json": CallStyle.BARE,
    "llama4_json": CallStyle.BARE,
}
_THINKERS = ("qwen3", "deepseek_r1")
_HARMONY_CALLS = "openai"
_HARMONY_REASONING = "openai_gptoss"

TOOL_CALL_PARSERS = ("auto", "none", *_STYLES, _HARMONY_CALLS)
REASONING_PARSERS = ("auto", "none", *_THINKERS, _HARMONY_REASONING)


def choose_format(
    tokenizer: Any, chat_template: str | None = None, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
) -> ReplyFormat:
    """Returns a model's format. `chat_template` is a text or a name, and replaces any of the tokenizer's."""
    checks.one_of("tool_call_parser", tool_call_parser, TOOL_CALL_PARSERS)
    checks.one_of("reasoning_parser", reasoning_parser, REASONING_PARSERS)
    template = _template_text(tokenizer, chat_template)
    added = {} if tokenizer is None else tokenizer.added_tokens_decoder
    special_ids = {token.content: token_id for token_id, token in added.items() if token.special}

    named = {tool_call_parser, reasoning_parser} - {"auto"}
    harmony_names = {_HARMONY_CALLS, _HARMONY_REASONING}
    if named & harmony_names and not named <= harmony_names:
        raise ValueError(
            f"tool_call_parser={tool_call_parser!r} can't go with reasoning_parser={reasoning_parser!r}: gpt-oss's "
            "calls and reasoning are one format, so leave the other at 'auto'"
        )
    if named & harmony_names or (not named and CHANNEL in template and MESSAGE in template):
        return HarmonyFormat(special_ids)

    style = _style_in(template) if tool_call_parser == "auto" else _STYLES.get(tool_call_parser)
    has_think_tags = THINK in template or THINK_END in template
    thinks = has_think_tags if reasoning_parser == "auto" else reasoning_parser in _THINKERS
    return TaggedFormat(special_ids, style, thinks)


def _template_text(tokenizer: Any, chat_template: str | None) -> str:
    own = getattr(tokenizer, "chat_template", None)
    if isinstance(own, Mapping):
        return own.get(chat_template, chat_template) if chat_template else "\n".join(own.values())
    return chat_template or own or ""


def _style_in(template: str) -> CallStyle | None:
    """Returns the style of a template's calls. The model type can't tell: Qwen3-Coder has Qwen3's, for example."""
    if CALL in template and FUNCTION in template:
        return CallStyle.XML
    if CALL in template and re.search(r'"arguments\\?"\s*:', template):
        return CallStyle.HERMES
    if "<|start_header_id|>" in template and re.search(r'"parameters\\?"\s*:', template):
        return CallStyle.BARE
    return None
