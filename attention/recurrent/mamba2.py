"""Mamba-2's convolution and state-space scan over a ragged batch, with state kept per request slot.

A request's slot is its entry in the metadata's `table_rows`. Nothing ever clears a slot: a request with no computed
tokens ignores what it finds there.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax

from ..metadata import AttentionMetadata
from ..ragged import expand_counts

_CHUNK_LEN = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    num_heads: int
    head_dim: int
    state_size: int
    num_groups: int  # of heads, which share B and C
    conv_len: int
    dtype: str

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.state_size

    @property
    def conv_state_shape(self) -> tuple[int, ...]:
        """A request's last inputs."""
        return self.conv_len - 1, self.conv_channels

    @property
    def ssm_state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.head_dim, self.state_size


class ScanInputs(NamedTuple):
    """In float32. A token does `state = exp(log_decay) * state + outer(values, keys)`, and gives `state @ queries`."""

    values: jax.Array  # [tokens, heads, head_dim] x times the time step
    log_decay: jax.Array  # [tokens, heads] A times the time step
    keys: jax.Array  # [tokens, groups, state_size] B
    queries: jax.Array  # [tokens, groups, state_size] C


@functools.partial(jax.jit, donate_argnames="pool")
def convolve(
    inputs: jax.Array,  # [tokens, channels]
    taps: jax.Array,  # [conv_len, channels] oldest first
    pool: jax.Array,  # [layers * slots, *conv_state_shape]
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # the layer's offset on slots
) -> tuple[jax.Array, jax.Array]:
    """A causal convolution per channel, in float32, and the new pool."""
    query_lens = jnp.diff(metadata.query_starts)
    kept = len(taps) - 1
    rows = first_row + metadata.table_rows
    history = _recall(pool, rows, metadata.seq_lens > query_lens).reshape(-1, inputs.shape[1])
    known = jnp.concatenate([history, inputs])

    def before(reqs: jax.Array, ends: jax.Array, distance: int) -> jax.Array:
        """The input that lies this far before each request's `ends`th token of the step."""
        index = ends - distance
        return known.at[index + jnp.where(index < 0, (reqs + 1) * kept, len(history) + starts[reqs])].get(mode="clip")

    starts = metadata.query_starts
    reqs = jnp.arange(metadata.num_reqs)
    token_reqs = _token_reqs(metadata, len(inputs))
    within = jnp.arange(len(inputs)) - starts[token_reqs]
    terms = [before(token_reqs, within, kept - age) * tap[None] for age, tap in enumerate(taps.astype(jnp.float32))]
    newest = jnp.stack([before(reqs, query_lens, kept - age) for age in range(kept)], axis=1)
    return _store(pool, rows, query_lens > 0, newest, functools.reduce(jnp.add, terms))


@functools.partial(jax.jit, static_argnames=("config", "max_prefills"), donate_argnames="pool")
def scan(
    config: Mamba2Config,
    inputs: ScanInputs,
    pool: jax.Array,  # [layers * slots, *ssm_state_shape] float32
    metadata: AttentionMetadata,
    first_row: jax.Array | int,
    max_prefills: int,  # how many requests may be prefilling: each costs a chunk, whether it is there or not
) -> tuple[jax.Array, jax.Array]:
    """[tokens, heads, head_dim] in float32, and the new pool. A request that is not prefilling has one token."""
    token_reqs = _token_reqs(metadata, len(inputs.values))
    decoded, pool = _step(config, inputs, pool, metadata, first_row)
    if not metadata.mixed:
        return decoded[token_reqs], pool
    prefilled, pool = _scan_chunks(config, inputs, pool, metadata, first_row, max_prefills)
    return jnp.where(metadata.is_prefilling[token_reqs, None, None], prefilled, decoded[token_reqs]), pool


def _step(
    config: Mamba2Config, inputs: ScanInputs, pool: jax.Array, metadata: AttentionMetadata, first_row: Any
) -> tuple[jax.Array, jax.Array]:
    """[reqs, heads, head_dim] for the decoding requests."""
    values, log_decay, keys, queries = (field.at[metadata.query_starts[:-1]].get(mode="clip") for field in inputs)
    keys, queries = (_by_head(config, field)[:, :, None] for field in (keys, queries))
    is_decoding = (metadata.seq_lens > 0) & ~metadata.is_prefilling
    rows = first_row + metadata.table_rows
    state = _recall(pool, rows, is_decoding) * jnp.exp(log_decay)[..., None, None] + values[..., None] * keys
    return _store(pool, rows, is_decoding, state, (state * queries).sum(axis=-1))


def _scan_chunks(
    config: Mamba2Config,
    inputs: ScanInputs,
    pool: jax.Array,
    metadata: AttentionMetadata,
    first_row: Any,
    max_prefills: int,
) -> tuple[jax.Array, jax.Array]:
    """[tokens, heads, head_dim] for the prefilling requests, each of which is cut into chunks of its own.

    Within a chunk, the recurrence is a masked product like attention's. States pass between chunks by a parallel scan.
    """
    num_tokens = len(inputs.values)
    query_lens = jnp.diff(metadata.query_starts)
    length = min(_CHUNK_LEN, num_tokens)
    prefills = min(max_prefills, metadata.num_reqs, num_tokens)
    counts = jnp.where(metadata.is_prefilling, -(-query_lens // length), 0)
    reqs, index = expand_counts(counts, prefills + (num_tokens - prefills) // length)
    is_used = index < counts[reqs]
    rows = first_row + metadata.table_rows[reqs]
    within = (index * length)[:, None] + jnp.arange(length)[None]
    is_real = is_used[:, None] & (within < query_lens[reqs, None])
    tokens = jnp.where(is_real, metadata.query_starts[reqs, None] + within, num_tokens)
    # A token of zeros leaves the state as it is.
    values, log_decay, keys, queries = (field.at[tokens].get(mode="fill", fill_value=0) for field in inputs)

    # c: chunk, t and s: token, g: group, h: head in the group, d: head_dim, n: state_size
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST if config.dtype == "float32" else None)
    values = rearrange(values, "c t (g h) d -> c g h t d", g=config.num_groups)
    decayed = jnp.cumsum(log_decay, axis=1)  # since the chunk's start
    decayed = rearrange(decayed, "c t (g h) -> c g h t", g=config.num_groups)
    is_causal = jnp.tri(length, dtype=bool)[None, None, None]
    spans = jnp.where(is_causal, decayed[..., None] - decayed[..., None, :], -jnp.inf)
    weights = einsum("ctgn,csgn->cgts", queries, keys)[:, :, None] * jnp.exp(spans)
    added = einsum("cghsd,csgn->cghdn", values * jnp.exp(decayed[..., -1:] - decayed)[..., None], keys)

    is_first = (index == 0)[:, None, None, None, None]
    decay = jnp.exp(decayed[..., -1:, None])
    carried = _recall(pool, rows, is_used & (index == 0) & (metadata.seq_lens > query_lens)[reqs]).reshape(added.shape)
    _, after = lax.associative_scan(_join, (jnp.where(is_first, 0, decay), added + decay * carried))
    before = jnp.where(is_first, carried, jnp.roll(after, 1, axis=0))
    outputs = einsum("cghts,cghsd->cghtd", weights, values)
    outputs += einsum("ctgn,cghdn->cghtd", queries, before) * jnp.exp(decayed)[..., None]

    token_reqs = _token_reqs(metadata, num_tokens)
    places = (jnp.cumsum(counts) - counts)[token_reqs] * length + jnp.arange(num_tokens)
    outputs = rearrange(outputs, "c g h t d -> (c t) (g h) d")
    outputs = outputs.at[places - metadata.query_starts[token_reqs]].get(mode="clip")
    is_last = index == counts[reqs] - 1
    return _store(pool, rows, is_last, rearrange(after, "c g h d n -> c (g h) d n"), outputs)


def _join(earlier: tuple[jax.Array, jax.Array], later: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two runs of chunks, each as its decay and the state after it. A decay of 0 parts requests, even from a NaN."""
    is_parted = later[0] == 0
    decay, state = (jnp.where(is_parted, 0, later[0] * field) for field in earlier)
    return decay, state + later[1]


def _recall(pool: jax.Array, rows: jax.Array, has_state: jax.Array) -> jax.Array:
    return pool.at[jnp.where(has_state, rows, len(pool))].get(mode="fill", fill_value=0)


def _store(
    pool: jax.Array, rows: jax.Array, is_kept: jax.Array, states: jax.Array, outputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # Were the outputs free to read the old pool after the write, XLA would copy it.
    pool, states, outputs = lax.optimization_barrier((pool, states, outputs))
    return outputs, pool.at[jnp.where(is_kept, rows, len(pool))].set(states, mode="drop")


def _by_head(config: Mamba2Config, by_group: jax.Array) -> jax.Array:
    return jnp.repeat(by_group, config.num_heads // config.num_groups, axis=1)


def _token_reqs(metadata: AttentionMetadata, num_tokens: int) -> jax.Array:
    """Dense layers may have more rows than attention covers."""
    return jnp.pad(metadata.token_reqs, (0, num_tokens - metadata.num_tokens))
