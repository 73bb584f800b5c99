"""The gated delta rule over a ragged batch, with state kept per request slot."""

import dataclasses
from typing import NamedTuple

import jax

from ..metadata import AttentionMetadata
from .config import RecurrentBackend, ScanShape
from .recurrence import run_scan
from .work import ScanTokens

_PLAIN_XLA = RecurrentBackend()


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    num_key_heads: int
    num_value_heads: int  # consecutive ones share a key head
    key_dim: int
    value_dim: int
    conv_len: int
    dtype: str

    def __post_init__(self) -> None:
        if self.num_key_heads < 1 or self.num_value_heads % self.num_key_heads:
            raise ValueError(f"{self.num_value_heads} value heads can't share {self.num_key_heads} key heads equally")

    @property
    def conv_channels(self) -> int:
        """The channels of the queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def conv_state_shape(self) -> tuple[int, ...]:
        """The shape of the last inputs that a request keeps for the convolution."""
        return self.conv_len - 1, self.conv_channels

    @property
    def state_shape(self) -> tuple[int, ...]:
        """[value_heads, value_dim, key_dim]: each head's matrix is the transpose of transformers'."""
        return self.scan_shape.state_shape

    @property
    def scan_shape(self) -> ScanShape:
        return ScanShape(
            num_heads=self.num_value_heads,
            num_groups=self.num_key_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            has_delta_rule=True,
            dtype=self.dtype,
            conv_len=self.conv_len,
        )


class DeltaInputs(NamedTuple):
    """A step's inputs. `ScanTokens` gives their types and the recurrence."""

    queries: jax.Array  # [tokens, key_heads, key_dim] L2-normalised and scaled
    keys: jax.Array  # [tokens, key_heads, key_dim] L2-normalised
    values: jax.Array  # [tokens, value_heads, value_dim]
    log_decay: jax.Array  # [tokens, value_heads]
    beta: jax.Array  # [tokens, value_heads]


def scan(
    config: GatedDeltaConfig,
    inputs: DeltaInputs,
    pool: jax.Array,  # [layers * slots, *state_shape] float32; donated
    metadata: AttentionMetadata,
    first_row: jax.Array | int,  # the layer's offset on slots
    max_prefills: int,  # the most requests that may be prefilling
    backend: RecurrentBackend = _PLAIN_XLA,
) -> tuple[jax.Array, jax.Array]:
    """Returns [tokens, value_heads, value_dim] float32 outputs and the new pool. A decoding request has one token."""
    return run_scan(config.scan_shape, backend, ScanTokens(*inputs), pool, metadata, first_row, max_prefills)
