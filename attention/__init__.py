"""Ragged, paged attention, which needs no model and no engine. docs/kernels.md shows how to call it alone."""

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
