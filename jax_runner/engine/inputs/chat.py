"""Turns conversations into prompts with a chat template. Nothing here reads a file."""

import contextlib
import dataclasses
import inspect
import itertools
import json
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ... import checks
from .chat_messages import Message, Warn, for_template, parse_message, plain_copy, with_parsed_arguments
from .chat_omissions import MarkedChat, unread_fields
from .chat_template import ChatTemplate, parse_template
from .input_processor import InputProcessor

logger = logging.getLogger("jax_runner")

type Conversation = Sequence[Any]  # of mappings, or of a client's message objects

FOR_AN_ANSWER = {"chat_template": None, "add_generation_prompt": True}

_RESERVED = {"conversation", "messages", "tokenize"}
_PRINTED_PARTS = "[{'type': 'text', 'text': "
_MAX_WARNINGS = 1000  # remembered for each engine
_warned: weakref.WeakKeyDictionary[InputProcessor, set[tuple[int, str]]] = weakref.WeakKeyDictionary()


def chat_prompts(
    input_processor: InputProcessor,
    messages: Any,
    template_options: Mapping[str, Any],
    own_name: str | None = None,
    to_truncate: bool = False,
) -> list[dict[str, Any]]:
    """`messages` is one conversation or a list of them. Errors call it by `own_name`, or else by its index.

    The options are those of `LLM.chat`, and any other key is a variable for the template. `chat_template` is a
    template's text or name, and never a path. With `to_truncate`, a prompt may be longer than the context.
    """
    renderer = _ChatRenderer(input_processor, template_options, to_truncate)
    checks.instance("messages", messages, list | tuple, "a list of messages, or a list of such lists")
    conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
    return [
        renderer.prompt(own_name or f"conversation {index}", conversation)
        for index, conversation in enumerate(conversations)
    ]


@dataclasses.dataclass(frozen=True)
class _Rendering:
    text: str
    messages: list[Message]
    as_parts: bool


class _ChatRenderer:
    def __init__(self, input_processor: InputProcessor, template_options: Mapping[str, Any], to_truncate: bool) -> None:
        if input_processor.tokenizer is None:
            raise ValueError("chat needs a tokenizer, and this LLM has none")
        self._input_processor = input_processor
        self._to_truncate = to_truncate
        options = dict(template_options)
        nested = options.pop("chat_template_kwargs", None)
        checks.instance("chat_template_kwargs", nested, Mapping | None, "a dictionary")
        options.update(nested or {})
        if reserved := options.keys() & _RESERVED:
            raise ValueError(f"chat_template_kwargs must not set {', '.join(sorted(reserved))}")

        self._tools = _tool_schemas(options.pop("tools", None))
        self._template = _choose_template(input_processor.tokenizer, options.pop("chat_template", None), self._tools)
        self._warn = _warn_once(input_processor, self._template)
        self._content_format = options.pop("chat_template_content_format", "auto")
        checks.one_of("chat_template_content_format", self._content_format, ("auto", "string", "openai"))

        self._variables = {
            name: options.pop(name, False) for name in ("add_generation_prompt", "continue_final_message")
        }
        if all(self._variables.values()):
            raise ValueError("continue_final_message=True needs add_generation_prompt=False")
        for name, value in plain_copy("chat_template_kwargs", options).items():
            if name in self._template.words:
                self._variables[name] = value
            elif value is not None:
                self._warn(f"The chat template doesn't read {name!r:.80} of chat_template_kwargs")

    def prompt(self, name: str, conversation: Any) -> dict[str, Any]:
        checks.instance(name, conversation, list | tuple, "a list of messages")
        if not conversation:
            raise ValueError(f"{name} is empty; it needs at least one message")
        messages = [
            parse_message(f"message {number} of {name}", message, self._warn)
            for number, message in enumerate(plain_copy(name, conversation))
        ]
        rendering = self._render(name, messages)
        # A template writes its own special tokens, so the tokenizer must not add another BOS.
        token_ids = self._input_processor.encode(
            name, rendering.text, add_special_tokens=False, to_truncate=self._to_truncate
        )
        self._warn_of_omissions(rendering)
        return {"prompt": rendering.text, "prompt_token_ids": token_ids}

    def _render(self, name: str, messages: list[Message]) -> _Rendering:
        """Tries vLLM's form first. Some templates can take only a string as content, or as a call's arguments."""
        content_forms = [self._content_format == "openai"]
        if self._content_format == "auto" and self._template.loops_over_content:
            content_forms = [True, False]
        argument_warnings: list[str] = []
        parsed = [with_parsed_arguments(message, argument_warnings.append) for message in messages]
        argument_forms = [parsed] if parsed == messages else [parsed, messages]

        errors = []
        for form, as_parts in itertools.product(argument_forms, content_forms):
            try:
                text = self._apply(form, as_parts, self._tools)
            except ImportError:
                raise
            except Exception as error:  # a template can raise whatever Python's operators do
                errors.append(error)
                continue
            if as_parts and self._content_format == "auto" and self._prints_parts(text, form):
                continue
            if form is parsed:
                for warning in argument_warnings:
                    self._warn(warning)
            return _Rendering(text, form, as_parts)
        raise ValueError(f"the chat template refuses {name}: {errors[0]!s:.500}") from errors[0]

    def _prints_parts(self, text: str, messages: list[Message]) -> bool:
        """Whether the template wrote a list of parts as Python would, and didn't just quote the caller."""
        if _PRINTED_PARTS not in text:
            return False
        return _PRINTED_PARTS not in json.dumps([messages, self._tools, self._variables], default=str, skipkeys=True)

    def _warn_of_omissions(self, rendering: _Rendering) -> None:
        shaped = self._shape(rendering.messages, rendering.as_parts)
        omissions = list(unread_fields(rendering.messages, shaped, self._template))
        marked = MarkedChat(rendering.messages, self._tools)
        with contextlib.suppress(Exception):  # a template that checks its texts may refuse the marks
            omissions.extend(marked.missing_from(self._apply(marked.messages, rendering.as_parts, marked.tools)))
        for omission in dict.fromkeys(omissions):
            self._warn(f"The chat template leaves {omission} out of the prompt")

    def _shape(self, messages: list[Message], as_parts: bool) -> list[Message]:
        return for_template(messages, as_parts=as_parts, knows_developer=self._template.knows_developer)

    def _apply(self, messages: list[Message], as_parts: bool, tools: list[Any] | None) -> str:
        return self._input_processor.tokenizer.apply_chat_template(
            self._shape(messages, as_parts),
            tools=tools,
            chat_template=self._template.source,
            tokenize=False,
            **self._variables,
        )


def _choose_template(tokenizer: Any, chat_template: Any, tools: list[Any] | None) -> ChatTemplate:
    checks.instance("chat_template", chat_template, str | None, "a string")
    if not (chat_template or tokenizer.chat_template):
        raise ValueError("this tokenizer has no chat template; pass chat_template=..., or use generate")
    source = tokenizer.get_chat_template(chat_template, tools)
    if not any(mark in source for mark in "{}\n"):
        raise ValueError(f"the chat template is {source!r:.200}, which is neither Jinja nor a template's name")
    return parse_template(source)


def _tool_schemas(tools: Any) -> list[Any] | None:
    checks.instance("tools", tools, list | tuple | None, "a list")
    if tools is None:
        return None
    schemas = [_schema_of(tool) if inspect.isroutine(tool) else tool for tool in plain_copy("tools", tools)]
    for schema in schemas:
        if not isinstance(schema, dict):
            raise ValueError(f"each of tools must be a JSON schema or a function, not {schema!r:.80}")
    return schemas


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise ValueError(f"a function in tools needs type hints and a docstring: {error}") from error


def _warn_once(input_processor: InputProcessor, template: ChatTemplate) -> Warn:
    """A batch job would otherwise repeat a warning for every conversation."""
    warned = _warned.setdefault(input_processor, set())

    def warn(text: str) -> None:
        key = (hash(template.source), text)
        if key not in warned:
            if len(warned) >= _MAX_WARNINGS:
                warned.clear()
            warned.add(key)
            logger.warning("%s. This is said only once.", text)

    return warn
