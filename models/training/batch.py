"""Rows of tokens as a trainer gives them, and the sequences in them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..config import ModelConfig


class TrainingBatch(NamedTuple):
    ids: Any  # [rows, length], padded on the right with anything
    lengths: Any  # [rows]
    segment_ids: Any | None  # [rows, length]; None: a row is one sequence
    routed_experts: Any | None  # [rows, length or length - 1, layers, k]; None: the routers choose


class Sequences(NamedTuple):
    """Each token's place in its sequence, in arrays of [rows, length].

    Padding continues its row's last sequence, so causality hides it from real tokens.
    """

    positions: jax.Array
    sequence_lens: jax.Array  # of each token's own sequence, without padding
    is_real: jax.Array


def find_sequences(batch: TrainingBatch) -> Sequences:
    index = lax.broadcasted_iota(jnp.int32, batch.ids.shape, 1)
    lengths = jnp.broadcast_to(batch.lengths.astype(jnp.int32)[:, None], index.shape)
    is_real = index < lengths
    if batch.segment_ids is None:
        return Sequences(index, lengths, is_real)
    differs = batch.segment_ids[:, 1:] != batch.segment_ids[:, :-1]
    is_first = jnp.pad(differs, [(0, 0), (1, 0)]) & is_real
    is_last = jnp.pad(differs, [(0, 0), (0, 1)]) & is_real
    starts = lax.cummax(jnp.where(is_first, index, 0), axis=1)
    ends = lax.cummin(jnp.where(is_last, index + 1, lengths), axis=1, reverse=True)
    return Sequences(index - starts, ends - starts, is_real)


def read_batch(config: ModelConfig, ids: Any, lengths: Any, segment_ids: Any, routed_experts: Any) -> TrainingBatch:
    """Checks a trainer's shapes and types, and the values that are still on the host, where that costs nothing."""
    if config.encoder is not None or not config.generates:
        kind = "has an encoder" if config.generates else "only pools"
        raise ValueError(f"only a language model can be called on ids, and this {config.architecture} {kind}")
    ids = _integers("ids", ids)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"ids must be [batch, length], with at least one token, not {list(ids.shape)}")
    num_rows, length = ids.shape
    lengths = _integers("lengths", [length] * num_rows if lengths is None else lengths)
    if lengths.shape != (num_rows,):
        raise ValueError(f"lengths must have one entry for each of the {num_rows} rows, not shape {lengths.shape}")
    if segment_ids is not None:
        segment_ids = _integers("segment_ids", segment_ids)
        if segment_ids.shape != ids.shape:
            raise ValueError(f"segment_ids must have the shape of ids, {ids.shape}, not {segment_ids.shape}")
    elif length > (config.max_positions or length):
        raise ValueError(f"ids has length {length}, above this model's {config.max_positions} positions")
    if routed_experts is not None:
        routed_experts = _integers("routed_experts", routed_experts)
        _check_routing(config, routed_experts, ids.shape)
    batch = TrainingBatch(ids, lengths, segment_ids, routed_experts)
    if isinstance(lengths, np.ndarray):
        _check_values(config, batch)
    return batch


def _check_routing(config: ModelConfig, routed_experts: Any, shape: tuple[int, int]) -> None:
    if not (routers := config.routers):
        raise ValueError("routed_experts needs a model with experts")
    num_rows, length = shape
    per_token = len(config.layers), max(router.top_k for router in routers)
    if routed_experts.shape not in ((num_rows, length, *per_token), (num_rows, length - 1, *per_token)):
        raise ValueError(
            f"routed_experts must have shape {(num_rows, length, *per_token)}, or one token fewer, "
            f"not {routed_experts.shape}"
        )


def _check_values(config: ModelConfig, batch: TrainingBatch) -> None:
    ids, lengths, segment_ids, routed_experts = batch
    length = ids.shape[1]
    if lengths.min() < 0 or lengths.max() > length:
        raise ValueError(f"lengths must be between 0 and {length}, not {lengths.tolist()!r:.80}")
    is_real = np.arange(length) < lengths[:, None]
    if isinstance(ids, np.ndarray) and (outside := ids[is_real & ((ids < 0) | (ids >= config.vocab_size))]).size:
        raise ValueError(f"ids has the id {outside[0]}; the vocabulary's ids are 0 to {config.vocab_size - 1}")
    if isinstance(segment_ids, np.ndarray) and config.max_positions is not None:
        for row, (segments, real_len) in enumerate(zip(segment_ids, lengths, strict=True)):
            edges = np.flatnonzero(np.diff(segments[:real_len])) + 1
            if (longest := np.diff(edges, prepend=0, append=real_len).max()) > config.max_positions:
                raise ValueError(
                    f"row {row} has a segment of {longest} tokens, above this model's {config.max_positions} positions"
                )
    if isinstance(routed_experts, np.ndarray):
        count = max(router.num_experts for router in config.routers)
        if (highest := routed_experts[is_real[:, : routed_experts.shape[1]]].max(initial=0)) >= count:
            raise ValueError(f"routed_experts has the expert {highest}; this model's are 0 to {count - 1}")


def _integers(name: str, values: Any) -> Any:
    try:
        array = values if isinstance(values, jax.Array) else np.asarray(values)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length; pad them on the right, and give lengths") from error
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {array.dtype}")
    return array
