"""vLLM's task "token_embed": a vector for each token or chunk, made on the host from the last hidden states."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...utils import checks
from ..inputs.input_processor import one_each
from ..inputs.prompt_reader import TokenizedPrompt
from ..inputs.tokenization import read_tokenization
from ..outputs.prompt_outputs import HiddenStates
from ..params import PoolingParams
from .named_prompts import NO_PROMPT
from .pairs import Pairs
from .prompt_values import HiddenShape, values_job
from .requests import PoolingProcessor, PrefillJob, compare
from .results import PoolingOutput, PoolingRequestOutput, ScoringRequestOutput

TOKEN_EMBED = "token_embed"
_MIN_NORM = 1e-12  # PyTorch's


@dataclasses.dataclass(frozen=True)
class LateChunkingParams:
    chunk_size: int  # in tokens, special ones included

    def __post_init__(self) -> None:
        checks.integer("chunk_size", self.chunk_size, 1)


@dataclasses.dataclass(kw_only=True, slots=True)
class TokenPoolingParams(PoolingParams):
    """`PoolingParams` that may also ask for token embeddings. It is `vllm.PoolingParams`."""

    late_chunking_params: LateChunkingParams | None = None  # None: a vector for each token

    def __post_init__(self) -> None:
        chunking = self.late_chunking_params
        checks.instance("late_chunking_params", chunking, LateChunkingParams | None, "a LateChunkingParams")
        if chunking is not None:
            # The engine's own pooling refuses this task, where it would overlook the field.
            checks.one_of("with late_chunking_params, task", self.task, (TOKEN_EMBED, None))
            self.task = TOKEN_EMBED
        checks.one_of("task", self.task, ("embed", "classify", TOKEN_EMBED, None))
        checks.instance("use_activation", self.use_activation, bool | None, "True or False")
        self.dimensions = checks.optional_integer("dimensions", self.dimensions, 1)


@dataclasses.dataclass(frozen=True)
class LateChunk:
    token_range: tuple[int, int]
    char_range: tuple[int, int] | None  # None: it has only special tokens


@dataclasses.dataclass(frozen=True)
class LateChunkingMetadata:
    chunk_size: int
    input_tokens: int
    chunks: list[LateChunk]


@dataclasses.dataclass(kw_only=True, repr=False)
class TokenEmbeddingOutput(PoolingRequestOutput[PoolingOutput]):
    """A result whose `outputs.data` is [tokens or chunks, dimensions]."""

    late_chunking: LateChunkingMetadata | None = None


class TokenEmbedder:
    def __init__(self, pooling: PoolingProcessor, hidden: HiddenShape) -> None:
        assert pooling.shape is not None
        self._pooling = pooling
        self._shape = pooling.shape
        self._hidden = hidden

    def embedding_job(
        self, prompts: Any, params: Any, loras: Any, tokenization_kwargs: Mapping[str, Any] | None
    ) -> PrefillJob[TokenEmbeddingOutput]:
        tokenization = read_tokenization(tokenization_kwargs)
        tokenized = self._pooling.reader.read_all(prompts, tokenization)
        each_params = list(map(self._read_params, one_each("pooling_params", params, len(tokenized))))
        chunkings = [
            self._find_chunks(f"prompt {index}", prompt, own, tokenization.add_special_tokens)
            for index, (prompt, own) in enumerate(zip(tokenized, each_params, strict=True))
        ]
        last = functools.partial(HiddenStates, layers=(self._hidden.num_layers,), hidden_size=self._hidden.hidden_size)
        groups, all_states = values_job(self._pooling.input_processor, tokenized, last, loras)

        def outputs() -> list[TokenEmbeddingOutput]:
            return [
                TokenEmbeddingOutput(
                    request_id=str(index),
                    outputs=PoolingOutput(_vectors(states[0], each_params[index], chunkings[index])),
                    prompt_token_ids=tokenized[index].token_ids,
                    num_cached_tokens=0,
                    late_chunking=chunkings[index],
                )
                for index, states in enumerate(all_states())
            ]

        return PrefillJob(groups, outputs)

    def scoring_job(
        self, pairs: Pairs, params: PoolingParams | None, loras: Any, tokenization_kwargs: Mapping[str, Any] | None
    ) -> PrefillJob[ScoringRequestOutput]:
        groups, embeddings = self.embedding_job([*pairs.queries, *pairs.documents], params, loras, tokenization_kwargs)
        return PrefillJob(groups, lambda: compare(pairs.match(embeddings()), _max_sim))

    def _read_params(self, given: PoolingParams | None) -> TokenPoolingParams:
        """Returns a checked copy, with the model's defaults."""
        checks.instance("pooling_params", given, PoolingParams | None, "a PoolingParams")
        given = given or PoolingParams()
        checks.one_of("the pooling task", given.task, (TOKEN_EMBED, None))
        checks.one_of(f"with the task {TOKEN_EMBED!r}, prompt_name", given.prompt_name, (None, NO_PROMPT))
        if (module := self._shape.first_module) is not None:
            raise ValueError(f"the task {TOKEN_EMBED!r} can't apply the checkpoint's module {module} to each token")
        return TokenPoolingParams(
            use_activation=self._shape.normalizes_tokens if given.use_activation is None else given.use_activation,
            dimensions=checks.optional_integer("dimensions", given.dimensions, 1, self._hidden.hidden_size),
            late_chunking_params=getattr(given, "late_chunking_params", None),
        )

    def _find_chunks(
        self, name: str, prompt: TokenizedPrompt, params: TokenPoolingParams, add_special_tokens: bool
    ) -> LateChunkingMetadata | None:
        if params.late_chunking_params is None:
            return None
        encoding = self._pooling.reader.tokenizer(
            prompt.text or "", add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        if encoding["input_ids"] != prompt.token_ids:
            raise ValueError(
                f"late chunking needs {name} as text, neither truncated nor changed before it is tokenized"
            )
        size = params.late_chunking_params.chunk_size
        num_tokens = len(prompt.token_ids)
        chunks = []
        for start in range(0, num_tokens, size):
            stop = min(start + size, num_tokens)
            spans = [(first, last) for first, last in encoding["offset_mapping"][start:stop] if first < last]
            chunks.append(LateChunk((start, stop), (spans[0][0], spans[-1][1]) if spans else None))
        return LateChunkingMetadata(size, num_tokens, chunks)


def _max_sim(query: np.ndarray, document: np.ndarray) -> float:
    """Returns ColBERT's score: the sum, over the query's tokens, of each one's best match in the document."""
    return (query @ document.T).max(axis=1).sum()


def _vectors(states: np.ndarray, params: PoolingParams, chunking: LateChunkingMetadata | None) -> np.ndarray:
    """Turns [tokens, hidden] states into [tokens or chunks, dimensions] embeddings."""
    if chunking is not None:
        states = np.stack([states[slice(*chunk.token_range)].mean(axis=0) for chunk in chunking.chunks])
    vectors = states[:, : params.dimensions]
    if not params.use_activation:
        return vectors
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
