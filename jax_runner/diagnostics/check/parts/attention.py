"""Checks the attention kernels against the reference, and times them at Llama-3.1-8B's heads."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from ....attention import AttentionConfig, PagedCache, plan_attention, select_backend
from ....attention.kernels.trial import TOLERANCES
from ....attention.paged.backend import AttentionPlan, QueryBuffer, get_kernels
from ....attention.paged.config import configure
from ....attention.paged.fp8 import to_cache
from ....attention.paged.suite import CASES
from ....attention.paged.tiles import Tile
from ..worker import CheckTask, Result, Timer, task
from .batches import Batch, even_batches, padded_metadata, timed_heads, uneven_batches
from .comparisons import backends_or, compare_attention, large_offset
from .measuring import Draw, capability, compile_program, is_ampere_or_later, kernel_timer, seeded

_OTHER_TILES = {
    ("hopper", "decode"): [Tile(128, 64, 3), Tile(128, 128, 2), Tile(128, 64, 4)],
    ("hopper", "prefill"): [Tile(128, 64, 4), Tile(128, 64, 2), Tile(64, 128, 2)],
    ("portable", "decode"): [Tile(64, 64, 2), Tile(64, 32, 3), Tile(64, 32, 5)],
    ("portable", "prefill"): [Tile(64, 64, 2), Tile(128, 32, 2), Tile(64, 32, 3)],
}


def compare(backend: str, shard: int = 0, num_shards: int = 1) -> Iterator[CheckTask]:
    names = list(CASES) if capability() else ["shared pages"]
    if not capability() and backend == "xla":  # the quickest
        names.append("head size 96, FP8")
    return compare_attention([backend], {name: CASES[name] for name in names[shard::num_shards]})


def compare_in_a_large_pool() -> Iterator[CheckTask]:
    cases = {"": CASES["shared pages"], ", FP8": CASES["head size 96, FP8"]}
    return compare_attention(backends_or("xla"), cases, "{backend}, past element {offset}{case}", large_offset())


def time_backend(backend: str) -> Iterator[CheckTask]:
    config = configure(timed_heads(capability()), backend, capability())
    with_fp8_cache = even_batches(capability())[: 2 if capability() else 1]  # a decode, and a prefill on a GPU
    for batch in even_batches(capability()) + uneven_batches(capability()):
        name = f"{backend}, {batch}"
        yield task(name, _time_kernels, config, batch, {"case": batch.case})
        if batch in with_fp8_cache:
            in_fp8 = dataclasses.replace(config, kv_cache_dtype="fp8")
            yield task(f"{name}, FP8 cache", _time_kernels, in_fp8, batch, {"baseline": name})


def time_dense() -> Iterator[CheckTask]:
    """Times JAX's own attention on a contiguous cache, which is easier work than a paged one."""
    has_cudnn = is_ampere_or_later()
    implementation: Literal["cudnn", "xla"] = "cudnn" if has_cudnn else "xla"
    for batch in even_batches(capability()) if has_cudnn or not capability() else []:
        yield task(f"dense {implementation}, {batch}", _time_dense, implementation, batch)


def try_tiles(kind: str) -> Iterator[CheckTask]:
    """Times the tiles for "decode" or for "prefill", on the backend that "auto" takes."""
    config = select_backend(timed_heads(capability()), "auto" if capability() else "portable")
    if config.backend == "xla":
        return
    batch = next(batch for batch in even_batches(capability()) if batch.kind == kind)
    default = getattr(config.chosen_tiles, kind)
    others = [tile for tile in _OTHER_TILES[config.kernels, kind] if tile != default]
    expected = functools.cache(_one_layer(config, batch))
    for tile in [default, *others[: None if capability() else 1]]:
        tiled = dataclasses.replace(config, tiles=config.chosen_tiles._replace(**{kind: tile}))
        attempt = functools.partial(_try_tile, tiled, batch, expected, tile == default)
        yield CheckTask(f"{config.kernels}, {batch}, {tile}", attempt if tile == default else _if_it_fits(attempt))


def _if_it_fits(function: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps a task so that a tile with too much shared memory is skipped, whether it fails to compile or to launch."""

    def guarded() -> Any:
        try:
            outcome = function()
        except Exception as error:
            if "shared" not in str(error).lower():
                raise
            return {"skipped": str(error)}
        return _if_it_fits(outcome) if callable(outcome) else outcome

    return guarded


def _try_tile(config: AttentionConfig, batch: Batch, expected: Callable[[], jax.Array], is_default: bool) -> Timer:
    timer = _time_kernels(config, batch, {"is_default": is_default})
    found = _one_layer(config, batch)
    error = {"error": "its results differ from the default tile's"}
    return lambda: timer() | ({} if _rows_agree(found(), expected(), TOLERANCES[config.dtype]) else error)


def _one_layer(config: AttentionConfig, batch: Batch) -> Callable[[], jax.Array]:
    program, draw = _attention(config, batch._replace(num_layers=1))
    compiled = compile_program(program, draw)
    return lambda: compiled(*draw())


@jax.jit
def _rows_agree(found: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    """Compares row by row, since a long context averages its values to nearly nothing."""
    errors = jnp.abs(found.astype(jnp.float32) - expected).max(axis=-1)
    return (errors <= tolerance * jnp.abs(expected).max(axis=-1)).all()


def _attention(config: AttentionConfig, batch: Batch) -> tuple[Any, Draw]:
    """Returns a program of the kernels that the batch's bucket launches, and a function that makes its arguments."""
    plan = plan_attention(config, padded_metadata(batch, capability()))
    pool = batch.num_layers * batch.num_pages(config.page_size), config.num_kv_heads, config.page_size, config.head_dim

    def draw() -> tuple[Any, ...]:
        keys, values = (jax.jit(to_cache, static_argnums=0)(config, seeded(seed, *pool)) for seed in (1, 2))
        queries = seeded(0, plan.metadata.num_tokens, config.num_heads, config.head_dim)
        return queries, PagedCache(keys, values, batch.num_layers), plan

    return jax.jit(functools.partial(_run_layers, config)), draw


def _run_layers(config: AttentionConfig, queries: jax.Array, cache: PagedCache, plan: AttentionPlan) -> jax.Array:
    """Runs attention for all layers. Each layer's results are the next one's queries."""
    kernels = get_kernels(config)

    @jax.jit  # so that all layers share one lowering
    def attend(buffer: QueryBuffer, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array) -> QueryBuffer:
        if plan.metadata.mixed:
            buffer = kernels.prefill(config, buffer, cache, plan, first_page)
        return kernels.decode(config, buffer, cache, plan, first_page)

    buffer = QueryBuffer(queries, None)
    for layer in range(cache.num_layers):
        buffer = attend(buffer, cache, plan, cache.first_page(layer))
    return buffer.data


def _time_kernels(config: AttentionConfig, batch: Batch, labels: Result) -> Timer:
    metadata = padded_metadata(batch, capability())
    labels = {"num_attn_tokens": metadata.num_tokens, "num_padded_reqs": metadata.num_reqs} | labels
    program, draw = _attention(config, batch)
    num_rows = sum(batch.query_lens)
    return kernel_timer(program, draw, batch.num_layers, **_work(config, batch), sampled_rows=num_rows, **labels)


def _time_dense(implementation: Literal["cudnn", "xla"], batch: Batch) -> Timer:
    config = timed_heads(capability())
    is_causal = batch.kind == "prefill"

    @jax.jit
    def run_layers(queries: jax.Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for layer in layers:
            queries = jax.nn.dot_product_attention(queries, *layer, is_causal=is_causal, implementation=implementation)
        return queries

    def draw() -> tuple[Any, ...]:
        num_reqs = len(batch.seq_lens)
        shape = num_reqs, batch.seq_lens[0], config.num_kv_heads, config.head_dim
        layers = [(seeded(1, *shape), seeded(2, *shape)) for _ in range(batch.num_layers)]
        return seeded(0, num_reqs, batch.query_lens[0], config.num_heads, config.head_dim), layers

    peer = f"dense {implementation}"
    return kernel_timer(run_layers, draw, batch.num_layers, **_work(config, batch), case=batch.case, peer=peer)


def _work(config: AttentionConfig, batch: Batch) -> dict[str, Any]:
    """Returns one layer's bytes or FLOPs, without padding. A mixed batch has neither, since both bound it."""
    if batch.kind == "decode":
        token_bytes = 2 * config.num_kv_heads * config.head_dim * jnp.dtype(config.cache_dtype).itemsize
        return {"num_bytes": sum(batch.contexts) * token_bytes}
    if batch.kind == "prefill":  # two products, of two operations per term, over the causal half
        return {"flops": 2 * batch.prompt_len**2 * config.num_heads * config.head_dim}
    return {}
