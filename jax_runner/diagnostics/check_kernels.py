"""Checks the attention kernels against the reference, and times them at Llama-3.1-8B's heads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..attention import AttentionConfig, PagedCache, build_metadata, plan_attention, select_backend
from ..attention.backend import BACKENDS, Plan, Rows, get_backend
from ..attention.samples import TOLERANCES, disagreement
from ..attention.selection import configure, objection_to
from ..attention.tiles import Tile, Tiles
from .check import Result
from .measuring import attempt, capability, seconds_per_call, share
from .reference import dense_attention
from .suite import CASES, HUGE_POOL, Case

_OTHER_TILES = {
    ("mosaic", "decode"): [Tile(128, 64, 3), Tile(128, 128, 2), Tile(128, 64, 4)],
    ("mosaic", "prefill"): [Tile(128, 64, 4), Tile(128, 64, 2), Tile(64, 128, 2)],
    ("triton", "decode"): [Tile(128, 32, 4), Tile(128, 64, 2), Tile(128, 128, 2)],
    ("triton", "prefill"): [Tile(64, 64, 2), Tile(128, 32, 4, warps=8), Tile(128, 64, 2, warps=8)],
}


class Workload(NamedTuple):
    kernel: str
    num_reqs: int
    context: int
    num_layers: int  # a program runs this many, each on its own pages, so that none is found in the L2 cache

    @property
    def query_len(self) -> int:
        return self.context if self.kernel == "prefill" else 1

    def __str__(self) -> str:
        return f"{self.kernel} of {self.num_reqs} x {self.context}"


def compare(backend: str) -> Iterator[Result]:
    for name in CASES if capability() else ["shared pages"]:
        yield attempt(f"{backend}, {name}", _compare, backend, CASES[name], 0)


def compare_in_a_large_pool(_: Result) -> Iterator[Result]:
    case, elements = CASES["shared pages"], HUGE_POOL if capability() else 1
    for backend in BACKENDS if capability() else ["xla"]:
        if not objection_to(case.config, backend, capability()):
            yield attempt(f"{backend}, past element {elements}", _compare, backend, case, elements)


def time_backends(card: Result) -> Iterator[Result]:
    for workload in _workloads():
        for config in _timed_configs():
            yield attempt(f"{config.backend}, {workload}", _time_kernel, config, workload, card)
    # Its cache is contiguous, which is easier than pages.
    baseline: Literal["cudnn", "xla"] = "cudnn" if capability() else "xla"
    for workload in _workloads():
        yield attempt(f"dense {baseline}, {workload}", _time_dense, baseline, workload, card)


def try_tiles(card: Result) -> Iterator[Result]:
    """For the backend that "auto" takes. Another tile that this GPU has no room for is not a failure."""
    config = select_backend(_shape(), "auto" if capability() else "triton")
    for workload in _workloads()[: 0 if config.backend == "xla" else 2]:
        one_layer, default = workload._replace(num_layers=1), getattr(config.chosen_tiles, workload.kernel)
        others = [tile for tile in _OTHER_TILES[config.backend, workload.kernel] if tile != default]
        expected = _attend(config, one_layer)()
        for tile in [default, *others[: None if capability() else 1]]:
            tiled = dataclasses.replace(config, tiles=Tiles(tile, tile))
            result = attempt(f"{config.backend}, {workload}, {tile}", _time_kernel, tiled, workload, card)
            if "ms" in result:
                result |= attempt(result["name"], _compare_tiles, tiled, one_layer, expected)
            elif tile != default and "shared" in result["error"].lower():
                result["skipped"] = result.pop("error")
            yield result | {"is_default": tile == default}


def _compare_tiles(config: AttentionConfig, workload: Workload, expected: jax.Array) -> Result:
    """Row by row, since a long context averages its values to nearly nothing."""
    errors = jnp.abs(_attend(config, workload)().astype(jnp.float32) - expected).max(axis=-1)
    agrees = (errors <= TOLERANCES[config.dtype] * jnp.abs(expected).max(axis=-1)).all()
    return {} if agrees else {"error": "its results differ from the default tile's"}


def _compare(backend: str, case: Case, least_elements: int) -> Result:
    sample = case.sample()
    found = sample.run(case.config_for(backend, capability()), least_elements=least_elements)
    return {"error": disagreement(found, dense_attention(sample), case.config.dtype)}


def _workloads() -> list[Workload]:
    if capability():
        return [Workload("decode", 32, 4096, 8), Workload("prefill", 1, 8192, 2), Workload("decode", 1, 32768, 16)]
    return [Workload("decode", 2, 64, 2), Workload("prefill", 1, 32, 1)]


def _shape() -> AttentionConfig:
    heads, kv_heads = (32, 8) if capability() else (2, 1)
    return AttentionConfig(num_heads=heads, num_kv_heads=kv_heads, head_dim=128)


def _timed_configs() -> list[AttentionConfig]:
    names = ("mosaic", "triton") if capability() else ("triton",)  # the quicker to interpret
    return [configure(_shape(), name, capability()) for name in names if not objection_to(_shape(), name, capability())]


def _random(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def _attend(config: AttentionConfig, workload: Workload) -> functools.partial[jax.Array]:
    """One kernel alone, on shuffled pages. Each layer's results are the next one's queries."""
    reqs, num_pages = workload.num_reqs, workload.num_reqs * workload.context // config.page_size
    metadata = build_metadata(
        query_lens=[workload.query_len] * reqs,
        num_computed=[workload.context - workload.query_len] * reqs,
        prompt_lens=[1] * reqs if workload.kernel == "decode" else [workload.context],
        page_table=np.random.default_rng(0).permutation(num_pages).reshape(reqs, -1),
        num_tokens=reqs * workload.query_len,
        page_size=config.page_size,
        mixed=workload.kernel == "prefill",
    )
    pool = workload.num_layers * num_pages, config.num_kv_heads, config.page_size, config.head_dim
    cache = PagedCache(_random(1, *pool), _random(2, *pool), workload.num_layers)
    queries = _random(0, metadata.num_tokens, config.num_heads, config.head_dim)
    return functools.partial(_run_layers, config, workload.kernel, queries, cache, plan_attention(config, metadata))


@functools.partial(jax.jit, static_argnames=("config", "kernel"))
def _run_layers(config: AttentionConfig, kernel: str, queries: jax.Array, cache: PagedCache, plan: Plan) -> jax.Array:
    rows, attend = Rows(queries, None), jax.jit(functools.partial(getattr(get_backend(config.backend), kernel), config))
    for layer in range(cache.num_layers):
        rows = attend(rows, cache, plan, cache.first_page(layer))
    return rows.values


def _time_kernel(config: AttentionConfig, workload: Workload, card: Result) -> Result:
    return _rates(seconds_per_call(_attend(config, workload)), workload, card)


def _time_dense(implementation: Literal["cudnn", "xla"], workload: Workload, card: Result) -> Result:
    config, is_causal = _shape(), workload.kernel == "prefill"

    @jax.jit
    def run_layers(queries: jax.Array, layers: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
        for layer in layers:
            queries = jax.nn.dot_product_attention(queries, *layer, is_causal=is_causal, implementation=implementation)
        return queries

    shape = workload.num_reqs, workload.context, config.num_kv_heads, config.head_dim
    layers = [(_random(1, *shape), _random(2, *shape)) for _ in range(workload.num_layers)]
    queries = _random(0, workload.num_reqs, workload.query_len, config.num_heads, config.head_dim)
    return _rates(seconds_per_call(run_layers, queries, layers), workload, card)


def _rates(program_seconds: float, workload: Workload, card: Result) -> Result:
    config, seconds = _shape(), program_seconds / workload.num_layers
    if workload.kernel == "decode":
        rate = workload.num_reqs * workload.context * config.num_kv_heads * config.head_dim * 4 / seconds / 1e9
        return {"ms": 1e3 * seconds, "gb_per_s": rate, "share_of_copy": share(rate, card, "copy_gb_per_s")}
    # Two products, of two operations per term, over the causal half.
    rate = 2 * workload.context**2 * config.num_heads * config.head_dim / seconds / 1e12
    return {"ms": 1e3 * seconds, "tflop_per_s": rate, "share_of_matmul": share(rate, card, "matmul_tflop_per_s")}
