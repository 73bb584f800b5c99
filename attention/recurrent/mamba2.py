"""Mamba-2's state-space scan over a ragged batch, with state kept per request slot."""

import dataclasses
from typing import NamedTuple

import jax

from ..metadata import AttentionMetadata
from .config import RecurrentBackend, ScanShape
from .convolution import convolve
from .recurrence import run_scan
from .work import ScanTokens

__all__ = ["Mamba2Config", "ScanInputs", "convolve", "scan"]

_DIFFERENTIABLE = RecurrentBackend(differentiable=True)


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
        """The shape of the last inputs that a request keeps for the convolution."""
        return self.conv_len - 1, self.conv_channels

    @property
    def ssm_state_shape(self) -> tuple[int, ...]:
        return self.num_heads, self.head_dim, self.state_size

    @property
    def scan_shape(self) -> ScanShape:
        return ScanShape(
            num_heads=self.num_heads,
            num_groups=self.num_groups,
            key_dim=self.state_size,
            value_dim=self.head_dim,
            has_delta_rule=False,
            dtype=self.dtype,
        )


class ScanInputs(NamedTuple):
    """A step's inputs in float32. `ScanTokens` gives the recurrence."""

    values: jax.Array  # [tokens, heads, head_dim] x times the time step
    log_decay: jax.Array  # [tokens, heads] A times the time step
    keys: jax.Array  # [tokens, groups, state_size] B
    queries: jax.Array  # [tokens, groups, state_size] C


def scan(
    config: Mamba2Config,
    inputs: ScanInputs,
    pool: jax.Array,  # [layers * slots, *ssm_state_shape] float32; donated
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # the layer's offset on slots
    max_prefills: int,  # the most requests that may be prefilling
    backend: RecurrentBackend = _DIFFERENTIABLE,
) -> tuple[jax.Array, jax.Array]:
    """Returns [tokens, heads, head_dim] float32 outputs and the new pool. A decoding request has one token."""
    tokens = ScanTokens(inputs.queries, inputs.keys, inputs.values, inputs.log_decay, beta=None)
    return run_scan(config.scan_shape, backend, tokens, pool, metadata, first_row, max_prefills)
