"""What a request reads out of its prompt as the chunks pass: log-probabilities or hidden states."""

import abc

import numpy as np
from tokenizers import Tokenizer

from .outputs import Logprob, TokenLogprobs
from .records import HostScores, SampledBatch


def read_logprobs(token: int, scores: HostScores, row: int, top: int, tokenizer: Tokenizer | None) -> TokenLogprobs:
    found = {token: (float(scores.logprobs[row]), int(scores.ranks[row]))}
    rivals = zip(scores.top_ids[row, :top].tolist(), scores.top_logprobs[row, :top].tolist(), strict=True)
    found.update((rival, (logprob, rank)) for rank, (rival, logprob) in enumerate(rivals, 1))
    return {id_: Logprob(logprob, rank, spell(id_, tokenizer)) for id_, (logprob, rank) in found.items()}


def spell(token: int, tokenizer: Tokenizer | None) -> str | None:
    if tokenizer is None:
        return None
    # SentencePiece decoders drop the space that opens a text, so the token is read after a copy of itself.
    once, twice = (tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
    return " " + once if twice == f"{once} {once}" else once


class Readout(abc.ABC):
    layers: tuple[int, ...] = ()  # whose hidden states it needs; with none, it needs scores

    def __init__(self, num_wanted: int) -> None:
        self.num_known, self._num_wanted = 0, num_wanted  # positions

    @property
    def is_pending(self) -> bool:
        return self.num_known < self._num_wanted

    def take(self, sampled: SampledBatch, first_row: int, chunk: range) -> None:
        """Positions that a recompute brings again are ignored: LongRoPE may have changed their factors."""
        start, stop = max(chunk.start, self.num_known), min(chunk.stop, self._num_wanted)
        if start < stop:
            self._store(
                sampled, slice(first_row + start - chunk.start, first_row + stop - chunk.start), slice(start, stop)
            )
            self.num_known = stop

    @abc.abstractmethod
    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None: ...


class PromptLogprobs(Readout):
    def __init__(self, prompt_ids: list[int], top: int, tokenizer: Tokenizer | None) -> None:
        super().__init__(len(prompt_ids) - 1)
        self.entries: list[TokenLogprobs] = []  # from the second token on
        self._prompt_ids, self._top, self._tokenizer = prompt_ids, top, tokenizer

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        assert sampled.prompt_scores is not None
        self.entries[positions] = [
            read_logprobs(token, sampled.prompt_scores, row, self._top, self._tokenizer)
            for row, token in enumerate(self._prompt_ids[positions.start + 1 : positions.stop + 1], rows.start)
        ]


class LogprobArray(Readout):
    def __init__(self, prompt_len: int) -> None:
        super().__init__(prompt_len - 1)
        self.values = np.empty(prompt_len - 1, np.float32)

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        assert sampled.prompt_scores is not None
        self.values[positions] = sampled.prompt_scores.logprobs[rows]


class HiddenStates(Readout):
    def __init__(self, prompt_len: int, layers: tuple[int, ...], hidden_size: int) -> None:
        super().__init__(prompt_len)
        self.layers, self.values = layers, np.empty((len(layers), prompt_len, hidden_size), np.float32)

    def _store(self, sampled: SampledBatch, rows: slice, positions: slice) -> None:
        for index, layer in enumerate(self.layers):
            self.values[index, positions] = sampled.hidden_states[layer][rows]
