"""A step's results on their way to the host."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ..engine.records import LogprobsArrays, SampledBatch
from ..sampling.logprobs import LogprobsTensors

type Rows = Any  # a device array, or the parts of one, which np.asarray joins


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchedStep:
    """A step's results. Each array holds all replicas' parts end to end, or is None if it wasn't asked for."""

    num_attn_tokens: int
    num_input_tokens: int
    num_replicas: int
    tokens: Rows | None
    logprobs: LogprobsTensors | None
    prompt_logprobs: LogprobsTensors | None
    hidden_states: dict[int, jax.Array]  # by layer
    routed_experts: jax.Array | None
    pooled: Rows | None

    def result(self) -> list[SampledBatch]:
        return list(map(self._result_of, range(self.num_replicas)))

    def _result_of(self, replica: int) -> SampledBatch:
        def own(array: Rows) -> np.ndarray:
            whole = np.asarray(array)
            length = len(whole) // self.num_replicas
            return whole[replica * length : (replica + 1) * length]

        def own_logprobs(tensors: LogprobsTensors | None) -> LogprobsArrays | None:
            return None if tensors is None else LogprobsArrays(*map(own, tensors))

        return SampledBatch(
            token_ids=[] if self.tokens is None else own(self.tokens).tolist(),
            logprobs=own_logprobs(self.logprobs),
            prompt_logprobs=own_logprobs(self.prompt_logprobs),
            hidden_states={layer: own(states) for layer, states in self.hidden_states.items()},
            routed_experts=None if self.routed_experts is None else own(self.routed_experts),
            pooled=None if self.pooled is None else own(self.pooled),
        )
