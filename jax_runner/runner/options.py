"""The user's limits and execution options, checked but not yet fitted to a machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import checks
from ..attention.backend import BACKENDS
from ..attention.metadata import MAX_DECODE_QUERY_LEN

PAGE_SIZES = (16, 32, 64, 128)
DEFAULT_UTILIZATION = 0.9
_DEFAULT_NGRAM = 5  # vLLM's
_MAX_NGRAM = 32
_MAX_LORA_COLUMNS = 1 << 14


class Speculation(NamedTuple):
    num_drafts: int = 0
    ngram_sizes: range = range(0)
    model: Any = None  # a name, a folder or a model; None for n-grams
    revision: str | None = None


def read_speculation(config: Mapping[str, Any] | None) -> Speculation:
    if config is None:
        return Speculation()
    checks.instance("speculative_config", config, Mapping, "a dictionary")
    given = {name: value for name, value in config.items() if value is not None}
    if isinstance(given.get("model"), str) and given["model"] == "ngram":  # vLLM's other spelling
        given.setdefault("method", given.pop("model"))
    method = given.pop("method", "draft_model" if "model" in given else None)
    checks.one_of("speculative_config's method", method, ("ngram", "draft_model"))
    count = checks.integer(
        "num_speculative_tokens", given.pop("num_speculative_tokens", None), 1, MAX_DECODE_QUERY_LEN - 1
    )
    known = ("prompt_lookup_min", "prompt_lookup_max") if method == "ngram" else ("model", "revision")
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"speculative_config has {unknown[0]!r}; with method {method!r} it takes {' and '.join(known)}"
        )
    if method == "draft_model":
        if "model" not in given:
            raise ValueError("speculative_config needs a 'model' for the method 'draft_model'")
        checks.instance("speculative_config's revision", given.get("revision"), str | None, "a string")
        return Speculation(count, model=given["model"], revision=given.get("revision"))
    sizes = {name: checks.integer(name, size, 1, _MAX_NGRAM) for name, size in given.items()}
    shortest, longest = (sizes.get(name, next(iter(sizes.values()), _DEFAULT_NGRAM)) for name in known)
    if shortest > longest:
        raise ValueError(f"prompt_lookup_min={shortest} must be at most prompt_lookup_max={longest}")
    return Speculation(count, range(shortest, longest + 1))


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
    speculative_config: Mapping[str, Any] | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    capture_collectives: bool = False

    @property
    def speculation(self) -> Speculation:
        return read_speculation(self.speculative_config)

    @property
    def has_cache_size(self) -> bool:
        """The user gave the cache's size, which overrides `gpu_memory_utilization`."""
        return self.kv_cache_memory_bytes is not None or self.num_gpu_blocks_override is not None

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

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
        checks.flag("capture_collectives", self.capture_collectives)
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
        sizes = "tensor_parallel_size", "data_parallel_size", "decode_context_parallel_size"
        for name in ("max_loras", "max_lora_rank", *sizes):
            settle(name, checks.integer(name, getattr(self, name), 1))
        self._check_features()

    def _check_features(self) -> None:
        span, tokens = 1 + self.speculation.num_drafts, self.max_num_batched_tokens or max(self.token_buckets or [0])
        if 0 < tokens < span:
            raise ValueError(f"max_num_batched_tokens={tokens} has no room for a token and its {span - 1} drafts")
        checks.flag("enable_lora", self.enable_lora)
        lora_sizes = f"max_loras={self.max_loras} and max_lora_rank={self.max_lora_rank}"
        if not self.enable_lora and (self.max_loras, self.max_lora_rank) != (1, RunnerOptions.max_lora_rank):
            raise ValueError(f"{lora_sizes} need enable_lora=True")
        if self.max_loras * self.max_lora_rank > _MAX_LORA_COLUMNS:
            raise ValueError(f"{lora_sizes} must have a product of at most {_MAX_LORA_COLUMNS}")
        if self.tensor_parallel_size % self.decode_context_parallel_size:
            raise ValueError(
                f"decode_context_parallel_size={self.decode_context_parallel_size} must divide "
                f"tensor_parallel_size={self.tensor_parallel_size}, whose devices it uses"
            )
        if self.enforce_eager and self.num_devices > 1:
            raise ValueError("enforce_eager=True works on one device only")
