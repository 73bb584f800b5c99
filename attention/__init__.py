"""Ragged, paged attention. It imports nothing from the rest of the package; docs/attention.md shows it alone."""

from .metadata import AttentionMetadata, build_metadata
from .paged.cache import PagedCache
from .paged.config import AttentionConfig
from .paged.layer import Attended, paged_attention, plan_attention
from .paged.rope import Rope
from .paged.selection import select_backend

__all__ = [
    "Attended",
    "AttentionConfig",
    "AttentionMetadata",
    "PagedCache",
    "Rope",
    "build_metadata",
    "paged_attention",
    "plan_attention",
    "select_backend",
]
