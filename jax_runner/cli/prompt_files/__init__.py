"""Reads files of prompts, an entry at a time. A format is a reader in `FORMATS` and a rule in `formats.py`."""

from .entries import ApiRequest, Entry, text_entry
from .formats import FORMATS, read_entries
from .source import PromptSource, open_source

__all__ = ["FORMATS", "ApiRequest", "Entry", "PromptSource", "open_source", "read_entries", "text_entry"]
