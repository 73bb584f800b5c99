"""Checks the attention kernels against the reference, and times them at Llama-3.1-8B's heads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp

from ..attention import AttentionConfig, PagedCache, plan_attention, select_backend
from ..attention.paged.backend import BACKENDS, AttentionPlan, QueryBuffer, get_backend
from ..attention.paged.fp8 import to_cache
from ..attention.paged.samples import TOLERANCES, disagreement
from ..attention.paged.selection import configure, objection_to
from ..attention.paged.tiles import Tile
from .check import Result
from .check_batches import Batch, even_batches, padded_metadata, uneven_batches
from .measuring import attempt, capability, seconds_per_call, share
from .reference import dense_attention
from .suite import CASES, HUGE_POOL, Case

_OTHER_TILES = {
    ("mosaic", "decode"): [Tile(128, 64, 3), Tile(128, 128, 2), Tile(128, 64, 4)],
    ("mosaic", "prefill"): [Tile(128, 64, 4), Tile(128, 64, 2), Tile(64, 128, 2)],
    ("triton", "decode"): [Tile(128, 32, 4), Tile(128, 64, 2), Tile(128, 128, 2)],
    ("triton", "prefill"): [Tile(64, 64, 2), Tile(128, 32, 4, warps=8), Tile(128, 64, 2, warps=8)],
}


def compare(backend: str, shard: int = 0, num_shards: int = 1) -> Iterator[Result]:
    names = list(CASES) if capability() else ["shared pages"]
    if not capability() and backend == "xla":  # the quickest
        names.append("head size 96, FP8")
    for name in names[shard::num_shards]:
        yield attempt(f"{backend}, {name}", _compare, backend, CASES[name], 0)


def compare_in_a_large_pool(_: Result) -> Iterator[Result]:
    elements = HUGE_POOL if capability() else 1
    for suffix, case in (("", CASES["shared pages"]), (", FP8", CASES["head size 96, FP8"])):
        for backend in BACKENDS if capability() else ["xla"]:
            if not objection_to(case.config, backend, capability()):
                yield attempt(f"{backend}, past element {elements}{suffix}", _compare, backend, case, elements)


def time_backends(card: Result) -> Iterator[Result]:
    with_fp8_cache = even_batches(capability())[: 2 if capability() else 1]  # a decode, and a prefill on a GPU
    for config in _timed_configs():
        for batch in even_batches(capability()) + uneven_batches(capability()):
            result = attempt(f"{config.backend}, {batch}", _time_kernels, config, batch, card)
            yield result
            if batch in with_fp8_cache:
                yield _time_fp8_cache(config, batch, card, result)
    # Its cache is contiguous, which is easier than pages.
    baseline: Literal["cudnn", "xla"] = "cudnn" if capability() else "xla"
    for batch in even_batches(capability()):
        yield attempt(f"dense {baseline}, {batch}", _time_dense, baseline, batch, card)


def try_tiles(card: Result) -> Iterator[Result]:
    """For the backend that "auto" takes. Another tile that this GPU has no room for is not a failure."""
    config = select_backend(_shape(), "auto" if capability() else "triton")
    if config.backend == "xla":
        return
    for batch in even_batches(capability())[:2]:
        one_layer = batch._replace(num_layers=1)
        default = getattr(config.chosen_tiles, batch.kind)
        others = [tile for tile in _OTHER_TILES[config.backend, batch.kind] if tile != default]
        expected = _attend(config, one_layer)()
        for tile in [default, *others[: None if capability() else 1]]:
            tiled = dataclasses.replace(config, tiles=config.chosen_tiles._replace(**{batch.kind: tile}))
            result = attempt(f"{config.backend}, {batch}, {tile}", _time_kernels, tiled, batch, card)
            if "ms" in result:
                result |= attempt(result["name"], _compare_tiles, tiled, one_layer, expected)
            elif tile != default and "shared" in result["error"].lower():
                result["skipped"] = result.pop("error")
            yield result | {"is_default": tile == default}


def _time_fp8_cache(config: AttentionConfig, batch: Batch, card: Result, in_16_bits: Result) -> Result:
    config = dataclasses.replace(config, kv_cache_dtype="fp8")
    result = attempt(f"{in_16_bits['name']}, FP8 cache", _time_kernels, config, batch, card)
    if "ms" in result and "ms" in in_16_bits:
        result["speedup_over_bf16"] = in_16_bits["ms"] / result["ms"]
    return result


def _compare_tiles(config: AttentionConfig, batch: Batch, expected: jax.Array) -> Result:
    """Row by row, since a long context averages its values to nearly nothing."""
    errors = jnp.abs(_attend(config, batch)().astype(jnp.float32) - expected).max(axis=-1)
    agrees = (errors <= TOLERANCES[config.dtype] * jnp.abs(expected).max(axis=-1)).all()
    return {} if agrees else {"error": "its results differ from the default tile's"}


def _compare(backend: str, case: Case, least_elements: int) -> Result:
    sample = case.sample()
    found = sample.run(case.config_for(backend, capability()), least_elements=least_elements)
    return {"error": disagreement(found, dense_attention(sample), case.config.dtype)}


def _shape() -> AttentionConfig:
    heads, kv_heads = (32, 8) if capability() else (2, 1)
    return AttentionConfig(num_heads=heads, num_kv_heads=kv_heads, head_dim=128)


def _timed_configs() -> list[AttentionConfig]:
    names = ("mosaic", "triton") if capability() else ("triton",)  # the quicker to interpret
    return [configure(_shape(), name, capability()) for name in names if not objection_to(_shape(), name, capability())]


def _random(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


@functools.partial(jax.jit, static_argnames=("config", "shape"))
def _random_pool(config: AttentionConfig, seed: int, shape: tuple[int, ...]) -> jax.Array:
    return to_cache(config, _random(seed, *shape))


def _attend(config: AttentionConfig, batch: Batch) -> functools.partial[jax.Array]:
    """The attention kernels that its bucket launches, alone. Each layer's results are the next one's queries."""
    metadata = padded_metadata(batch, capability())
    pool = batch.num_layers * batch.num_pages(config.page_size), config.num_kv_heads, config.page_size, config.head_dim
    cache = PagedCache(_random_pool(config, 1, pool), _random_pool(config, 2, pool), batch.num_layers)
    queries = _random(0, metadata.num_tokens, config.num_heads, config.head_dim)
    return functools.partial(_run_layers, config, queries, cache, plan_attention(config, metadata))


@functools.partial(jax.jit, static_argnames="config")
def _run_layers(config: AttentionConfig, queries: jax.Array, cache: PagedCache, plan: AttentionPlan) -> jax.Array:
    backend = get_backend(config.backend)

    @jax.jit  # so that all layers share one lowering
    def attend(buffer: QueryBuffer, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array) -> QueryBuffer:
        if plan.metadata.mixed:
            buffer = backend.prefill(config, buffer, cache, plan, first_page)
        return backend.decode(config, buffer, cache, plan, first_page)

    buffer = QueryBuffer(queries, None)
    for layer in range(cache.num_layers):
        buffer = attend(buffer, cache, plan, cache.first_page(layer))
    return buffer.data


def _time_kernels(config: AttentionConfig, batch: Batch, card: Result) -> Result:
    metadata = padded_metadata(batch, capability())
    padding = {"num_attn_tokens": metadata.num_tokens, "num_padded_reqs": metadata.num_reqs}
    return _rates(seconds_per_call(_attend(config, batch)), config, batch, card) | padding


def _time_dense(implementation: Literal["cudnn", "xla"], batch: Batch, card: Result) -> Result:
    config = _shape()
    is_causal = batch.kind == "prefill"

    @jax.jit
    def run_layers(queries: jax.Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for layer in layers:
            queries = jax.nn.dot_product_attention(queries, *layer, is_causal=is_causal, implementation=implementation)
        return queries

    num_reqs = len(batch.seq_lens)
    shape = num_reqs, batch.seq_lens[0], config.num_kv_heads, config.head_dim
    layers = [(_random(1, *shape), _random(2, *shape)) for _ in range(batch.num_layers)]
    queries = _random(0, num_reqs, batch.query_lens[0], config.num_heads, config.head_dim)
    return _rates(seconds_per_call(run_layers, queries, layers), config, batch, card)


def _rates(program_seconds: float, config: AttentionConfig, batch: Batch, card: Result) -> Result:
    """Of one layer, counting real work only. A mixed batch has no one ceiling to be held against."""
    seconds = program_seconds / batch.num_layers
    if batch.kind == "mixed":
        return {"ms": 1e3 * seconds}
    if batch.kind == "decode":
        token_bytes = 2 * config.num_kv_heads * config.head_dim * jnp.dtype(config.cache_dtype).itemsize
        rate = sum(batch.contexts) * token_bytes / seconds / 1e9
        return {"ms": 1e3 * seconds, "gb_per_s": rate, "share_of_copy": share(rate, card, "copy_gb_per_s")}
    # Two products, of two operations per term, over the causal half.
    rate = 2 * batch.prompt_len**2 * config.num_heads * config.head_dim / seconds / 1e12
    return {"ms": 1e3 * seconds, "tflop_per_s": rate, "share_of_matmul": share(rate, card, "matmul_tflop_per_s")}
