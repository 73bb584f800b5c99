"""Ragged, paged attention. It imports nothing from the rest of the package."""

from .backends import choose_backend, paged_attention
from .cache import PagedCache
from .metadata import AttentionMetadata, build_metadata
from .rope import Rope

__all__ = ["AttentionMetadata", "PagedCache", "Rope", "build_metadata", "choose_backend", "paged_attention"]
