"""What a backend provides."""

import dataclasses
import importlib
from typing import Any, NamedTuple, Protocol, cast

import jax

from ..metadata import AttentionMetadata
from .cache import PagedCache
from .config import AttentionConfig

BACKENDS = ("mosaic", "triton", "xla")  # in order of preference


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """What the layers of one step share."""

    config: AttentionConfig = dataclasses.field(metadata={"static": True})
    metadata: AttentionMetadata
    cos_sin: jax.Array  # see Rope.cos_sin
    work: Any  # the backend's own


class QueryBuffer(NamedTuple):
    """Queries, which `prefill` and `decode` replace with their own requests' results.

    Each leaves every other row as it was, so one buffer passes through both and nothing has to be joined.
    The fields are arrays outside a kernel, and refs inside. Decode's partial results take the same form.
    """

    data: Any  # [tokens, heads, head_dim]
    lse: Any | None  # [tokens, heads] float32 log-sum-exp of the scores; None: not wanted


class Backend(Protocol):
    """A backend is a module with these functions.

    `first_page` is the layer's offset on page ids. `sinks` is [heads], or None for a softmax over the keys alone.
    """

    def unsupported(self, config: AttentionConfig, capability: str | None) -> str | None:
        """Why it can't run this on a GPU of that compute capability, or on a CPU for None. None if it can."""

    def plan_work(self, config: AttentionConfig, metadata: AttentionMetadata) -> Any: ...

    def rope_and_write(
        self, config: AttentionConfig, qkv: jax.Array, cache: PagedCache, plan: AttentionPlan, first_page: jax.Array
    ) -> tuple[jax.Array, PagedCache]:
        """Rotates queries and keys, and stores keys and values. Returns the queries."""

    def rotate_queries(self, config: AttentionConfig, queries: jax.Array, plan: AttentionPlan) -> jax.Array:
        """In place of `rope_and_write`, for a layer that reads another's keys and values."""

    def prefill(
        self,
        config: AttentionConfig,
        buffer: QueryBuffer,
        cache: PagedCache,
        plan: AttentionPlan,
        first_page: jax.Array,
        sinks: jax.Array | None = None,
    ) -> QueryBuffer:
        """Attention for the requests whose `is_prefilling` is true."""

    def decode(
        self,
        config: AttentionConfig,
        buffer: QueryBuffer,
        cache: PagedCache,
        plan: AttentionPlan,
        first_page: jax.Array,
        sinks: jax.Array | None = None,
    ) -> QueryBuffer:
        """Attention for the real requests whose `is_prefilling` is false."""


def get_backend(name: str) -> Backend:
    """Imports it on first use, so that a JAX without one Pallas dialect loses only that backend."""
    if name not in BACKENDS:
        raise ValueError(f"attention_backend={name!r} is not supported; use 'auto', {str(BACKENDS)[1:-1]}")
    return cast(Backend, importlib.import_module(f".{name}", __package__))
