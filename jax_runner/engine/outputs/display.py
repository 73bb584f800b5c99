"""Short text and HTML for results, as a notebook shows them."""

import html
from collections.abc import Iterable

_MOST_CHARACTERS = 60
_MOST_IDS = 8
_CELL = "text-align: left; vertical-align: top; white-space: pre-wrap"


def short(value: str | list[int]) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= _MOST_CHARACTERS else value[: _MOST_CHARACTERS - 1] + "…")
    return repr(value) if len(value) <= _MOST_IDS else f"{repr(value[:_MOST_IDS])[:-1]}, …]"


def table(rows: Iterable[tuple[str, object]]) -> str:
    """Prompts and generated text are never markup. The classes keep Jupyter from reading dollar signs as TeX."""
    cells = (
        f'<tr><th style="{_CELL}">{html.escape(label)}</th><td style="{_CELL}">{html.escape(str(value))}</td></tr>'
        for label, value in rows
    )
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(cells)}</table>'
