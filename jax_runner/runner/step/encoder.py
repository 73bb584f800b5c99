"""The encoder's program, which has buckets of its own, by the number of clips. It fills the cross-attention's pages."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

from ...attention import AttentionConfig, PagedCache
from ...attention.paged.fp8 import to_cache
from ...engine.records import Admission, Limits
from ...models.audio_encoder import FRAMES_PER_POSITION
from ..distributed.partitions import BY_DEVICE, BY_REPLICA
from .bidirectional_context import BidirectionalContext
from .cache_groups import Cache
from .program import like_weights, program
from .spec import ProgramSpec, Weights

_NO_PAGE = -1


class Clips(NamedTuple):
    features: np.ndarray | jax.Array  # [clips, frames, mel bins]
    pages: np.ndarray | jax.Array  # [clips, encoder pages] _NO_PAGE on padding


def pack_clips(admissions: Sequence[Admission], num_clips: int, limits: Limits, num_mel_bins: int) -> Clips:
    """Each of the admissions has a clip to encode."""
    features = np.zeros((num_clips, FRAMES_PER_POSITION * limits.encoder_len, num_mel_bins), np.float32)
    pages = np.full((num_clips, limits.num_encoder_pages), _NO_PAGE, np.int32)
    for index, admission in enumerate(admissions):
        assert admission.audio_to_encode is not None
        frames = admission.audio_to_encode.frames
        features[index, : len(frames)] = frames
        features[index, len(frames) :] = frames[-1]
        pages[index] = admission.encoder_pages
    return Clips(features, pages)


@program(arrays={"weights": like_weights, "cache": BY_DEVICE, "clips": BY_REPLICA}, donate=["cache"], returns=BY_DEVICE)
def run_encoder(spec: ProgramSpec, num_clips: int, *, weights: Weights, cache: Cache, clips: Clips) -> Cache:
    model = spec.model(weights)
    cross = spec.groups.cross
    assert cross is not None and spec.encoder_groups is not None and cache.pages is not None
    pages = jnp.asarray(clips.pages)
    context = BidirectionalContext(
        model.encoder.config,
        spec.encoder_groups,
        jnp.where(pages[:, 0] == _NO_PAGE, 0, cross.encoder_len),
        num_tokens=num_clips * cross.encoder_len,
        max_seq_len=cross.encoder_len,
        unroll=spec.unroll,
        backends=dict(spec.backends),
    )
    encoded = model.encoder(clips.features, context)
    pool = cache.pages
    for layer in range(len(model.config.layers)):
        # Or XLA would compute all layers' keys and values before it stores any.
        encoded, pool = lax.optimization_barrier((encoded, pool))
        stack, index = model.config.place_of(layer)
        keys_and_values = model.blocks[stack].cross_attention.keys_and_values(encoded, index)
        pool = _write(cross.attention, pool, keys_and_values, pages, layer)
    return cache._replace(pages=pool)


def _write(
    config: AttentionConfig,
    pool: PagedCache,
    keys_and_values: jax.Array,  # [2, clips * positions, kv_heads, head_dim]
    pages: jax.Array,
    layer: int,
) -> PagedCache:
    by_clip = rearrange(keys_and_values, "kind (clip token) head dim -> kind clip token head dim", clip=len(pages))
    padded = jnp.pad(by_clip, [(0, 0), (0, 0), (0, -by_clip.shape[2] % config.page_size), (0, 0), (0, 0)])
    keys, values = rearrange(
        to_cache(config, padded),
        "kind clip (page token) head dim -> kind (clip page) head token dim",
        token=config.page_size,
    )
    rows = jnp.where(pages == _NO_PAGE, len(pool.keys), pages + pool.first_page(layer)).ravel()
    return PagedCache(
        pool.keys.at[rows].set(keys, mode="drop"), pool.values.at[rows].set(values, mode="drop"), pool.num_layers
    )
