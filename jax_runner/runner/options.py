"""The user's limits and execution options, checked but not yet fitted to a machine."""

import dataclasses
from collections.abc import Sequence

from .. import checks
from ..attention.backend import BACKENDS

PAGE_SIZES = (16, 32, 64, 128)
DEFAULT_UTILIZATION = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    """None always means that the user gave no value, and so leaves the engine free to choose one."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enforce_eager: bool = False
    token_buckets: Sequence[int] | None = None
    attention_backend: str = "auto"
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes", "num_gpu_blocks_override"):
            settle(name, checks.optional_integer(name, getattr(self, name), 1))
        settle("max_model_len", checks.optional_integer("max_model_len", self.max_model_len, 2))
        settle("max_logprobs", checks.integer("max_logprobs", self.max_logprobs, 0))
        settle("block_size", checks.integer("block_size", self.block_size))
        checks.one_of("block_size", self.block_size, PAGE_SIZES)
        checks.one_of("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        checks.flag("enforce_eager", self.enforce_eager)
        checks.instance("attention_backend", self.attention_backend, str, "a string")
        checks.one_of("attention_backend", self.attention_backend, ("auto", *BACKENDS))
        if self.gpu_memory_utilization is not None:
            checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        if self.token_buckets is not None:
            checks.instance("token_buckets", self.token_buckets, list | tuple | range, "a list of integers")
            if not self.token_buckets:
                raise ValueError("token_buckets must hold at least one size")
            most = self.max_num_batched_tokens or float("inf")
            settle("token_buckets", [checks.integer("each of token_buckets", n, 1, most) for n in self.token_buckets])
