"""Ragged, paged attention. It imports nothing from the rest of the package; docs/attention.md shows it alone."""

from .cache import PagedCache
from .config import AttentionConfig
from .layer import Attended, paged_attention, plan_attention
from .metadata import AttentionMetadata, build_metadata
from .rope import Rope
from .selection import select_backend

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
