"""Calls of `/v1/chat/completions`."""

from typing import Any

from ...engine.outputs.results import CompletionOutput, RequestOutput
from ...engine.params import SamplingParams
from ...utils import checks
from ..parsers.plan import ReplyParser, plan_reply
from ..parsers.reply import ReplyDelta
from ..parsers.tools import tool_use
from .bodies import ChatBody
from .conversations import read_conversation
from .generation import GenerationCall
from .logprobs import by_token_id
from .served import CHAT, ServedModel


class ChatCall(GenerationCall):
    route = CHAT
    id_prefix = "chatcmpl"
    response_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    body_class = ChatBody

    def __init__(self, served: ServedModel, body: ChatBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        num_top = checks.integer("top_logprobs", body.top_logprobs, 0, served.config.max_logprobs)
        if num_top and not body.logprobs:
            raise ValueError(f"top_logprobs={num_top} needs logprobs=true")
        self._settings["logprobs"] = num_top if body.logprobs else None
        # With no limit, a reply may fill the context.
        self._settings["max_tokens"] = body.max_completion_tokens or self._settings.get("max_tokens")
        self._includes_reasoning = body.include_reasoning
        tool_fields = body.given("tools", "tool_choice", "parallel_tool_calls")
        if not served.options.enable_auto_tool_choice and tool_use(**tool_fields).is_auto:
            raise ValueError("tool_choice='auto' is off on this server; make it 'required', 'none' or a function")
        to_truncate = body.truncate_prompt_tokens is not None
        prompt = read_conversation(served, body, to_truncate, needs_tools=body.tool_choice != "none")
        self._echoed_text = _last_reply(body.messages) if body.echo else ""
        self._plan = plan_reply(served.reply_format, prompt["prompt"], SamplingParams(**self._settings), **tool_fields)
        self._make_groups(body, [prompt], self._plan.params)
        self._check_repeated(len(self._echoed_text))
        self._parsers: dict[int, ReplyParser] = {}  # by index, for each choice that has begun

    def _write_choice(self, index: int, output: RequestOutput, completion: CompletionOutput) -> list[dict[str, Any]]:
        is_first = index not in self._parsers
        if is_first:
            self._parsers[index] = self._plan.parser()
        parser = self._parsers[index]
        is_cut = completion.finish_reason != "stop" or isinstance(completion.stop_reason, str)
        reply = parser.feed(completion.text, is_last=completion.finish_reason is not None, is_cut=is_cut)
        choice: dict[str, Any] = {
            "index": index,
            "logprobs": None,
            "finish_reason": parser.finish_reason(completion.finish_reason),
            "stop_reason": completion.stop_reason,
        }
        if completion.logprobs is not None:
            choice["logprobs"] = self._logprob_writer.for_chat(completion.token_ids, completion.logprobs)
        if self._returns_token_ids:
            choice["token_ids"] = completion.token_ids
        if not self.is_streamed:
            return [choice | {"message": self._as_message(reply)}]

        choices = []
        if is_first:
            opening = {"role": "assistant", "content": self._echoed_text}
            choices.append({"index": index, "delta": opening, "logprobs": None, "finish_reason": None})
        delta = self._as_delta(reply)
        if delta or choice["finish_reason"] or choice["logprobs"] or self._returns_token_ids:
            choices.append(choice | {"delta": delta})
        return choices

    def _about_the_prompt(self, output: RequestOutput) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._returns_prompt_logprobs:
            about["prompt_logprobs"] = by_token_id(output.prompt_logprobs)
        if self._returns_token_ids:
            about["prompt_token_ids"] = output.prompt_token_ids
        return about

    def _as_delta(self, reply: ReplyDelta) -> dict[str, Any]:
        parts = {
            "reasoning": reply.reasoning if self._includes_reasoning else "",
            "content": reply.content,
            "tool_calls": [call.as_openai() for call in reply.tool_calls],
        }
        return {name: part for name, part in parts.items() if part}

    def _as_message(self, reply: ReplyDelta) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "reasoning": None, "refusal": None} | self._as_delta(reply)
        content = self._echoed_text + reply.content
        message["content"] = None if reply.tool_calls and not content else content
        for call in message.get("tool_calls") or ():
            del call["index"]
        return message


def _last_reply(messages: list[dict[str, Any]]) -> str:
    """Returns the text of the last message if it is the assistant's, or else "". The messages must be valid."""
    last = messages[-1]
    content = last.get("content") if last["role"] == "assistant" else None
    parts = content if isinstance(content, list) else [content or ""]
    return "\n".join(part if isinstance(part, str) else str(part.get("text") or "") for part in parts)
