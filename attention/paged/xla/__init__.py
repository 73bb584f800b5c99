"""The backend in plain JAX, for any device, dtype and shape.

Queries are cut into blocks of one request each, and contexts into tiles. Each round of a loop attends to a few tiles,
so work follows the real lengths, and the gathered pages stay in the processor's cache.
"""

from typing import NamedTuple

import jax

from ...metadata import AttentionMetadata
from ..backend import AttentionPlan, QueryBuffer
from ..cache import PagedCache
from ..config import AttentionConfig
from ..work import QueryBlocks
from .cache_writes import rope_and_write, rotate_queries
from .decode_loop import attend_decodes, plan_decodes
from .prefill_loop import attend_prefills, plan_prefills

__all__ = ["decode", "plan_work", "prefill", "rope_and_write", "rotate_queries", "unsupported"]


class Work(NamedTuple):
    prefill: (
        list[QueryBlocks] | None
    )  # [rounds, blocks at once] for each size of block; None in a batch without prefills
    decode: QueryBlocks | None  # [reqs]; None in a batch of only prefills


def unsupported(config: AttentionConfig, capability: str | None) -> str | None:
    return None


def plan_work(config: AttentionConfig, metadata: AttentionMetadata) -> Work:
    return Work(
        prefill=plan_prefills(config, metadata) if metadata.mixed else None,
        decode=plan_decodes(config, metadata) if metadata.decode_query_len else None,
    )


def prefill(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    return attend_prefills(config, buffer, cache, plan.metadata, plan.work.prefill, first_page, sinks)


def decode(
    config: AttentionConfig,
    buffer: QueryBuffer,
    cache: PagedCache,
    plan: AttentionPlan,
    first_page: jax.Array,
    sinks: jax.Array | None = None,
) -> QueryBuffer:
    return attend_decodes(config, buffer, cache, plan.metadata, plan.work.decode, first_page, sinks)
