"""What a request reads out of its prompt as the chunks pass: log-probabilities or hidden states."""

import abc
from collections.abc import Sequence

import numpy as np

from ..records import LogprobsArrays, SampledBatch
from .results import Logprob, TokenLogprobs
from .vocabulary import CONTEXT_TOKENS, Vocabulary


def read_logprobs(
    token: int, arrays: LogprobsArrays, index: int, top: int, vocabulary: Vocabulary | None, context: Sequence[int]
) -> TokenLogprobs:
    """Returns one position's log-probabilities. `context` is the last few tokens before it."""
    text = None if vocabulary is None else vocabulary.decode_token(token, context)
    entries = {token: Logprob(float(arrays.logprobs[index]), int(arrays.ranks[index]), text)}
    top_tokens = zip(arrays.top_ids[index, :top].tolist(), arrays.top_logprobs[index, :top].tolist(), strict=True)
    for rank, (top_id, logprob) in enumerate(top_tokens, 1):
        text = None if vocabulary is None else vocabulary.decode_token(top_id, context)
        entries[top_id] = Logprob(logprob, rank, text)
    return entries


class PromptOutput(abc.ABC):
    layers: tuple[int, ...] = ()  # whose hidden states it needs; with none, it needs logprobs

    def __init__(self, num_wanted: int) -> None:
        self.num_known = 0  # positions
        self._num_wanted = num_wanted

    @property
    def is_pending(self) -> bool:
        return self.num_known < self._num_wanted

    def restart(self) -> None:
        self.num_known = 0

    def take(self, sampled: SampledBatch, first_token: int, chunk: range) -> None:
        """Stores a chunk's values. Positions that come again are ignored: LongRoPE may have changed their factors."""
        start = max(chunk.start, self.num_known)
        stop = min(chunk.stop, self._num_wanted)
        if start < stop:
            offset = first_token - chunk.start
            self._store(sampled, tokens=slice(start + offset, stop + offset), positions=slice(start, stop))
            self.num_known = stop

    @abc.abstractmethod
    def _store(self, sampled: SampledBatch, tokens: slice, positions: slice) -> None: ...


class PromptLogprobs(PromptOutput):
    def __init__(self, prompt_ids: list[int], top: int, vocabulary: Vocabulary | None) -> None:
        super().__init__(len(prompt_ids) - 1)
        self.entries: list[TokenLogprobs] = []  # from the second token on
        self._prompt_ids = prompt_ids
        self._top = top
        self._vocabulary = vocabulary

    def restart(self) -> None:
        super().restart()
        self.entries = []

    def _store(self, sampled: SampledBatch, tokens: slice, positions: slice) -> None:
        assert sampled.prompt_logprobs is not None
        entries = []
        for index, position in enumerate(range(positions.start + 1, positions.stop + 1), tokens.start):
            token = self._prompt_ids[position]
            context = self._prompt_ids[max(0, position - CONTEXT_TOKENS) : position]
            entries.append(read_logprobs(token, sampled.prompt_logprobs, index, self._top, self._vocabulary, context))
        self.entries[positions] = entries


class LogprobArray(PromptOutput):
    def __init__(self, prompt_len: int) -> None:
        super().__init__(prompt_len - 1)
        self.values = np.empty(prompt_len - 1, np.float32)

    def _store(self, sampled: SampledBatch, tokens: slice, positions: slice) -> None:
        assert sampled.prompt_logprobs is not None
        self.values[positions] = sampled.prompt_logprobs.logprobs[tokens]


class HiddenStates(PromptOutput):
    def __init__(self, prompt_len: int, layers: tuple[int, ...], hidden_size: int) -> None:
        super().__init__(prompt_len)
        self.layers = layers
        self.values = np.empty((len(layers), prompt_len, hidden_size), np.float32)

    def _store(self, sampled: SampledBatch, tokens: slice, positions: slice) -> None:
        for index, layer in enumerate(self.layers):
            self.values[index, positions] = sampled.hidden_states[layer][tokens]
