"""The rotary embedding that every backend applies."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary embedding. With n frequencies, dimension i rotates with i + n, and those from 2n on pass through."""

    frequencies: tuple[float, ...] = ()  # radians per position
    scale: float = 1.0  # multiplies cos and sin
    # LongRoPE: a sequence takes these exactly when its prompt is longer than long_threshold.
    # Both are None where all sequences rotate alike.
    long_frequencies: tuple[float, ...] | None = None
    long_threshold: int | None = None

    def __post_init__(self) -> None:
        for name in ("frequencies", "long_frequencies"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, values)))  # a config must be hashable
        if (self.long_frequencies is None) != (self.long_threshold is None):
            raise ValueError("long_frequencies and long_threshold must be given together")
        if self.long_frequencies is not None and not 0 < len(self.long_frequencies) == self.num_pairs:
            raise ValueError(f"there are {self.num_pairs} frequencies and {len(self.long_frequencies)} long ones")

    @property
    def num_pairs(self) -> int:
        return len(self.frequencies)

    @property
    def longest_short_prompt(self) -> int:
        return np.iinfo(np.int32).max if self.long_threshold is None else self.long_threshold

    def cos_sin(self, positions: jax.Array) -> jax.Array:
        """Returns [lists, tokens, 2, pairs] cos and sin for the short frequencies, and for any long ones.

        A step computes these once. Each layer's kernel then picks a list per token, from `prompt_lens`.
        """
        lists = [self.frequencies or (0.0,)]  # a kernel can't take an empty array
        if self.long_frequencies is not None:
            lists.append(self.long_frequencies)
        angles = positions.astype(jnp.float32)[None, :, None] * np.array(lists, np.float32)[:, None]
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=2) * self.scale


def rotate(rope: Rope, heads: jax.Array, cos_sin: jax.Array, prompt_lens: jax.Array) -> jax.Array:
    """Rotates [tokens, heads, head_dim] by the frequencies that each token's prompt length selects."""
    is_long = prompt_lens > rope.longest_short_prompt
    cos, sin = jnp.split(jnp.where(is_long[:, None, None], cos_sin[-1], cos_sin[0]), 2, axis=1)
    first, second, rest = jnp.split(heads.astype(jnp.float32), [rope.num_pairs, 2 * rope.num_pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1).astype(heads.dtype)
