"""Plans a reply: the sampling parameters that its format needs, and a parser for each of its choices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...engine.params import SamplingParams, StructuredOutputsParams
from .lark import LarkWriter
from .reader import TextReader
from .reply import ReplyDelta, ReplyWriter
from .syntax import ReplyFormat, Turn
from .tools import tool_use


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, turn: Turn) -> None:
        self._is_plain = _is_plain(reply_format, turn)
        self._is_named = turn.tools.is_named
        self._reader = TextReader()
        self._reply = ReplyWriter(turn.tools.is_parallel)
        self._reading = reply_format.read(turn, self._reader, self._reply)

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> ReplyDelta:
        """Returns what is now certain, or with `is_last` all the rest. `is_cut` says that the model meant to go on."""
        if self._is_plain:
            return ReplyDelta(text, "", [])
        self._reader.add(text, is_last, is_cut)
        next(self._reading, None)
        return self._reply.take(is_last)

    def finish_reason(self, reason: str | None) -> str | None:
        """Turns the engine's finish reason into OpenAI's, where a call that the request named ends with "stop"."""
        has_whole_calls = self._reply.num_calls and not self._reply.has_cut_call
        return "tool_calls" if reason == "stop" and has_whole_calls and not self._is_named else reason


@dataclasses.dataclass(frozen=True)
class ReplyPlan:
    params: SamplingParams  # to generate with
    reply_format: ReplyFormat
    turn: Turn

    def parser(self) -> ReplyParser:
        return ReplyParser(self.reply_format, self.turn)


def plan_reply(
    reply_format: ReplyFormat,
    prompt: str,
    params: SamplingParams,
    *,
    tools: Sequence[Any] | None = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool | None = None,
) -> ReplyPlan:
    """Returns a plan in which `params.structured_outputs` applies to the content alone. `params` is not changed."""
    turn = Turn(prompt, tool_use(tools, tool_choice, parallel_tool_calls), params.structured_outputs)
    if turn.tools.is_auto and not reply_format.knows_calls:
        raise ValueError(
            "tool_choice='auto' needs to know how this model writes a call, and its chat template doesn't show it; "
            "set --tool-call-parser, or make tool_choice 'required', 'none' or a function"
        )
    if _is_plain(reply_format, turn):
        return ReplyPlan(params, reply_format, turn)

    special_ids = reply_format.special_ids
    changes: dict[str, Any] = {}
    if any(tag in special_ids for tag in reply_format.tags(turn)):
        changes["skip_special_tokens"] = False
        changes["spaces_between_special_tokens"] = False
    if stop_ids := [special_ids[tag] for tag in reply_format.stop_tags(turn) if tag in special_ids]:
        changes["stop_token_ids"] = [*(params.stop_token_ids or ()), *([] if params.ignore_eos else stop_ids)]
    if turn.has_grammar:
        changes["structured_outputs"] = _grammar(reply_format, turn)
    return ReplyPlan(dataclasses.replace(params, **changes), reply_format, turn)


def _is_plain(reply_format: ReplyFormat, turn: Turn) -> bool:
    return not turn.tools.schemas and not reply_format.tags(turn)


def _grammar(reply_format: ReplyFormat, turn: Turn) -> StructuredOutputsParams:
    lark = LarkWriter(reply_format.special_ids)
    try:
        return StructuredOutputsParams(grammar=lark.grammar(reply_format.grammar(turn, lark)))
    except RecursionError as error:
        raise ValueError("a schema in tools or response_format is nested too deep") from error
