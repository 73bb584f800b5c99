"""Reasoning and tool calls, from the text that a model writes. Nothing here knows HTTP.

    reply_format = choose_format(tokenizer, chat_template, tool_call_parser, reasoning_parser)  # once for a model

    plan = plan_reply(reply_format, prompt, params, tools=tools, tool_choice=tool_choice)  # for each request
    ...  # generate with plan.params, which has the grammar, the stop tokens and the special tokens that are needed

    parser = plan.parser()  # for each choice
    delta = parser.feed(text, is_last=..., is_cut=...)  # .content, .reasoning and .tool_calls
    finish_reason = parser.finish_reason(output.finish_reason)

`prompt` is the text that the chat template wrote. A reply that isn't streamed is one `feed` of all the text, and the
deltas add up to that however the text is cut. Choosing and planning raise ValueError or TypeError for bad input, and
`feed` raises for no text.

transformers' streaming parser is not used: it needs a `response_template` for each model, and version 5.0 lacks it.
"""

from .formats import REASONING_PARSERS, TOOL_CALL_PARSERS, choose_format
from .plan import ReplyParser, ReplyPlan, plan_reply
from .reply import ReplyDelta, ToolCallDelta
from .syntax import ReplyFormat
from .tools import tool_use

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "ReplyDelta",
    "ReplyFormat",
    "ReplyParser",
    "ReplyPlan",
    "ToolCallDelta",
    "choose_format",
    "plan_reply",
    "tool_use",
]
