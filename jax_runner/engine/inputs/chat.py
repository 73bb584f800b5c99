"""Turns conversations into prompts with a chat template. Nothing here reads a file."""

import dataclasses
import functools
import inspect
import itertools
import json
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...utils import checks
from .chat_budget import BudgetError, TemplateBudget, apply_template
from .chat_messages import Message, Warn, for_template, parse_message, plain_copy, with_parsed_arguments
from .chat_omissions import TOOLS, MarkedChat, lacks_tools, unread_fields
from .chat_template import ChatTemplate, parse_template
from .control_tokens import TextMask
from .input_processor import InputProcessor
from .prompt_reader import check_unicode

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
    needs_tools: bool = True,
) -> list[dict[str, Any]]:
    """Returns a prompt for one conversation, or for each of a list. Errors name one by `own_name` or by its index.

    The options are those of `LLM.chat`, and any other key is a variable for the template. `chat_template` is a
    template's text or name, and never a path. With `to_truncate`, a prompt may be longer than the context.
    Without `needs_tools`, no tool will be called, so the template may leave them out.
    """
    renderer = _ChatRenderer(input_processor, template_options, to_truncate, needs_tools)
    checks.instance("messages", messages, list | tuple, "a list of messages, or a list of such lists")
    conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
    return [
        renderer.prompt(own_name or f"conversation {index}", conversation)
        for index, conversation in enumerate(conversations)
    ]


@dataclasses.dataclass(frozen=True)
class _Chat:
    """Everything that a template is given for one conversation."""

    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]
    as_parts: bool
    budget: TemplateBudget

    def masked(self, mask: TextMask) -> "_Chat":
        documents = {name: mask.data(value) for name, value in self.variables.items() if name == "documents"}
        messages = list(map(mask.message, self.messages))
        return _Chat(messages, mask.data(self.tools), self.variables | documents, self.as_parts, self.budget)


class _ChatRenderer:
    def __init__(
        self, input_processor: InputProcessor, template_options: Mapping[str, Any], to_truncate: bool, needs_tools: bool
    ) -> None:
        if input_processor.tokenizer is None:
            raise ValueError("chat needs a tokenizer, and this LLM has none")
        self._input_processor = input_processor
        self._to_truncate = to_truncate
        self._needs_tools = needs_tools
        options = dict(template_options)
        nested = options.pop("chat_template_kwargs", None)
        checks.instance("chat_template_kwargs", nested, Mapping | None, "a dictionary")
        options.update(nested or {})
        if reserved := options.keys() & _RESERVED:
            raise ValueError(f"chat_template_kwargs must not set {', '.join(sorted(reserved))}")

        self._tools = _tool_schemas(options.pop("tools", None))
        self._template = _choose_template(input_processor.tokenizer, options.pop("chat_template", None), self._tools)
        self._control = input_processor.reader.control_tokens(self._template)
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
        given = plain_copy(name, conversation)
        messages = [parse_message(f"message {number} of {name}", one, self._warn) for number, one in enumerate(given)]
        given_json = self._as_json(given)
        mask = TextMask(self._control, self._template, given_json)
        masked, text = self._render(name, messages, mask, TemplateBudget(name, len(given_json)))
        unmasking = functools.partial(self._control.encode, unmask=mask.unmask)
        token_ids = self._encode(name, text, unmasking if mask.found_token else self._control.encode_trusted)

        # One more rendering shows both what the template leaves out, and which control tokens are its own.
        probe = self._check_omissions(masked, mask, text)
        if not mask.found_token and (
            probe is None or self._control.spelled_in(probe) != self._control.among(token_ids)
        ):
            text = self._without_assembled_tokens(masked, mask, text)
            token_ids = self._encode(name, text, unmasking)
        return {"prompt": mask.unmask(text), "prompt_token_ids": token_ids}

    def _render(self, name: str, messages: list[Message], mask: TextMask, budget: TemplateBudget) -> tuple[_Chat, str]:
        """Returns the masked conversation and the template's text, which is masked only if `mask.found_token`.

        It tries vLLM's form first. Some templates can take only a string as content, or as a call's arguments.
        """
        content_forms = [self._content_format == "openai"]
        if self._content_format == "auto" and self._template.loops_over_content:
            content_forms = [True, False]
        argument_warnings: list[str] = []
        parsed = [with_parsed_arguments(message, argument_warnings.append) for message in messages]
        argument_forms = [parsed] if parsed == messages else [parsed, messages]

        errors = []
        for form, as_parts in itertools.product(argument_forms, content_forms):
            chat = _Chat(form, self._tools, self._variables, as_parts, budget)
            masked = chat.masked(mask)
            text = self._apply(masked if mask.found_token else chat)
            if isinstance(text, Exception):
                errors.append(text)
                continue
            if as_parts and self._content_format == "auto" and self._prints_parts(text, form):
                continue
            if form is parsed:
                for warning in argument_warnings:
                    self._warn(warning)
            return masked, text
        raise ValueError(f"the chat template refuses {name}: {mask.unmask(str(errors[0])):.500}") from errors[0]

    def _prints_parts(self, text: str, messages: list[Message]) -> bool:
        """Returns whether the template wrote a list of parts as Python would, and didn't just quote the caller."""
        return _PRINTED_PARTS in text and _PRINTED_PARTS not in self._as_json(messages)

    def _check_omissions(self, chat: _Chat, mask: TextMask, text: str) -> str | None:
        """Refuses dropped tools, and warns of the rest. Returns the marked text, unless the template refuses marks."""
        omissions = list(unread_fields(chat.messages, self._shape(chat), self._template))
        marked = MarkedChat(chat.messages, chat.tools)
        probe = self._apply(dataclasses.replace(chat, messages=marked.messages, tools=marked.tools))
        if isinstance(probe, str):
            omissions.extend(marked.missing_from(probe))
        if lacks_tools(self._tools or [], self._template, None if isinstance(probe, str) else text):
            omissions.append(TOOLS)
        if TOOLS in omissions and self._needs_tools:
            raise ValueError(
                "the chat template leaves tools out of the prompt, so the model would call them blindly; "
                "use a template that takes tools, or send none"
            )
        for omission in dict.fromkeys(omissions):
            self._warn(f"The chat template leaves {mask.unmask(omission)} out of the prompt")
        return probe if isinstance(probe, str) else None

    def _without_assembled_tokens(self, masked: _Chat, mask: TextMask, text: str) -> str:
        """Returns the masked text if the template put a token together from users' pieces, and otherwise `text`.

        A template may treat a stand-in otherwise than its character, which must not change an ordinary prompt.
        """
        masked_text = self._apply(masked) if mask.hides_anything else text
        spelled_in = self._control.spelled_in
        return masked_text if isinstance(masked_text, str) and spelled_in(masked_text) != spelled_in(text) else text

    def _encode(self, name: str, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        check_unicode(name, text)
        if not self._to_truncate:
            reader = self._input_processor.reader
            reader.check_text(name, text, reader.max_model_len, encode)
        return encode(text)

    def _as_json(self, messages: list[Message]) -> str:
        return json.dumps([messages, self._tools, self._variables], default=str, skipkeys=True, ensure_ascii=False)

    def _shape(self, chat: _Chat) -> list[Message]:
        return for_template(chat.messages, as_parts=chat.as_parts, knows_developer=self._template.knows_developer)

    def _apply(self, chat: _Chat) -> str | Exception:
        """Returns the template's text, or the error with which it refuses the conversation."""
        tokenizer = self._input_processor.tokenizer
        variables = chat.variables | {"tools": chat.tools}
        try:
            return apply_template(tokenizer, self._template.source, self._shape(chat), chat.budget, variables)
        except (ImportError, BudgetError):
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            return error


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
    """Returns a function that logs each warning once, and not for every conversation of a batch job."""
    warned = _warned.setdefault(input_processor, set())

    def warn(text: str) -> None:
        key = (hash(template.source), text)
        if key not in warned:
            if len(warned) >= _MAX_WARNINGS:
                warned.clear()
            warned.add(key)
            logger.warning("%s. This is said only once.", text)

    return warn
