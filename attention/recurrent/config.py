"""What the scans of all mixers are compiled for."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentBackend:
    """How a scan is computed. The default is plain XLA, which loops up to the real counts of requests and chunks."""

    name: str = "xla"
    gpu: str | None = None  # a key of `paged.tiles.GPUS`; None: a CPU, where Pallas kernels are interpreted
    differentiable: bool = False  # `jax.grad` can go through it

    def __post_init__(self) -> None:
        if self.differentiable and self.name != "xla":
            raise ValueError(f"only the 'xla' recurrent backend is differentiable, not {self.name!r}")

    @property
    def interpret(self) -> bool:
        return self.gpu is None and self.name != "xla"

    @property
    def has_static_loops(self) -> bool:
        """A loop of unknown length has no gradient, and on a GPU the host would wait for its every turn."""
        return self.differentiable or self.gpu is not None


class ScanShape(NamedTuple):
    """A mixer's recurrence, in the terms that the backends share."""

    num_heads: int
    num_groups: int  # of consecutive heads, which share keys and queries
    key_dim: int
    value_dim: int
    has_delta_rule: bool
    dtype: str  # the model's; products are exact to float32 only if this is

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_groups

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.value_dim, self.key_dim
