"""Loads a chat template, and reads from its source what messages it expects."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from ...utils import checks

_MAX_CHARACTERS = 2**20  # in a file
# transformers' own tag marks spans for training, and plain Jinja can't parse it.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    source: str
    words: frozenset[str]  # a variable or a field that isn't among them is never read by name
    literals: tuple[str, ...]  # its plain text and its string constants
    knows_developer: bool
    loops_over_content: bool  # so it expects a list of parts


def load_chat_template(chat_template: str | os.PathLike[str] | None, tokenizer: Any) -> str | None:
    """Returns the text of the file that `chat_template` names. A template's own text or name comes back as it is.

    Rendering never calls this, so only a caller who may read this machine's files can name one.
    """
    checks.instance("chat_template", chat_template, str | os.PathLike | None, "a string or a path")
    if chat_template is None:
        return None
    if isinstance(chat_template, os.PathLike):
        return _read(os.fspath(chat_template))
    templates = getattr(tokenizer, "chat_template", None)
    names = list(templates) if isinstance(templates, dict) else []
    is_text = any(mark in chat_template for mark in "{}\n") and not os.path.isfile(chat_template)
    if is_text or chat_template in names:
        return chat_template
    if names and not os.path.exists(chat_template):
        raise ValueError(f"chat_template={chat_template!r:.200} is neither a file nor one of this tokenizer's {names}")
    return _read(chat_template)


def _read(path: str) -> str:
    name = f"chat_template={path!r:.200}"
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(f"{name} looks like a path, and can't be read: {error.strerror}") from error
    except ValueError as error:
        raise ValueError(f"{name} can't be read as UTF-8 text: {error}") from error
    if "\0" in text:
        raise ValueError(f"{name} has NUL characters; save it as UTF-8 text")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} has more than {_MAX_CHARACTERS:,} characters, which is too many for a template")
    # The template inside a tokenizer_config.json would render, with the rest of that file around it.
    if path.lower().endswith(".json"):
        raise ValueError(f'{name} is JSON; pass the text of its "chat_template" field, or a file with only that')
    if "{{" not in text and "{%" not in text:
        raise ValueError(f"{name} holds no Jinja template")
    return text


@functools.lru_cache(32)
def parse_template(source: str) -> ChatTemplate:
    import jinja2

    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is not valid Jinja, at line {error.lineno}: {error}") from error
    except RecursionError as error:
        raise ValueError("the chat template is nested too deeply") from error
    return ChatTemplate(
        source=source,
        words=frozenset(re.findall(r"\w+", source)),
        literals=tuple(_literals(tree)),
        knows_developer="'developer'" in source or '"developer"' in source,
        loops_over_content=_loops_over_content(tree),
    )


def _literals(tree: Any) -> Iterator[str]:
    from jinja2 import nodes

    yield from (node.data for node in tree.find_all(nodes.TemplateData))
    yield from (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))


def _loops_over_content(tree: Any) -> bool:
    """Returns whether a template loops over a message's content. Like vLLM, it goes by names and ignores scopes."""
    from jinja2 import nodes

    conversations = _aliases(tree, "messages")
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_variable(loop.target)}.content" for loop in loops if _variable(loop.iter) in conversations}
    if any(_variable(loop.iter) in contents for loop in loops):
        return True

    # Of each loop in a macro, the parameters that are given a message's content.
    parameters: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        given_content = {name for name, value in _arguments(tree, macro) if _variable(value) in contents}
        parameters.update((id(loop), given_content) for loop in macro.find_all(nodes.For))
    over_names = (loop for loop in loops if isinstance(loop.iter, nodes.Name))
    return any(loop.iter.name in parameters.get(id(loop), {"content"}) for loop in over_names)


def _aliases(tree: Any, name: str) -> set[str]:
    """Returns a variable's name, and the names of those that are set to it or to a part of it."""
    from jinja2 import nodes

    set_from: dict[str, list[str]] = {}
    for assignment in tree.find_all(nodes.Assign):
        target = _variable(assignment.target)
        value = assignment.node
        if isinstance(value, nodes.Call) and _variable(value.node) == "namespace":
            for field in value.kwargs:
                set_from.setdefault(_variable(field.value), []).append(f"{target}.{field.key}")
        elif target:
            set_from.setdefault(_variable(value), []).append(target)
    aliases = [name]
    for alias in aliases:
        aliases.extend(set_from.pop(alias, ()))
    return set(aliases)


def _arguments(tree: Any, macro: Any) -> Iterator[tuple[str, Any]]:
    """Yields each parameter's name with the expression that it gets, for every call of the macro."""
    from jinja2 import nodes

    for call in tree.find_all(nodes.Call):
        if _variable(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _variable(node: Any) -> str:
    """Returns an expression's dotted name, whatever filters and slices follow it, or "" if it has none."""
    from jinja2 import nodes

    match node:
        case nodes.Name(name=name):
            return str(name)
        case nodes.NSRef(name=name, attr=field):
            return f"{name}.{field}"
        case nodes.Getattr(node=owner, attr=field) | nodes.Getitem(node=owner, arg=nodes.Const(value=field)):
            return f"{_variable(owner)}.{field}"
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _variable(inner)
    return ""
