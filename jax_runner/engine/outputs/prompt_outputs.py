"""What a request reads out of its prompt as the chunks pass: log-probabilities or hidden states."""

import abc

import numpy as np
from tokenizers import Tokenizer

from ..records import LogprobsArrays, SampledBatch
from .results import Logprob, TokenLogprobs


def read_logprobs(token: int, arrays: LogprobsArrays, row: int, top: int, tokenizer: Tokenizer | None) -> TokenLogprobs:
    entries = {token: Logprob(float(arrays.logprobs[row]), int(arrays.ranks[row]), decode_token(token, tokenizer))}
    rivals = zip(arrays.top_ids[row, :top].tolist(), arrays.top_logprobs[row, :top].tolist(), strict=True)
    for rank, (rival, logprob) in enumerate(rivals, 1):
        text = entries[token].decoded_token if rival == token else decode_token(rival, tokenizer)
        entries[rival] = Logprob(logprob, rank, text)
    return entries


def decode_token(token: int, tokenizer: Tokenizer | None) -> str | None:
    if tokenizer is None:
        return None
    # SentencePiece decoders drop the space that opens a text, so the token is read after a copy of itself.
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    return " " + once if twice == f"{once} {once}" else once


class PromptOutput(abc.ABC):
    layers: tuple[int, ...] = ()  # whose hidden states it needs; with none, it needs logprobs

    def __init__(self, num_wanted: int) -> None:
        self.num_known = 0  # positions
        self._num_wanted = num_wanted

    @property
    def is_pending(self) -> bool:
        return self.num_known < self._num_wanted

    def take(self, sampled: SampledBatch, first_row: int, chunk: range) -> None:
        """Positions that a recompute brings again are ignored: LongRoPE may have changed their factors."""
        start = max(chunk.start, self.num_known)
        stop = min(chunk.stop, self._num_wanted)
        if start < stop:
            offset = first_row - chunk.start
            self._store(sampled, rows=slice(start + offset, stop + offset), positions=slice(start, stop))
            self.num_known = stop

    @abc.abstractmethod
    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None: ...


class PromptLogprobs(PromptOutput):
    def __init__(self, prompt_ids: list[int], top: int, tokenizer: Tokenizer | None) -> None:
        super().__init__(len(prompt_ids) - 1)
        self.entries: list[TokenLogprobs] = []  # from the second token on
        self._prompt_ids = prompt_ids
        self._top = top
        self._tokenizer = tokenizer

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        assert sampled.prompt_logprobs is not None
        self.entries[positions] = [
            read_logprobs(token, sampled.prompt_logprobs, row, self._top, self._tokenizer)
            for row, token in enumerate(self._prompt_ids[positions.start + 1 : positions.stop + 1], rows.start)
        ]


class LogprobArray(PromptOutput):
    def __init__(self, prompt_len: int) -> None:
        super().__init__(prompt_len - 1)
        self.values = np.empty(prompt_len - 1, np.float32)

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        assert sampled.prompt_logprobs is not None
        self.values[positions] = sampled.prompt_logprobs.logprobs[rows]


class HiddenStates(PromptOutput):
    def __init__(self, prompt_len: int, layers: tuple[int, ...], hidden_size: int) -> None:
        super().__init__(prompt_len)
        self.layers = layers
        self.values = np.empty((len(layers), prompt_len, hidden_size), np.float32)

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        for index, layer in enumerate(self.layers):
            self.values[index, positions] = sampled.hidden_states[layer][rows]
