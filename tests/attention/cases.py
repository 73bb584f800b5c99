"""Seeded ragged batches with NaN in everything unused, and their dense float64 results."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_runner.attention import PagedCache, Rope, build_metadata

LAYER = 1
THRESHOLD = 100


class Row(NamedTuple):
    computed: int
    query_len: int
    prompt_len: int

    @property
    def is_prefilling(self):
        return self.computed < self.prompt_len


# Its fields hold what a departed request might have left.
PADDING = Row(computed=7, query_len=0, prompt_len=500)


@dataclasses.dataclass
class Case:
    rows: list[Row]
    num_tokens: int
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    rotary_dim: int | None = None
    page_size: int = 16
    dtype: str = "bfloat16"
    decode_query_len: int = 1
    shared_pages: int = 0  # the first two rows start with the same pages

    def __post_init__(self):
        rng = np.random.default_rng(0)
        half = (self.rotary_dim or self.head_dim) // 2
        short = (1000.0 ** -(np.arange(half) / half)).astype(np.float32)
        long = (short / rng.uniform(1.5, 4, half)).astype(np.float32)
        self.rope = Rope(tuple(short.tolist()), 1.1, tuple(long.tolist()), THRESHOLD)

        counts = [-(-(row.computed + row.query_len) // self.page_size) if row.query_len else 0 for row in self.rows]
        self.num_pages = sum(counts) + 2
        unused = iter(rng.permutation(self.num_pages))
        self.table_rows = rng.permutation(len(self.rows) + 1)[:-1]
        self.table = np.full((len(self.rows) + 1, max(counts) + 1), 10**6)
        for table_row, count in zip(self.table_rows, counts, strict=True):
            self.table[table_row, :count] = [next(unused) for _ in range(count)]
        if self.shared_pages:
            self.table[self.table_rows[1], : self.shared_pages] = self.table[self.table_rows[0], : self.shared_pages]

        self.pool = np.full((2, 2 * self.num_pages, self.kv_heads, self.page_size, self.head_dim), np.nan)
        self.qkv = np.full((self.num_tokens, self.heads + 2 * self.kv_heads, self.head_dim), np.nan)
        self.starts = np.cumsum([0] + [row.query_len for row in self.rows])
        self.qkv[: self.starts[-1]] = self.rounded(rng.normal(size=self.qkv[: self.starts[-1]].shape))
        for req, row in enumerate(self.rows):
            if row.query_len:
                where = self.slots(req, np.arange(row.computed))
                self.pool[where] = self.rounded(rng.normal(size=self.pool[where].shape))

    def rounded(self, array):
        return array.astype(jnp.dtype(self.dtype)).astype(np.float64)

    def slots(self, req, positions):
        """An index into the pool that gives [positions, 2, kv_heads, head_dim]."""
        pages = LAYER * self.num_pages + self.table[self.table_rows[req], positions // self.page_size]
        return slice(None), pages, slice(None), positions % self.page_size

    def tokens(self, prefilling):
        """[num_tokens] true on the tokens of the requests that are, or are not, prefilling."""
        mask = np.repeat([row.is_prefilling == prefilling for row in self.rows], np.diff(self.starts))
        return np.pad(mask, (0, self.num_tokens - len(mask)))

    def inputs(self):
        computed, query_lens, prompt_lens = jnp.asarray(self.rows, jnp.int32).T
        metadata = build_metadata(
            query_lens=query_lens,
            num_computed=computed,
            prompt_lens=prompt_lens,
            page_table=jnp.asarray(self.table, jnp.int32),
            table_rows=jnp.asarray(self.table_rows, jnp.int32),
            num_tokens=self.num_tokens,
            page_size=self.page_size,
            decode_query_len=self.decode_query_len,
            mixed=any(row.query_len and row.is_prefilling for row in self.rows),
        )
        keys, values = (jnp.asarray(part, self.dtype) for part in self.pool)
        return jnp.asarray(self.qkv, self.dtype), PagedCache(keys, values, num_layers=2), metadata, jnp.int32(LAYER)

    def expected(self):
        """The attention of the real tokens, and the pool after the step."""
        pool, results = self.pool.copy(), []
        for req, row in enumerate(self.rows):
            if not row.query_len:
                continue
            positions = row.computed + np.arange(row.query_len)
            qkv = self.qkv[self.starts[req] : self.starts[req + 1]]
            q, k, v = np.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
            q, k = (self.rounded(self.rotated(x, positions, row.prompt_len)) for x in (q, k))
            pool[self.slots(req, positions)] = np.stack([k, v], axis=1)

            context = np.repeat(pool[self.slots(req, np.arange(positions[-1] + 1))], self.heads // self.kv_heads, 2)
            scores = np.einsum("qhd,khd->hqk", q, context[:, 0]) / np.sqrt(self.head_dim)
            weights = np.exp(scores) * (np.arange(len(context)) <= positions[:, None])
            results.append(np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), context[:, 1]))
        return np.concatenate(results), pool

    def rotated(self, x, positions, prompt_len):
        frequencies = np.array(self.rope.long_frequencies if prompt_len > THRESHOLD else self.rope.frequencies)
        half = len(frequencies)
        turn = self.rope.scale * np.exp(1j * positions[:, None, None] * frequencies)
        pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
        return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half :]], axis=-1)


def decoding(seq_len, query_len=1, prompt_len=1):
    return Row(seq_len - query_len, query_len, prompt_len)


MIXED = [
    decoding(70),
    Row(0, 5, 5),
    Row(20, 1, 300),  # a one-token chunk of a long prompt, under the threshold
    PADDING,
    Row(30, 70, THRESHOLD),  # the longest short prompt, across two tiles of tokens
    decoding(140, prompt_len=THRESHOLD + 1),
    PADDING,
]

CASES = {
    "mixed": Case(MIXED, 96),
    "decode at tile and page edges": Case([*map(decoding, [2, 16, 17, 64, 65, 128, 129, 257]), PADDING], 9),
    "prefill at tile and page edges": Case([Row(0, 1, 1), Row(1, 63, 64), Row(190, 3, 193)], 192, heads=2),
    "drafts": Case([decoding(66, 3), decoding(9, 2), decoding(130, 4), PADDING], 16, decode_query_len=4),
    "shared pages": Case([decoding(40), Row(32, 9, 41)], 16, shared_pages=2),
    "head size 128, partly rotated": Case(MIXED[:4], 16, head_dim=128, rotary_dim=96, page_size=32),
    "pages of 64, float16": Case(MIXED[:4], 16, heads=4, kv_heads=4, page_size=64, dtype="float16"),
    "pages of 128": Case([decoding(200), Row(120, 10, 130)], 16, heads=7, kv_heads=1, page_size=128),
    "a group larger than a tile": Case([decoding(20), PADDING], 2, heads=72, kv_heads=1),
}
