"""Top-k and top-p by radix selection, in five passes over the vocabulary: the way for a GPU.

A token's key is the bits of its distance under the maximum, so keys rise as tokens get less likely. A pass adds the
tokens' counts and weights to a histogram of one digit of their keys, and the next looks only inside the bin where the
cut falls. Keys have three digits, and the two filters share the pass over the first.

A GPU adds to a histogram in no fixed order, so weights are in fixed point: sums of integers don't depend on the order.

The steps between passes are spelled so that XLA makes one launch of each, which it doesn't for `cumsum` or `argmin`
followed by a look-up. tests/sampling/test_launches.py counts them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax

# A histogram is [rows, kinds, bins], with these two kinds of amount.
_COUNT = 0
_WEIGHT = 1
_NUM_KINDS = 2
_MAX_WEIGHT = 2.0**42  # two million tokens' weights fit in 63 bits

# Additions to one bin wait for each other. So the first digit, where every token takes part, is the widest.
_FIRST_SHIFT = 18
_FIRST_BINS = 1 << 13
_LATER_SHIFTS = (9, 0)
_LATER_BINS = 1 << 9

_GROUP_BITS = 5  # the first digit's running sums take two steps: over groups of bins, and within each
_GROUP_SIZE = 1 << _GROUP_BITS
_NUM_GROUPS = _FIRST_BINS // _GROUP_SIZE
_CHUNK_SIZE = 256


class _Tokens(NamedTuple):
    """All rows' tokens, in interleaved chunks, so that threads that run together add to different rows' bins."""

    keys: jax.Array  # [chunks, rows, 1, chunk size]
    amounts: jax.Array  # [chunks, rows, kinds, chunk size] float32; 0 for a filter that is off


class _Cut(NamedTuple):
    """The end of a bin. Each field is [rows], or [rows, bins] while there is a choice."""

    surplus: jax.Array  # by how much the tokens up to there exceed the wanted amount
    key: jax.Array  # the bin's first
    weight: jax.Array  # of the tokens up to there


class _Table(NamedTuple):
    """The one histogram that all later passes add to, since clearing it would take a launch each time."""

    histogram: jax.Array  # [rows, kinds, bins]
    later_sums: jax.Array  # [rows, kinds, bins] of the bins after each


def filter_by_histograms(logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Applies top-k and then top-p to [rows, vocab] logits whose maximum is 0 in every row."""
    has_top_p = top_p < 1
    tokens = _lay_out(logits, top_k > 0, has_top_p)
    with jax.enable_x64(True):
        sums, totals = _first_running_sums(tokens)
        blank = jnp.zeros((len(logits), _NUM_KINDS, _LATER_BINS), jnp.uint64)

        wanted_count = top_k.astype(jnp.uint64)
        has_top_k = (top_k > 0) & (wanted_count <= totals[:, _COUNT])
        k_cut, table = _find_cut(tokens, sums, _COUNT, wanted_count, _Table(blank, blank))

        weight = jnp.where(has_top_k, k_cut.weight, totals[:, _WEIGHT])
        # The lower bound keeps the likeliest token even if top_p has underflowed.
        wanted_weight = jnp.maximum(jnp.ceil(top_p.astype(jnp.float64) * weight.astype(jnp.float64)), 1)
        p_cut, _ = _find_cut(tokens, sums, _WEIGHT, wanted_weight.astype(jnp.uint64), table)

    keys = _keys_of(logits)
    is_past_top_k = has_top_k[:, None] & (keys > k_cut.key[:, None])
    is_past_top_p = has_top_p[:, None] & (keys > p_cut.key[:, None])
    return jnp.where(is_past_top_k | is_past_top_p, -jnp.inf, logits)


def _keys_of(logits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(logits, jnp.int32) & 0x7FFFFFFF


def _lay_out(logits: jax.Array, has_counts: jax.Array, has_weights: jax.Array) -> _Tokens:
    rows, vocab = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _CHUNK_SIZE)), constant_values=-jnp.inf)
    chunks = rearrange(padded, "row (chunk token) -> chunk row 1 token", token=_CHUNK_SIZE)
    by_kind = jnp.broadcast_to(chunks, (len(chunks), rows, _NUM_KINDS, _CHUNK_SIZE))
    is_count = (np.arange(_NUM_KINDS) == _COUNT)[None, None, :, None]
    is_on = jnp.where(is_count, has_counts[None, :, None, None], has_weights[None, :, None, None])
    amounts = jnp.where(is_count, 1, jnp.exp(by_kind) * _MAX_WEIGHT)
    return _Tokens(_keys_of(chunks), jnp.where(is_on & (by_kind > -jnp.inf), amounts, 0))


def _add(histogram: jax.Array, tokens: _Tokens, bins: jax.Array) -> jax.Array:
    """Adds the tokens' amounts to their bins. A token past the last bin, or with no amount, costs no addition."""
    bins = jnp.where(tokens.amounts >= 1, bins, histogram.shape[2])
    rows = lax.broadcasted_iota(jnp.int32, bins.shape, 1)
    kinds = lax.broadcasted_iota(jnp.int32, bins.shape, 2)
    amounts = tokens.amounts.astype(jnp.uint64)
    return histogram.at[rows, kinds, bins].add(amounts, mode="drop", wrap_negative_indices=False)


def _first_running_sums(tokens: _Tokens) -> tuple[jax.Array, jax.Array]:
    """Returns [rows, kinds, bins] the amounts up to each first digit's end, and [rows, kinds] the totals.

    The bins lie as [group size, groups]. That puts neighbours far apart, so that busy ones share no cache line.
    """
    rows = tokens.keys.shape[1]
    digits = tokens.keys >> _FIRST_SHIFT
    bins = (digits & (_GROUP_SIZE - 1)) * _NUM_GROUPS + (digits >> _GROUP_BITS)
    histogram = _add(jnp.zeros((rows, _NUM_KINDS, _FIRST_BINS), jnp.uint64), tokens, bins)

    group_of_bin = np.arange(_FIRST_BINS, dtype=np.int32) % _NUM_GROUPS
    groups = lax.broadcasted_iota(jnp.int32, (rows, _NUM_KINDS, _NUM_GROUPS, _FIRST_BINS), 2)
    up_to_group = jnp.where(group_of_bin[None, None, None] <= groups, histogram[:, :, None], 0).sum(axis=-1)
    later_in_group = lax.reduce_window(
        histogram.reshape(rows, _NUM_KINDS, _GROUP_SIZE, _NUM_GROUPS),
        np.uint64(0),
        lax.add,
        window_dimensions=(1, 1, _GROUP_SIZE - 1, 1),
        window_strides=(1, 1, 1, 1),
        padding=((0, 0), (0, 0), (-1, _GROUP_SIZE - 1), (0, 0)),
    )
    return (up_to_group[:, :, None] - later_in_group).reshape(histogram.shape), up_to_group[:, :, -1]


def _find_cut(tokens: _Tokens, sums: jax.Array, kind: int, wanted: jax.Array, table: _Table) -> tuple[_Cut, _Table]:
    """Finds the first key at which one kind of amount reaches [rows] `wanted`. `sums` are the first digit's."""
    digit_of_bin = np.arange(_FIRST_BINS, dtype=np.int32).reshape(_NUM_GROUPS, _GROUP_SIZE).T.ravel()
    keys = jnp.broadcast_to(digit_of_bin << _FIRST_SHIFT, (len(wanted), _FIRST_BINS))
    cut = _first_enough(_Cut(sums[:, kind] - wanted[:, None], keys, sums[:, _WEIGHT]))
    for shift in _LATER_SHIFTS:
        # Tokens outside the cut's bin differ from its key in a higher digit, which puts them past the last bin.
        histogram = _add(table.histogram, tokens, (tokens.keys ^ cut.key[None, :, None, None]) >> shift)
        later_sums = _sum_later_bins(histogram)
        later = later_sums - table.later_sums
        table = _Table(histogram, later_sums)
        keys = cut.key[:, None] | np.arange(_LATER_BINS, dtype=np.int32)[None] << shift
        cut = _first_enough(_Cut(cut.surplus[:, None] - later[:, kind], keys, cut.weight[:, None] - later[:, _WEIGHT]))
    return cut, table


def _sum_later_bins(histogram: jax.Array) -> jax.Array:
    shape = (*histogram.shape, histogram.shape[-1])
    is_later = lax.broadcasted_iota(jnp.int32, shape, 3) > lax.broadcasted_iota(jnp.int32, shape, 2)
    return jnp.where(is_later, histogram[:, :, None], 0).sum(axis=-1)


def _first_enough(choices: _Cut) -> _Cut:
    """Returns the first bin that has enough, which has the least surplus: one that falls short wraps around."""

    def earlier(one: _Cut, other: _Cut) -> _Cut:
        is_one = (one.surplus < other.surplus) | ((one.surplus == other.surplus) & (one.key < other.key))
        return jax.tree.map(lambda mine, theirs: lax.select(is_one, mine, theirs), one, other)

    last = jax.tree.map(lambda field: np.array(np.iinfo(field.dtype).max, field.dtype), choices)
    return lax.reduce(choices, last, earlier, (1,))
