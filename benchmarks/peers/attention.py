"""FlashInfer's paged attention and PyTorch's dense attention, on the batches of `check`'s part "kernels"."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from . import Task
from .torch_timing import DEVICE, Program, seeded, timed

_WORK_SPACE_BYTES = 256 << 20


class Batch(NamedTuple):
    case: str
    query_lens: list[int]
    seq_lens: list[int]
    pages: list[list[int]]  # of each request, within one layer
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int

    def queries(self) -> torch.Tensor:
        return seeded(0, sum(self.query_lens), self.num_heads, self.head_dim)

    def caches(self, num_layers: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each layer's keys and values, as [pages, kv_heads, page_size, head_dim]."""
        shape = num_layers, sum(map(len, self.pages)), self.num_kv_heads, self.page_size, self.head_dim
        return list(zip(seeded(1, *shape), seeded(2, *shape), strict=True))


def time_flashinfer(batches: list[dict[str, Any]]) -> Iterator[Task]:
    for batch in (Batch(**fields) for fields in batches):
        yield timed("FlashInfer", batch.case, functools.partial(_paged, batch), batch.num_layers)


def time_sdpa(batches: list[dict[str, Any]]) -> Iterator[Task]:
    """Times PyTorch's attention. Each batch must be one prompt, or decodes of one length."""
    for batch in (Batch(**fields) for fields in batches):
        yield timed("SDPA", batch.case, functools.partial(_dense, batch), batch.num_layers)


def _paged(batch: Batch, num_layers: int) -> Program:
    """Builds FlashInfer's program. Planning is not timed, as ours isn't, and the first plan has nvcc build kernels."""
    import flashinfer

    def integers(values: Any) -> torch.Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)

    work_space = torch.zeros(_WORK_SPACE_BYTES, dtype=torch.uint8, device=DEVICE)
    layout = (
        integers(itertools.accumulate(map(len, batch.pages), initial=0)),
        integers(itertools.chain(*batch.pages)),
        integers((length - 1) % batch.page_size + 1 for length in batch.seq_lens),
        batch.num_heads,
        batch.num_kv_heads,
        batch.head_dim,
        batch.page_size,
    )
    types = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    if max(batch.query_lens) == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(work_space, "HND", use_tensor_cores=True)
        wrapper.plan(*layout, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(work_space, "HND")
        wrapper.plan(integers(itertools.accumulate(batch.query_lens, initial=0)), *layout, causal=True, **types)
    # Each layer's results are the next one's queries.
    return functools.partial(functools.reduce, wrapper.run, batch.caches(num_layers), batch.queries())


def _dense(batch: Batch, num_layers: int) -> Program:
    """Builds SDPA's program. The pages are gathered beforehand, so its cache is contiguous, which is easier."""
    table = torch.tensor(batch.pages, device=DEVICE)

    def gathered(pool: torch.Tensor) -> torch.Tensor:
        return pool[table].transpose(1, 2).flatten(2, 3)[:, :, : batch.seq_lens[0]]

    caches = [(gathered(keys), gathered(values)) for keys, values in batch.caches(num_layers)]
    queries = batch.queries().unflatten(0, (len(table), -1)).transpose(1, 2)

    def attend(queries: torch.Tensor, cache: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return functional.scaled_dot_product_attention(queries, *cache, is_causal=queries.shape[2] > 1, enable_gqa=True)

    return lambda: functools.reduce(attend, caches, queries).transpose(1, 2)
