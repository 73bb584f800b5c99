"""Engine options as vLLM's scripts give them, and their translation into `LLM`'s."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

from ..config.engine_args import OBJECT, EngineArgs
from ..engine.pooling.reranking import AnswerTokens
from ..engine.pooling.token_embeddings import TOKEN_EMBED
from ..utils import checks

logger = logging.getLogger("jax_runner")

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"  # vLLM's
_VLLM_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN", "CPU_ATTN")
_INERT_FOR_DRAFTS = ("enforce_eager", "max_model_len")
_NONE_IS_THE_DEFAULT = ("async_scheduling", "block_size", "enable_prefix_caching")  # in vLLM
_TWO_WAY = "from_2_way_softmax"
_CONVERSION_FIELDS = ("architectures", "classifier_from_token", "is_original_qwen3_reranker", "method")


class PoolerConfig(dict[str, Any]):
    """vLLM's class as a dictionary. The engine refuses the fields that aren't built."""


@dataclasses.dataclass(kw_only=True)
class ProfilerConfig:
    """vLLM's settings for its profiler. The trace is JAX's, whatever the fields are called."""

    profiler: str | None = None
    torch_profiler_dir: str = ""
    delay_iterations: int = 0
    max_iterations: int = 0

    def __post_init__(self) -> None:
        checks.one_of("profiler_config's profiler", self.profiler, ("torch", None))
        for name in ("delay_iterations", "max_iterations"):
            if value := getattr(self, name):
                raise ValueError(
                    f"profiler_config's {name}={checks.brief(value)} is not supported; leave it at 0. "
                    "A trace holds every step from start_profile() to stop_profile()."
                )


def read_profile_folder(config: ProfilerConfig | Mapping[str, Any] | None) -> str:
    checks.instance("profiler_config", config, ProfilerConfig | Mapping | None, "a ProfilerConfig or a dictionary")
    config = config if isinstance(config, ProfilerConfig) else ProfilerConfig(**config or {})
    return config.torch_profiler_dir or "jax-runner-profile"


@dataclasses.dataclass
class CompatEngineArgs(EngineArgs):
    model: Any = DEFAULT_MODEL
    profiler_config: Any = dataclasses.field(default=None, kw_only=True)

    @staticmethod
    def add_cli_args[Parser: argparse.ArgumentParser](parser: Parser) -> Parser:
        EngineArgs.add_cli_args(parser)
        reading: Mapping[str, Any] = OBJECT
        parser.add_argument("--profiler-config", help="its torch_profiler_dir is where traces go", **reading)
        parser.set_defaults(model=DEFAULT_MODEL)
        return parser


def translate_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = _without(given, *(name for name in _NONE_IS_THE_DEFAULT if given.get(name) is None))
    # Scripts set it to start sooner. Compiling at first use does that, and running operation by operation doesn't.
    checks.instance("enforce_eager", options.pop("enforce_eager", None), bool | None, "True or False")
    if options.get("attention_backend") in (None, *_VLLM_BACKENDS):
        options["attention_backend"] = "auto"
    if str(dtype := options.get("dtype")).startswith("torch."):
        options["dtype"] = str(dtype).removeprefix("torch.")
    if isinstance(drafts := options.get("speculative_config"), Mapping):
        options["speculative_config"] = _without(drafts, *_INERT_FOR_DRAFTS)
    if isinstance(overrides := options.get("hf_overrides"), Mapping) and "max_model_len" in overrides:
        options["hf_overrides"] = _without(overrides, "max_model_len")
        if options.get("max_model_len") is None:
            options["max_model_len"] = overrides["max_model_len"]
    if options.get("max_model_len") == -1:  # as much as fits
        options["max_model_len"] = None
    return options


def asks_for_token_embeddings(pooler_config: Any) -> bool:
    return isinstance(pooler_config, Mapping) and pooler_config.get("task") == TOKEN_EMBED


def as_embedding_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options of an engine that gives token embeddings, and so loads no head."""
    checks.one_of(f"with the task {TOKEN_EMBED!r}, convert", options.get("convert", "auto"), ("auto", "none", "embed"))
    return {**options, "convert": "embed", "pooler_config": _without(options["pooler_config"], "task")}


def read_answer_tokens(hf_overrides: Any) -> AnswerTokens | None:
    if not isinstance(hf_overrides, Mapping) or "classifier_from_token" not in hf_overrides:
        return None
    method = _TWO_WAY if hf_overrides.get("is_original_qwen3_reranker") else hf_overrides.get("method")
    checks.one_of("with classifier_from_token, the method of hf_overrides", method, (_TWO_WAY,))
    match hf_overrides["classifier_from_token"]:
        case [str(no), str(yes)] if no != yes:
            return AnswerTokens(no, yes)
        case other:
            raise ValueError(f"classifier_from_token must be two tokens, for no and yes, not {checks.brief(other)}")


def as_language_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns options that keep the model's head, where vLLM would make a classifier from two of its rows."""
    if options.get("pooler_config") is not None:
        raise ValueError("pooler_config is not supported with classifier_from_token; give score its pooling_params")
    overrides = _without(options["hf_overrides"], *_CONVERSION_FIELDS)
    own = {"runner": "generate", "convert": "auto", "logprobs_mode": "processed_logprobs", "hf_overrides": overrides}
    return {**options, **own}


def check_environment() -> None:
    """Refuses or warns of those of vLLM's variables that a script would depend on, and that have no effect here."""
    if (size := os.environ.get("VLLM_DP_SIZE", "1")) != "1":
        raise ValueError(
            f"VLLM_DP_SIZE={size} is not supported; one LLM holds all replicas, so give it data_parallel_size={size}"
        )
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0":
        logger.warning("VLLM_BATCH_INVARIANT has no effect: a run repeats exactly, but batching can change rounding")


def _without(mapping: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}
