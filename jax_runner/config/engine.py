"""The engine's options. This is their one list: `LLM`'s signature and the command line's flags are made from it."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..utils import checks
from .speculative import SpeculativeConfig, read_speculative_config
from .vllm_options import ENGINE_OPTIONS, without_inert

PAGE_SIZES = (16, 32, 64, 128)
DEFAULT_UTILIZATION = 0.9
_MAX_LORA_COLUMNS = 1 << 14
_QUANTIZATIONS = (
    *(None, "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"),
    *("awq", "awq_marlin", "gptq", "gptq_marlin", "auto-round"),
)


def _option(
    default: Any,
    help: str | None,  # None: it has no flag
    *,
    at_least: float = 1,  # for an integer
    choices: Sequence[Any] | None = None,
    shapes_programs: bool = True,  # False: `inspect` has no use for it
    may_differ_by_host: bool = False,
) -> Any:
    metadata = {
        "help": help,
        "at_least": at_least,
        "choices": choices,
        "shapes_programs": shapes_programs,
        "may_differ_by_host": may_differ_by_host,
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Options that are checked, but not yet fitted to a machine. None leaves the engine free to choose."""

    tokenizer: Any = _option(
        None, "a Hub name or a folder, if not the model's", shapes_programs=False, may_differ_by_host=True
    )
    revision: str | None = _option(None, "a branch, tag or commit on the Hub", may_differ_by_host=True)
    tokenizer_revision: str | None = _option(
        None, "the same for the tokenizer, if not the model's", shapes_programs=False, may_differ_by_host=True
    )
    download_dir: str | os.PathLike[str] | None = _option(
        None, "where to keep downloads, if not in the Hub's cache", shapes_programs=False, may_differ_by_host=True
    )
    dtype: Any = _option("auto", "auto, bfloat16, float16 or float32", may_differ_by_host=True)
    quantization: str | None = _option(
        None,
        "fp8 quantizes a 16-bit checkpoint as it loads; a quantized one needs no option",
        choices=_QUANTIZATIONS,
        may_differ_by_host=True,
    )
    kv_cache_dtype: str = _option(
        "auto",
        "auto, fp8, or the model's type",
        choices=("auto", "fp8", "fp8_e4m3", "bfloat16", "float16", "float32"),
    )
    skip_tokenizer_init: bool = _option(False, "take and give ids only", shapes_programs=False, may_differ_by_host=True)
    hf_overrides: Mapping[str, Any] | None = _option(
        None, "fields that replace those of config.json", may_differ_by_host=True
    )
    runner: str = _option(
        "auto", "auto, generate, or pooling for embeddings and classes", choices=("auto", "generate", "pooling")
    )
    convert: str = _option(
        "auto",
        "embed or classify, whatever head the checkpoint names",
        choices=("auto", "none", "embed", "classify"),
    )
    pooler_config: Mapping[str, Any] | None = _option(
        None, 'in place of the checkpoint\'s, such as {"seq_pooling_type": "MEAN", "use_activation": true}'
    )
    load_format: str = _option(
        "auto",
        "auto, or dummy for random weights",
        choices=("auto", "safetensors", "dummy"),
        shapes_programs=False,
        may_differ_by_host=True,
    )
    max_model_len: int | None = _option(None, "the longest prompt plus output", at_least=2)
    max_num_seqs: int | None = _option(None, "the most requests in a step")
    max_num_batched_tokens: int | None = _option(None, "the most tokens in a step")
    block_size: int = _option(16, "tokens per cache page: 16, 32, 64 or 128", at_least=-math.inf, choices=PAGE_SIZES)
    gpu_memory_utilization: float | None = _option(None, "the fraction of the GPU's memory to take")
    kv_cache_memory_bytes: int | None = _option(None, "the cache's size in bytes")
    num_gpu_blocks_override: int | None = _option(None, "the cache's size in blocks")
    enable_prefix_caching: bool = _option(True, "reuse the pages of shared prefixes", shapes_programs=False)
    async_scheduling: bool = _option(True, "schedule a step while the one before runs", shapes_programs=False)
    scheduling_policy: str = _option(
        "fcfs",
        "fcfs, or priority to admit the lowest priority values first and preempt them last",
        choices=("fcfs", "priority"),
        shapes_programs=False,
    )
    enforce_eager: bool = _option(False, "run operation by operation", shapes_programs=False)
    token_buckets: Sequence[int] | None = _option(None, "the padded step sizes to compile")
    attention_backend: str = _option("auto", "auto, mosaic or xla; a CPU runs mosaic's kernels slowly, in plain JAX")
    seed: int | None = _option(0, "seeds sampling and dummy weights", at_least=-math.inf, shapes_programs=False)
    max_logprobs: int = _option(20, "the most log-probabilities that a request may ask for", at_least=0)
    logprobs_mode: str = _option(
        "raw_logprobs",
        "raw_logprobs, or processed_logprobs for those that are sampled from",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    enable_return_routed_experts: bool = _option(
        False, "report the experts that each token was sent to, for every request", shapes_programs=False
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, 'drafts, such as {"method": "ngram", "num_speculative_tokens": 3}', may_differ_by_host=True
    )
    enable_lora: bool = _option(False, "make room for adapters")
    max_loras: int = _option(1, "adapters in a step")
    max_lora_rank: int = _option(16, "the highest rank of an adapter")
    tensor_parallel_size: int = _option(1, "devices that the model is split over")
    data_parallel_size: int = _option(1, "replicas, each with its own devices")
    decode_context_parallel_size: int = _option(1, "devices that share a sequence's cache")
    enable_expert_parallel: bool = _option(False, "give each device whole experts, and not a slice of each")
    capture_collectives: bool = _option(False, "keep the collectives among GPUs inside CUDA graphs")
    use_tqdm_on_load: bool = _option(True, None, shapes_programs=False, may_differ_by_host=True)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "EngineConfig":
        """Reads `LLM`'s arguments, which may include those of vLLM's options that can't change a result."""
        own = without_inert(arguments, ENGINE_OPTIONS)
        if unknown := sorted(own.keys() - {field.name for field in dataclasses.fields(cls)}):
            raise TypeError(f"{unknown[0]} is not an option of jax-runner")
        return cls(**own)

    @property
    def speculation(self) -> SpeculativeConfig:
        return read_speculative_config(self.speculative_config)

    @property
    def has_cache_size(self) -> bool:
        """Whether the user gave the cache's size, which overrides `gpu_memory_utilization`."""
        return self.kv_cache_memory_bytes is not None or self.num_gpu_blocks_override is not None

    @property
    def num_devices(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    def shared_by_hosts(self) -> dict[str, Any]:
        """Returns the options that all of an engine's processes must have alike. The others only choose the model."""
        names = [field.name for field in dataclasses.fields(self) if not field.metadata["may_differ_by_host"]]
        drafts = self.speculation._replace(model=None, revision=None)
        return {name: getattr(self, name) for name in names} | {"speculative_config": drafts}

    def __post_init__(self) -> None:
        if self.kv_cache_dtype is None:
            self._set("kv_cache_dtype", "auto")
        for field in dataclasses.fields(self):
            self._check_by_type(field)
        self._set("seed", self.seed or 0)
        self._check_sources()
        self._check_sizes()
        self._check_features()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_by_type(self, field: dataclasses.Field[Any]) -> None:
        value = getattr(self, field.name)
        if field.type is bool and field.metadata["help"]:
            checks.flag(field.name, value)
        elif field.type is int or (field.type == int | None and value is not None):
            value = checks.integer(field.name, value, field.metadata["at_least"])
            self._set(field.name, value)
        if field.metadata["choices"] is not None:
            checks.one_of(field.name, value, field.metadata["choices"])

    def _check_sources(self) -> None:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            kinds = str | os.PathLike | None
            checks.instance("tokenizer", self.tokenizer, kinds, "a Hub name, a folder or a fast tokenizer")
        checks.instance("revision", self.revision, str | None, "a string")
        checks.instance("tokenizer_revision", self.tokenizer_revision, str | None, "a string")
        checks.instance("download_dir", self.download_dir, str | os.PathLike | None, "a folder")
        if self.tokenizer_revision is not None and hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError(f"tokenizer_revision={self.tokenizer_revision!r} applies to a tokenizer on the Hub")
        checks.instance("hf_overrides", self.hf_overrides, Mapping | None, "a dictionary")
        checks.instance("pooler_config", self.pooler_config, Mapping | None, "a dictionary")
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise ValueError(f"tokenizer={self.tokenizer!r} and skip_tokenizer_init=True contradict each other")

    def _check_sizes(self) -> None:
        if self.gpu_memory_utilization is not None:
            checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        if self.token_buckets is not None:
            checks.instance("token_buckets", self.token_buckets, list | tuple | range, "a list of integers")
            if not self.token_buckets:
                raise ValueError("token_buckets must hold at least one size")
            most = self.max_num_batched_tokens or math.inf
            sizes = [checks.integer("each of token_buckets", size, 1, most) for size in self.token_buckets]
            self._set("token_buckets", sizes)

    def _check_features(self) -> None:
        from ..attention.kernels.backends import check_backend_name

        checks.instance("attention_backend", self.attention_backend, str, "a string")
        check_backend_name(self.attention_backend)
        num_drafts = self.speculation.num_drafts
        max_tokens = self.max_num_batched_tokens or max(self.token_buckets or [0])
        if 0 < max_tokens <= num_drafts:
            raise ValueError(f"max_num_batched_tokens={max_tokens} has no room for a token and its {num_drafts} drafts")
        lora_sizes = f"max_loras={self.max_loras} and max_lora_rank={self.max_lora_rank}"
        has_lora_sizes = self.max_loras != EngineConfig.max_loras or self.max_lora_rank != EngineConfig.max_lora_rank
        if has_lora_sizes and not self.enable_lora:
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
