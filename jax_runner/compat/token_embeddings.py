"""vLLM's task "token_embed": a vector for each token or chunk, made on the host from the last hidden states."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.inputs.input_processor import one_each
from ..engine.inputs.named_prompts import NO_PROMPT
from ..engine.inputs.prompt_reader import TokenizedPrompt
from ..engine.inputs.tokenization import read_tokenization
from ..engine.outputs.pooling_results import PoolingOutput, PoolingRequestOutput, ScoringOutput, ScoringRequestOutput
from ..engine.params import PoolingParams
from ..entrypoints.llm import LLM
from ..utils import checks
from .pooling_params import TOKEN_EMBED, CompatPoolingParams

_MIN_NORM = 1e-12  # PyTorch's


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
    """Its `outputs.data` is [tokens or chunks, dimensions]."""

    late_chunking: LateChunkingMetadata | None = None


def embed_tokens(
    llm: LLM,
    prompts: Any,
    pooling_params: Any = None,  # one for all, or a list
    *,
    use_tqdm: bool = True,
    lora_request: Any = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
) -> list[TokenEmbeddingOutput]:
    tokenization = read_tokenization(tokenization_kwargs)
    tokenized = llm._input_processor.reader.for_pooling().read_all(prompts, tokenization)
    each_params = [_complete_params(llm, one) for one in one_each("pooling_params", pooling_params, len(tokenized))]
    chunkings = [
        _find_chunks(llm, f"prompt {index}", prompt, params, tokenization.add_special_tokens)
        for index, (prompt, params) in enumerate(zip(tokenized, each_params, strict=True))
    ]
    states = llm.hidden_states(list(map(_as_ids, tokenized)), use_tqdm=use_tqdm, lora_request=lora_request)
    return [
        TokenEmbeddingOutput(
            request_id=str(index),
            outputs=PoolingOutput(_vectors(states[index][0], each_params[index], chunkings[index])),
            prompt_token_ids=prompt.token_ids,
            num_cached_tokens=0,
            late_chunking=chunkings[index],
        )
        for index, prompt in enumerate(tokenized)
    ]


def score_by_tokens(
    llm: LLM, pairs: Sequence[tuple[Any, Any]], *, pooling_params: PoolingParams | None = None, **options: Any
) -> list[ScoringRequestOutput]:
    """ColBERT's MaxSim: the sum, over the query's tokens, of each one's best match in the document."""
    queries = [query for query, _ in pairs]
    if all(query is queries[0] for query in queries):
        queries = queries[:1]
    embedded = embed_tokens(llm, [*queries, *(document for _, document in pairs)], pooling_params, **options)
    outputs = []
    for index, document in enumerate(embedded[len(queries) :]):
        query = embedded[index % len(queries)]
        similarities = query.outputs.data @ document.outputs.data.T
        output = ScoringRequestOutput(
            request_id=f"{query.request_id}_{document.request_id}",
            outputs=ScoringOutput(float(similarities.max(axis=1).sum())),
            prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
            num_cached_tokens=0,
        )
        outputs.append(output)
    return outputs


def _complete_params(llm: LLM, given: PoolingParams | None) -> CompatPoolingParams:
    """A checked copy, with the model's defaults."""
    checks.instance("pooling_params", given, PoolingParams | None, "a PoolingParams")
    given = given or PoolingParams()
    config = llm._runner.plan.config
    assert config.pooler is not None
    checks.one_of("the pooling task", given.task, (TOKEN_EMBED, None))
    checks.one_of(f"with the task {TOKEN_EMBED!r}, prompt_name", given.prompt_name, (None, NO_PROMPT))
    if layers := config.pooler.layers:
        raise ValueError(
            f"the task {TOKEN_EMBED!r} can't apply the checkpoint's module {layers[0].folder} to each token"
        )
    return CompatPoolingParams(
        use_activation=config.pooler.normalizes_tokens if given.use_activation is None else given.use_activation,
        dimensions=checks.optional_integer("dimensions", given.dimensions, 1, config.hidden_size),
        late_chunking_params=getattr(given, "late_chunking_params", None),
    )


def _as_ids(prompt: TokenizedPrompt) -> dict[str, Any]:
    fields: dict[str, Any] = {"prompt_token_ids": prompt.token_ids, "cache_salt": prompt.cache_salt}
    if prompt.first_text_len is not None:
        fields["token_type_ids"] = [0] * prompt.first_text_len + [1] * (len(prompt.token_ids) - prompt.first_text_len)
    return fields


def _find_chunks(
    llm: LLM, name: str, prompt: TokenizedPrompt, params: CompatPoolingParams, add_special_tokens: bool
) -> LateChunkingMetadata | None:
    if params.late_chunking_params is None:
        return None
    encoding = llm._input_processor.reader.tokenizer(
        prompt.text or "", add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
    )
    if encoding["input_ids"] != prompt.token_ids:
        raise ValueError(f"late chunking needs {name} as text, neither truncated nor changed before it is tokenized")
    size = params.late_chunking_params.chunk_size
    num_tokens = len(prompt.token_ids)
    chunks = []
    for start in range(0, num_tokens, size):
        stop = min(start + size, num_tokens)
        spans = [(first, last) for first, last in encoding["offset_mapping"][start:stop] if first < last]
        chunks.append(LateChunk((start, stop), (spans[0][0], spans[-1][1]) if spans else None))
    return LateChunkingMetadata(size, num_tokens, chunks)


def _vectors(states: np.ndarray, params: PoolingParams, chunking: LateChunkingMetadata | None) -> np.ndarray:
    """`states` is [tokens, hidden]."""
    if chunking is not None:
        states = np.stack([states[slice(*chunk.token_range)].mean(axis=0) for chunk in chunking.chunks])
    vectors = states[:, : params.dimensions]
    if not params.use_activation:
        return vectors
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
