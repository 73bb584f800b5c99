"""Turns a body's conversation into a prompt, with the server's own chat template.

The template runs within a budget. The limits here keep the work before it small, and refuse the worst bodies at once.
"""

import json
from typing import Any

from ...engine.inputs.chat import chat_prompts
from ...engine.inputs.tokenization import with_special_tokens
from ...utils import checks
from .bodies import ConversationFields
from .served import ServedModel
from .wire import levels

MAX_TEMPLATE_VALUES = 100_000  # in the messages, tools and documents together
MAX_VARIABLE_CHARACTERS = 4096  # in chat_template_kwargs, any of which a template may write for each message
MAX_VARIABLE_NUMBER = 1 << 16  # a template may loop that many times

# `chat_template_kwargs` must not set these: the server or another field does, or transformers takes them as arguments.
_NOT_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "chat_template_content_format",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenizer_kwargs",
    "tools",
    "truncation",
}


def read_conversation(
    served: ServedModel, body: ConversationFields, to_truncate: bool = False, needs_tools: bool = True
) -> dict[str, Any]:
    """Returns a chat's prompt, with its text and its token ids."""
    tokenizer = served.require_tokenizer("chat")
    if body.chat_template is not None:
        raise ValueError("a request can't give a chat_template; start the server with --chat-template")
    if not (served.chat_template or tokenizer.chat_template):
        raise ValueError("this model has no chat template; use /v1/completions, or serve it with --chat-template")
    messages = body.messages
    num_values = sum(map(len, levels([messages, body.tools, body.documents, _call_arguments(messages)])))
    checks.integer("the number of values in messages, tools and documents", num_values, 0, MAX_TEMPLATE_VALUES)

    variables = body.chat_template_kwargs or {}
    if (effort := body.reasoning_effort) is not None:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    _check_variables(variables)
    options = {
        **(served.options.default_chat_template_kwargs or {}),
        **variables,
        "chat_template": served.chat_template,
        "add_generation_prompt": not body.continue_final_message,
        "continue_final_message": body.continue_final_message,
        "documents": body.documents,
        "tools": body.tools or None,
        **body.given("add_generation_prompt"),
    }
    [prompt] = chat_prompts(served.input_processor, messages, options, "the conversation", to_truncate, needs_tools)
    if body.add_special_tokens:
        backend = served.input_processor.reader.tokenizer.backend_tokenizer
        prompt["prompt_token_ids"] = with_special_tokens(backend, prompt["prompt_token_ids"])
    return prompt


def _call_arguments(messages: list[dict[str, Any]]) -> list[Any]:
    """Returns the parsed arguments of the messages' tool calls. They come as JSON text, and a template gets values."""
    parsed = []
    calls = [message.get("tool_calls") for message in messages]
    for level in levels(calls):
        for value in level:
            if isinstance(value, dict) and isinstance(value.get("arguments"), str):
                try:
                    parsed.append(json.loads(value["arguments"]))
                except (ValueError, RecursionError):
                    continue
    return parsed


def _check_variables(variables: dict[str, Any]) -> None:
    for name in variables:
        if name in _NOT_VARIABLES or name.endswith("_token"):
            raise ValueError(f"chat_template_kwargs must not set {checks.brief(name)}")
    checks.integer("the length of chat_template_kwargs", len(json.dumps(variables)), 0, MAX_VARIABLE_CHARACTERS)
    for level in levels(variables):
        for value in level:
            if type(value) in (int, float):
                checks.number("each number in chat_template_kwargs", value, -MAX_VARIABLE_NUMBER, MAX_VARIABLE_NUMBER)
