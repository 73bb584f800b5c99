"""The description of a rotary embedding that every backend applies."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Rope:
    """With n frequencies, dimension i rotates with i + n, and the dimensions from 2n on pass through."""

    frequencies: tuple[float, ...]  # radians per position
    scale: float = 1.0  # multiplies cos and sin
    # LongRoPE: a sequence takes these exactly when its prompt is longer than long_threshold.
    # Both are None where all sequences rotate alike.
    long_frequencies: tuple[float, ...] | None = None
    long_threshold: int | None = None

    def table(self) -> np.ndarray:
        """[2, n] the frequencies of short sequences and of long ones."""
        return np.array([self.frequencies, self.long_frequencies or self.frequencies], np.float32)

    @property
    def longest_short_prompt(self) -> int:
        return np.iinfo(np.int32).max if self.long_threshold is None else self.long_threshold
