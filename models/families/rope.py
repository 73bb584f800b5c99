"""RoPE frequencies from a config's `rope_parameters`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...attention import Rope
from .fields import MAX_POSITIONS, positive_number

type Parameters = Mapping[str, Any]

_POSITIVE = (
    *("rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "factor", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)


def build_rope(parameters: Parameters, head_dim: int, max_positions: int) -> tuple[Rope, int]:
    """Returns the rotary embedding, and the longest context that it is meant for."""
    kind = parameters["rope_type"]
    if kind not in _KINDS:
        message = f"RoPE type {kind!r} is not supported; the supported types are {', '.join(_KINDS)}"
        if kind == "dynamic":
            message += f'. Up to {max_positions} tokens, hf_overrides={{"rope_scaling": None}} gives the same model'
        raise ValueError(message)
    for name in _POSITIVE:
        for value in np.ravel([] if parameters.get(name) is None else parameters[name]).tolist():
            positive_number(name, value)
    rotary_dim = head_dim if kind == "proportional" else int(head_dim * _rotated_part(parameters))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(f"config.json rotates {rotary_dim} of {head_dim} dimensions; it must be an even part of them")
    try:
        with np.errstate(all="raise"):
            unscaled = float(parameters["rope_theta"]) ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
            rope = _KINDS[kind](unscaled, parameters, max_positions)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"config.json has unusable parameters for {kind} RoPE: {error!r}") from error
    # Configs that add these two kinds often leave max_position_embeddings at the length before stretching.
    if kind in ("linear", "yarn") and parameters["factor"]:
        stretched = parameters.get("original_max_position_embeddings", max_positions) * parameters["factor"]
        max_positions = max(max_positions, int(min(stretched, MAX_POSITIONS)))
    return rope, max_positions


def _rotated_part(parameters: Parameters) -> float:
    return parameters.get("partial_rotary_factor") or 1.0


def _default(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    return Rope(_frozen(unscaled))


def _linear(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    return Rope(_frozen(unscaled / parameters["factor"]))


def _proportional(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    """Returns a RoPE whose pairs span the whole head, and whose slowest pairs don't turn."""
    is_rotated = np.arange(len(unscaled)) < int(_rotated_part(parameters) * len(unscaled))
    return Rope(_frozen(np.where(is_rotated, unscaled, 0) / (parameters.get("factor") or 1)))


def _llama3(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    rotations = unscaled * parameters["original_max_position_embeddings"] / (2 * math.pi)
    stretched = np.interp(rotations, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [1, 0])
    return Rope(_blend(unscaled, parameters["factor"], stretched))


def _yarn(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    trained_len = parameters["original_max_position_embeddings"]
    pairs = len(unscaled)
    factor = parameters["factor"] or max_positions / trained_len

    def pair_that_makes(rotations: float) -> float:
        return pairs * math.log(trained_len / (2 * math.pi * rotations), parameters["rope_theta"])

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = parameters.get("attention_factor")
    if scale is None:
        above = parameters.get("mscale")
        below = parameters.get("mscale_all_dim")
        scale = magnitude(above) / magnitude(below) if above and below else magnitude(1)
    return Rope(_blend(unscaled, factor, stretched), float(scale))


def _longrope(unscaled: np.ndarray, parameters: Parameters, max_positions: int) -> Rope:
    threshold = parameters["original_max_position_embeddings"]
    scale = parameters.get("attention_factor")
    if scale is None:
        factor = parameters.get("factor") or max_positions / threshold
        scale = math.sqrt(1 + math.log(max(factor, 1), threshold))
    short, long = (_frozen(unscaled / np.asarray(parameters[name])) for name in ("short_factor", "long_factor"))
    return Rope(short, float(scale), long, threshold)


def _blend(unscaled: np.ndarray, factor: float, stretched: np.ndarray) -> tuple[float, ...]:
    """Divides each frequency by the factor, to the degree (0 to 1) that `stretched` gives."""
    return _frozen(unscaled * (1 - stretched + stretched / factor))


def _frozen(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


_KINDS: dict[str, Callable[[np.ndarray, Parameters, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
