"""Tokenizers and chat templates, for libraries that tokenize by themselves."""

import os
from typing import Any

from ..config.vllm_options import ENGINE_OPTIONS, without_inert
from ..models.checkpoint.checkpoint import Checkpoint
from ..utils import checks

_SETTINGS = ("add_bos_token", "add_eos_token", "padding_side", "truncation_side")


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Loads a tokenizer as an engine does, so that the two agree and no checkpoint's code runs."""
    settings = {"truncation_side": "left"} | without_inert(options, ENGINE_OPTIONS)
    for name in settings:
        checks.one_of("each setting of get_tokenizer", name, _SETTINGS)
    tokenizer = Checkpoint(tokenizer_name, revision, download_dir=download_dir).tokenizer()
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: list[dict[str, Any]] | None, *, model_config: Any = None
) -> str | None:
    """Returns the text of the template that `chat` would use, or None if there is none."""
    if chat_template is None and tokenizer.chat_template is None:
        return None
    return tokenizer.get_chat_template(chat_template, tools)
