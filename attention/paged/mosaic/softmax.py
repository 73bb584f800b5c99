"""The online softmax of a warpgroup's query rows, over one tile of keys after another."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...kernels.fragment import Fragment
from ...kernels.mosaic import across_columns
from ..config import AttentionConfig

INITIAL_ROW_MAX = -1e30  # finite, so that a row with nothing to see gets no NaN from inf - inf
_LOG2_E = math.log2(math.e)


class RowStats(NamedTuple):
    row_max: jax.Array  # [rows] the highest score so far, scaled for base 2
    row_sum: jax.Array  # [rows] the sum of all weights so far


@dataclasses.dataclass(frozen=True)
class Softmax:
    config: AttentionConfig
    scores: Fragment  # [rows, context tile]; each warp has whole rows
    stripe_width: int  # a thread has the same places in every stripe of this many columns
    rows_per_token: int

    @property
    def stripe(self) -> Fragment:
        return self.scores.resized(self.scores.shape[0], self.stripe_width)

    def start(self, sinks: jax.Array | None, counts_sinks: jax.Array) -> RowStats:
        """Returns the state before the first key. Each of [rows] `sinks` counts as a seen score with no value."""
        rows = self.scores.per_row
        if sinks is None:
            return RowStats(rows.filled(INITIAL_ROW_MAX), rows.filled(0))
        logits = jnp.maximum(sinks.astype(jnp.float32) * _LOG2_E, INITIAL_ROW_MAX)
        row_max = jnp.minimum(logits, jnp.where(counts_sinks, jnp.inf, INITIAL_ROW_MAX))
        return RowStats(row_max, rows.filled(0) + jnp.where(counts_sinks, 1.0, 0.0))

    def cap(self, products: jax.Array) -> jax.Array:
        """Applies any score cap to products of queries and keys. `update` scales the results."""
        if self.config.score_cap is None:
            return products
        return jnp.tanh(products * (self.config.score_scale / self.config.score_cap))

    def mask(self, scores: jax.Array, first_column: jax.Array) -> jax.Array:
        """Hides the keys that a row doesn't see. `first_column` has the last key that the first token sees.

        A thread's part is computed for one stripe, and compared with the stripes' starts, which are constants.
        Otherwise the compiler would keep registers for every stripe, and spill.
        """
        own_column = first_column
        if self.config.is_causal:
            own_column += lax.div(self.stripe.indices(0), jnp.int32(self.rows_per_token))
        num_stripes = self.scores.shape[1] // self.stripe_width
        last_start = jnp.concatenate([own_column - self.stripe.indices(1)] * num_stripes, axis=1)
        starts = self.scores.indices(1) & -self.stripe_width
        is_visible = starts <= last_start
        if self.config.sliding_window is not None:
            is_visible &= starts + self.config.sliding_window > last_start
        return jnp.where(is_visible, scores, -jnp.inf)

    def update(self, stats: RowStats, scores: jax.Array) -> tuple[RowStats, jax.Array, jax.Array]:
        """Adds a tile's capped scores. Also returns their weights, and the factor by which earlier ones have shrunk."""
        scale = (self.config.score_cap or self.config.score_scale) * _LOG2_E
        row_max = jnp.maximum(stats.row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - across_columns(row_max, scores.shape))
        decay = jnp.exp2(stats.row_max - row_max)
        return RowStats(row_max, stats.row_sum * decay + weights.sum(axis=1)), weights, decay


def normalise(weighted: jax.Array, stats: RowStats) -> tuple[jax.Array, jax.Array]:
    """Returns the results and their [rows] log-sum-exp. A row that has seen nothing gives 0 and -inf."""
    reciprocal = 1 / jnp.maximum(stats.row_sum, 1e-30)
    return weighted * across_columns(reciprocal, weighted.shape), stats.row_max * math.log(2) + jnp.log(stats.row_sum)
