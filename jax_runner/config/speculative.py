"""Reads `speculative_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..utils import checks

_DEFAULT_NGRAM = 5  # vLLM's
_MAX_NGRAM = 32


class SpeculativeConfig(NamedTuple):
    num_drafts: int = 0
    ngram_sizes: range = range(0)
    model: Any = None  # a name, a folder or a model; None for n-grams
    revision: str | None = None
    quantization: str | None = None  # the draft model's own


def read_speculative_config(config: Mapping[str, Any] | None) -> SpeculativeConfig:
    if config is None:
        return SpeculativeConfig()
    from ..attention.metadata import MAX_DECODE_QUERY_LEN

    checks.instance("speculative_config", config, Mapping, "a dictionary")
    given = {name: value for name, value in config.items() if value is not None}
    if isinstance(given.get("model"), str) and given["model"] == "ngram":  # vLLM's other spelling
        given.setdefault("method", given.pop("model"))
    method = given.pop("method", "draft_model" if "model" in given else None)
    checks.one_of("speculative_config's method", method, ("ngram", "draft_model"))
    count = checks.integer(
        "num_speculative_tokens", given.pop("num_speculative_tokens", None), 1, MAX_DECODE_QUERY_LEN - 1
    )
    known = ("prompt_lookup_min", "prompt_lookup_max") if method == "ngram" else ("model", "revision", "quantization")
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"speculative_config has {unknown[0]!r}; with method {method!r} it takes {' and '.join(known)}"
        )
    if method == "draft_model":
        if "model" not in given:
            raise ValueError("speculative_config needs a 'model' for the method 'draft_model'")
        checks.instance("speculative_config's revision", given.get("revision"), str | None, "a string")
        own = {name: given.get(name) for name in known}
        return SpeculativeConfig(count, range(0), **own)
    sizes = {name: checks.integer(name, size, 1, _MAX_NGRAM) for name, size in given.items()}
    shortest, longest = (sizes.get(name, next(iter(sizes.values()), _DEFAULT_NGRAM)) for name in known)
    if shortest > longest:
        raise ValueError(f"prompt_lookup_min={shortest} must be at most prompt_lookup_max={longest}")
    return SpeculativeConfig(count, range(shortest, longest + 1))
