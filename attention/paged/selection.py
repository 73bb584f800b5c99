"""Chooses paged attention's backend, by the rules of `Operation`."""

import dataclasses
import functools
import operator
from collections.abc import Collection

import jax

from ..kernels.backends import KernelBackend
from ..kernels.operation import Operation, TrialRunner
from ..metadata import MAX_DECODE_QUERY_LEN
from .config import AttentionConfig
from .suite import trials

ATTENTION = Operation[AttentionConfig, KernelBackend](
    name="attention", package=__package__, backend_type=KernelBackend, trials=trials
)


def select_backend(
    config: AttentionConfig,
    name: str = "auto",
    device: jax.Device | None = None,
    *,
    decode_query_lens: Collection[int] = (1, MAX_DECODE_QUERY_LEN),
    run_trial: TrialRunner = operator.call,
) -> AttentionConfig:
    """Returns the config with a backend that works on the device, which is JAX's first by default.

    Each `decode_query_len` has a decode kernel of its own, and the trial runs those of `decode_query_lens`. If the
    config isn't causal, 0 tries an encoder's step, and any other length tries cross-attention too.
    """
    least = 1 if config.is_causal else 0
    if not decode_query_lens or not all(least <= length <= MAX_DECODE_QUERY_LEN for length in decode_query_lens):
        raise ValueError(f"decode_query_lens must hold {least} to {MAX_DECODE_QUERY_LEN}, not {decode_query_lens}")
    operation = dataclasses.replace(ATTENTION, trials=functools.partial(trials, decode_query_lens=decode_query_lens))
    return config.with_backend(operation.select(config, name, device, run_trial))
