"""What is fixed about a scan when it is compiled."""

from typing import NamedTuple

from ..kernels.backends import KernelBackend


class RecurrentBackend(KernelBackend):
    """How a scan is computed. The default is plain XLA, which loops up to the real counts of requests and chunks."""

    @property
    def has_static_loops(self) -> bool:
        """Whether loops cover the whole bucket. One of unknown length has no gradient, and stalls a GPU's host."""
        return self.differentiable or self.gpu is not None


class ScanShape(NamedTuple):
    """A mixer's recurrence, in the terms that the backends share."""

    num_heads: int
    num_groups: int  # of consecutive heads, which share keys and queries
    key_dim: int
    value_dim: int
    has_delta_rule: bool
    dtype: str  # the model's; products are exact to float32 only if this is
    conv_len: int = 4  # the taps of the convolution in front, for which a delta net has a kernel

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_groups

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.value_dim, self.key_dim
