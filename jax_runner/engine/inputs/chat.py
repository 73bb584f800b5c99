"""Turns conversations into prompts with the tokenizer's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import checks
from .input_processor import InputProcessor

type Conversation = Sequence[Mapping[str, Any]]


FOR_AN_ANSWER = {"chat_template": None, "add_generation_prompt": True}


def chat_prompts(
    input_processor: InputProcessor, messages: Any, template_options: Mapping[str, Any], own_name: str | None = None
) -> list[dict[str, Any]]:
    """`messages` is one conversation or a list of them. Errors call it by `own_name`, or else by its index."""
    from jinja2 import TemplateError

    tokenizer = input_processor.tokenizer
    if tokenizer is None:
        raise ValueError("chat needs a tokenizer, and this LLM has none")
    if not (template_options["chat_template"] or tokenizer.chat_template):
        raise ValueError("this tokenizer has no chat template; pass chat_template=..., or use generate")
    if reserved := template_options.keys() & {"conversation", "messages", "tokenize"}:
        raise ValueError(f"chat_template_kwargs must not set {', '.join(sorted(reserved))}")
    checks.instance("tools", template_options.get("tools"), list | tuple | None, "a list")
    checks.instance("messages", messages, list | tuple, "a list of messages, or a list of such lists")
    conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
    prompts = []
    for index, conversation in enumerate(conversations):
        name = own_name or f"conversation {index}"
        checks.instance(name, conversation, list | tuple, "a list of messages")
        if not conversation:
            raise ValueError(f"{name} is empty; it needs at least one message")
        plain = [_plain(f"message {number} of {name}", message) for number, message in enumerate(conversation)]
        try:
            text = tokenizer.apply_chat_template(plain, tokenize=False, **template_options)
        except TemplateError as error:
            raise ValueError(f"the chat template refuses {name}: {error}") from error
        # A template writes its own special tokens, so the tokenizer must not add another BOS.
        token_ids = input_processor.encode(name, text, add_special_tokens=False)
        prompts.append({"prompt": text, "prompt_token_ids": token_ids})
    return prompts


def _plain(name: str, message: Any) -> dict[str, Any]:
    """The message with its content as one string, which is what the templates of text models expect."""
    checks.instance(name, message, Mapping, 'a dictionary with "role" and "content"')
    if "role" not in message or not ("content" in message or "tool_calls" in message):
        raise ValueError(f'{name} has the keys {list(message)}; it needs "role" and "content"')
    content = message.get("content")
    if content is None and "tool_calls" in message:
        content = ""
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
                raise ValueError(f'{name} has the part {part!r:.80}; only {{"type": "text", "text": ...}} is supported')
        content = "\n".join(part["text"] for part in content)
    checks.instance(f"the role of {name}", message["role"], str, "a string")
    checks.instance(f"the content of {name}", content, str, "a string or a list of text parts")
    return {**message, "content": content}
