"""Reads a chat template from a file.

Rendering never comes here, so only a caller who may read this machine's files can name one.
"""

import os
from typing import Any

from ...utils import checks

_MAX_CHARACTERS = 2**20


def load_chat_template(chat_template: str | os.PathLike[str] | None, tokenizer: Any) -> str | None:
    """Returns the text of the file that `chat_template` names. A template's own text or name comes back as it is."""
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
