"""The batches that `jax-runner check` times attention on, padded as an engine with default options pads them."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ....attention import AttentionConfig, AttentionMetadata, build_metadata
from ....attention.paged.config import configure
from ....config.engine import EngineConfig
from ....models.loading.weights import abstract_model
from ....models.registry import resolve_model
from ....runner.plan import RunnerPlan, unsized_plan
from ...shapes import SHAPES


class Batch(NamedTuple):
    contexts: tuple[int, ...]  # the lengths of the requests that decode
    prompt_len: int  # of the request that prefills; 0 if none does
    num_layers: int  # a program runs this many, each on its own pages, so that none is found in the L2 cache

    @property
    def query_lens(self) -> list[int]:
        return [1] * len(self.contexts) + self._prompts

    @property
    def seq_lens(self) -> list[int]:
        return [*self.contexts, *self._prompts]

    @property
    def kind(self) -> str:
        if self.contexts and self.prompt_len:
            return "mixed"
        return "decode" if self.contexts else "prefill"

    @property
    def _prompts(self) -> list[int]:
        return [self.prompt_len] if self.prompt_len else []

    def num_pages(self, page_size: int) -> int:
        """Returns the number of pages of one layer."""
        return sum(math.ceil(length / page_size) for length in self.seq_lens)

    def shuffled_pages(self, page_size: int) -> list[list[int]]:
        """Returns each request's pages within one layer."""
        pages = np.random.default_rng(0).permutation(self.num_pages(page_size))
        ends = np.cumsum([math.ceil(length / page_size) for length in self.seq_lens])
        return [own.tolist() for own in np.split(pages, ends[:-1])]

    @property
    def case(self) -> str:
        return f"attention, {self}"

    def __str__(self) -> str:
        parts = [f"prefill of 1 x {self.prompt_len}"] if self.prompt_len else []
        if self.contexts:
            lengths = sorted({min(self.contexts), max(self.contexts)})
            parts.append(f"decode of {len(self.contexts)} x {' to '.join(map(str, lengths))}")
        return " beside ".join(parts)


def timed_heads(capability: str | None) -> AttentionConfig:
    """Returns Llama-3.1-8B's heads, or fewer on a CPU."""
    heads, kv_heads = (32, 8) if capability else (2, 1)
    return AttentionConfig(num_heads=heads, num_kv_heads=kv_heads, head_dim=128)


def even_batches(capability: str | None) -> list[Batch]:
    """Returns the batches that dense attention can run too. The first decodes, and the second prefills."""
    if capability:
        return [Batch((4096,) * 32, 0, num_layers=8), Batch((), 8192, num_layers=2), Batch((32768,), 0, num_layers=16)]
    return [Batch((64, 64), 0, num_layers=2), Batch((), 32, num_layers=1)]


def uneven_batches(capability: str | None) -> list[Batch]:
    """Returns batches that leave much of their bucket empty, or that don't divide evenly among a GPU's SMs."""
    if capability:
        return [
            Batch((), 512, num_layers=16),
            Batch((1024,) * 32, 512, num_layers=16),
            Batch((4096,) * 34, 0, num_layers=8),
            Batch(tuple(range(400, 8000, 224)), 0, num_layers=8),  # as many requests and tokens as the one before
        ]
    return [Batch((40, 40), 16, num_layers=1), Batch((16, 40, 64), 0, num_layers=1)]


def padded_metadata(batch: Batch, capability: str | None) -> AttentionMetadata:
    """Returns the batch's metadata on shuffled pages, padded to its bucket."""
    plan = _default_plan(capability)
    limits = plan.limits
    bucket = plan.dispatcher.dispatch(batch.query_lens, has_prefill=batch.prompt_len > 0).bucket

    page_table = np.zeros((limits.max_num_seqs, math.ceil(limits.max_model_len / limits.page_size)), np.int32)
    for row, pages in zip(page_table, batch.shuffled_pages(limits.page_size), strict=False):
        row[: len(pages)] = pages

    padding = (0, bucket.num_reqs - len(batch.query_lens))
    query_lens = np.pad(batch.query_lens, padding)
    return build_metadata(
        query_lens=query_lens,
        num_computed=np.pad(batch.seq_lens, padding) - query_lens,
        prompt_lens=query_lens,  # a request that decodes had a prompt of one token
        page_table=page_table,
        num_tokens=bucket.num_attn_tokens,
        page_size=limits.page_size,
        mixed=bucket.kind == "mixed",
    )


@functools.cache
def _default_plan(capability: str | None) -> RunnerPlan:
    """Returns a default engine's plan. On a CPU it is that of an interpreted backend, whose limits are small."""
    family, config = resolve_model(SHAPES["Llama-3.1-8B" if capability else "tiny"], "bfloat16", on_gpu=True)
    backend = "xla" if capability else "portable"
    return unsized_plan(
        abstract_model(config, family),
        EngineConfig(),
        lambda layer: configure(layer, backend, capability),
        "gpu" if capability else "cpu",
    )
