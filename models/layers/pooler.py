"""From a sequence's hidden states to one vector: an embedding, or a classifier's probabilities."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from ...attention import AttentionMetadata

type PoolingMethod = Literal["cls", "mean", "last"]
type PoolerActivation = Literal["normalize", "softmax", "sigmoid", "identity"]

_MIN_NORM = 1e-12  # PyTorch's


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolerSpec:
    method: PoolingMethod
    activation: PoolerActivation = "normalize"
    num_labels: int | None = None  # None: it gives embeddings
    # The rest is for the host.
    use_activation: bool = True  # unless a request says otherwise
    max_seq_len: int | None = None  # the length that it was trained on; None: the model's positions
    lowercases: bool = False  # text, before it is tokenized
    padding_id: int | None = None  # a decoder's classifier reads the last token that isn't this one


def pool_states(method: PoolingMethod, hidden: jax.Array, metadata: AttentionMetadata) -> jax.Array:
    """From [tokens, hidden] to [reqs, hidden] in float32. Only "last" works on a prompt's final chunk alone."""
    starts = metadata.query_starts[:-1]
    ends = metadata.query_starts[1:]
    if method != "mean":
        tokens = starts if method == "cls" else ends - 1
        return jnp.take(hidden, tokens, axis=0, mode="clip").astype(jnp.float32)
    # A product, since a GPU's scatter adds in any order. Zero times NaN is NaN, so bad tokens are counted apart.
    tokens = jnp.arange(len(hidden))[None]
    is_own = (starts[:, None] <= tokens) & (tokens < ends[:, None])  # [reqs, tokens]
    is_finite = jnp.isfinite(hidden).all(axis=1)
    values = jnp.where(is_finite[:, None], hidden, 0).astype(jnp.float32)
    sums = jnp.matmul(is_own.astype(jnp.float32), values, precision=lax.Precision.HIGHEST)
    is_spoiled = (is_own & ~is_finite[None]).any(axis=1, keepdims=True)
    return jnp.where(is_spoiled, jnp.nan, sums / jnp.maximum(ends - starts, 1)[:, None])


def activate(activation: PoolerActivation, values: jax.Array) -> jax.Array:
    """[rows, size]"""
    match activation:
        case "normalize":
            return values / jnp.maximum(jnp.linalg.norm(values, axis=1, keepdims=True), _MIN_NORM)
        case "softmax":
            return jax.nn.softmax(values, axis=1)
        case "sigmoid":
            return jax.nn.sigmoid(values)
        case "identity":
            return values
