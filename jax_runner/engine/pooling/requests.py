"""Requests for embeddings, classes and scores, and their results. Running them is left to a client."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...utils import checks
from ..inputs.input_processor import InputProcessor, one_each
from ..inputs.prompt_reader import TokenizedPrompt
from ..inputs.prompts import as_prompt_list
from ..inputs.tokenization import Tokenization, read_tokenization
from ..params import PoolingParams
from ..records import PoolingValues
from ..request import Request, RequestGroup
from .named_prompts import NamedPrompts, text_of, with_prefix
from .pairs import PairReader, Pairs
from .results import Pooled, PoolingOutput, PoolingRequestOutput, ScoringOutput, ScoringRequestOutput

type Similarity = Callable[[np.ndarray, np.ndarray], Any]

_MIN_NORM = 1e-8  # as in PyTorch's cosine
# By sentence-transformers' names. Distances are negated, so that a higher score is always a better match.
_SIMILARITIES: dict[str, Similarity] = {
    "cosine": lambda one, other: one @ other / max(float(np.linalg.norm(one) * np.linalg.norm(other)), _MIN_NORM),
    "dot": np.dot,
    "euclidean": lambda one, other: -np.linalg.norm(one - other),
    "manhattan": lambda one, other: -np.abs(one - other).sum(),
}


class PoolingShape(NamedTuple):
    """The model's pooling task, the size of its result, and the checkpoint's defaults for it."""

    task: str  # "embed" or "classify"
    size: int  # dimensions or labels
    use_activation: bool  # unless a request says otherwise
    prompts: NamedPrompts
    padding_id: int | None = None  # left off the end of a prompt
    truncate_dim: int | None = None  # the dimensions that are kept unless a request says otherwise; None: all
    similarity: str = "cosine"
    normalizes_tokens: bool = True  # whether token embeddings are normalised, unless a request says otherwise
    first_module: str | None = None  # the folder of the checkpoint's first module after its pooling; None: it has none


class _Input(NamedTuple):
    prompt: TokenizedPrompt
    pooling: PoolingValues


class PrefillJob[Output](NamedTuple):
    """Requests that end with their prompts, which any client can run, and a function that gives their results."""

    groups: list[RequestGroup]
    outputs: Callable[[], list[Output]]  # to be called once all the groups have finished


class PoolingProcessor:
    """Checks the arguments of the calls that pool, and makes their requests."""

    def __init__(self, input_processor: InputProcessor, shape: PoolingShape | None) -> None:
        self.shape = shape  # None: the model doesn't pool
        self.input_processor = input_processor
        self.reader = input_processor.reader.for_pooling()
        self._pair_reader = PairReader(self.reader)

    def process(
        self,
        prompts: Any,  # one, or a list
        params: Any = None,  # one for all, or a list
        loras: Any = None,  # one for all, or a list
        *,
        task: str | None = None,  # None: the model's own
        priority: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestGroup]:
        shape = self._check_task(task)
        prompts = as_prompt_list(prompts)
        each_params = list(map(self._read_params, one_each("pooling_params", params, len(prompts))))
        tokenization = read_tokenization(tokenization_kwargs)
        texts = []
        for index, (prompt, own) in enumerate(zip(prompts, each_params, strict=True)):
            prefix = shape.prompts.choose(own.prompt_name)
            texts.append(self._read_text(f"prompt {index}", prompt, prefix, own, tokenization))
        return self._make_groups(texts, loras, priority)

    def process_pairs(
        self,
        queries: Any,  # one, or one for each document
        documents: Any,
        params: Any = None,
        lora: Any = None,
        *,
        priority: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> PrefillJob[ScoringRequestOutput]:
        """Makes `score`'s job. A cross-encoder reads each pair; an embedding model reads each text, to be compared."""
        shape = self._require_shape()
        if shape.task == "classify" and shape.size != 1:
            raise ValueError(f"score needs a classifier with one label, and this one has {shape.size}; use classify")
        pairs = Pairs(queries, documents)
        params = self._read_params(params)
        tokenization = read_tokenization(tokenization_kwargs)
        if shape.task == "classify":
            inputs = [self._read_pair(index, *pair, params, tokenization) for index, pair in enumerate(pairs.texts())]
            return classifier_job(self._make_groups(inputs, lora, priority))
        query_prefix, document_prefix = shape.prompts.choose_pair(params.prompt_name)
        roles = ("query", query_prefix, pairs.queries), ("document", document_prefix, pairs.documents)
        inputs = [
            self._read_text(f"{role} {index}", text, prefix, params, tokenization)
            for role, prefix, texts in roles
            for index, text in enumerate(texts)
        ]
        groups = self._make_groups(inputs, lora, priority)
        return PrefillJob(groups, lambda: compare(pairs.match(pooled_outputs(groups)), _SIMILARITIES[shape.similarity]))

    def _read_text(
        self, name: str, prompt: Any, prefix: str, params: PoolingParams, tokenization: Tokenization
    ) -> _Input:
        if text_of(prompt) is not None:
            self._require_shape().prompts.check_text(name, params.prompt_name)
        elif params.prompt_name:
            raise ValueError(f"{name} is not text, so it can't have prompt_name={checks.brief(params.prompt_name)}")
        else:
            prefix = ""
        tokenized = self.reader.read(name, with_prefix(prefix, prompt), tokenization, min_output_tokens=0)
        return _Input(tokenized, self._pooling_values(params, prefix, tokenization))

    def _read_pair(
        self, index: int, query: str, document: str, params: PoolingParams, tokenization: Tokenization
    ) -> _Input:
        prompts = self._require_shape().prompts
        prefix = prompts.choose(params.prompt_name)
        prompts.check_text(f"pair {index}", params.prompt_name)
        tokenized = self._pair_reader.read(index, prefix + query, document, tokenization)
        return _Input(tokenized, self._pooling_values(params, prefix, tokenization))

    def _make_groups(self, inputs: Sequence[_Input], loras: Any, priority: Any) -> list[RequestGroup]:
        padding_id = self._require_shape().padding_id
        prompts = [_without_padding(one.prompt, padding_id) for one in inputs]
        return self.input_processor.make_prefill_only(prompts, [one.pooling for one in inputs], loras, priority)

    def _require_shape(self) -> PoolingShape:
        if self.shape is None:
            raise ValueError('this model only generates; for the embedding of its last token, pass runner="pooling"')
        return self.shape

    def _check_task(self, task: str | None) -> PoolingShape:
        shape = self._require_shape()
        checks.one_of("the pooling task", task, ("embed", "classify", None))
        if task not in (None, shape.task):
            advice = 'pass convert="embed" to leave its classifier out' if task == "embed" else "it has no classifier"
            raise ValueError(f"this model can {shape.task}, but not {task}; {advice}")
        return shape

    def _read_params(self, params: PoolingParams | None) -> PoolingParams:
        """Returns a checked copy."""
        checks.instance("pooling_params", params, PoolingParams | None, "a PoolingParams")
        params = PoolingParams() if params is None else params.clone()
        shape = self._check_task(params.task)
        if params.dimensions is not None and shape.task != "embed":
            raise ValueError(f"dimensions={params.dimensions} applies to embeddings, and this model classifies")
        checks.optional_integer("dimensions", params.dimensions, 1, shape.size)
        return params

    def _pooling_values(self, params: PoolingParams, prefix: str, tokenization: Tokenization) -> PoolingValues:
        shape = self._require_shape()
        return PoolingValues(
            dimensions=params.dimensions or min(shape.truncate_dim or shape.size, shape.size),
            use_activation=shape.use_activation if params.use_activation is None else params.use_activation,
            # sentence-transformers doesn't normalise what truncate_dim leaves, unless its caller asks.
            cuts_last=params.dimensions is None and params.use_activation is None,
            num_unpooled=shape.prompts.count_unpooled(prefix, self.reader, tokenization.add_special_tokens),
        )


def pooled_outputs(groups: Sequence[RequestGroup]) -> list[Pooled]:
    """Returns the results of finished groups, and raises if one has failed."""
    outputs = []
    for index, group in enumerate(groups):
        [request] = group.requests
        if request.completion.pooled is None:
            raise RuntimeError(f"prompt {index} can't be read: {request.completion.error}")
        outputs.append(result_of(request, request.completion.pooled))
    return outputs


def result_of(request: Request, data: np.ndarray) -> Pooled:
    return PoolingRequestOutput(
        request_id=request.id,
        outputs=PoolingOutput(data),
        prompt_token_ids=request.prompt_ids,
        num_cached_tokens=request.num_cached_tokens or 0,
    )


def _without_padding(prompt: TokenizedPrompt, padding_id: int | None) -> TokenizedPrompt:
    """Drops trailing padding, even if it is also EOS: transformers' decoders classify by the token before it."""
    length = len(prompt.token_ids)
    while length > 1 and prompt.token_ids[length - 1] == padding_id:
        length -= 1
    return prompt if length == len(prompt.token_ids) else prompt._replace(token_ids=prompt.token_ids[:length])


def classifier_job(groups: list[RequestGroup]) -> PrefillJob[ScoringRequestOutput]:
    """Returns a job whose scores are the results of a classifier with one label."""
    return PrefillJob(groups, lambda: list(map(ScoringRequestOutput.from_base, pooled_outputs(groups))))


def compare(pairs: Iterable[tuple[Pooled, Pooled]], similarity: Similarity) -> list[ScoringRequestOutput]:
    """Scores each pair of embeddings, a query's and a document's."""
    outputs = []
    for query, document in pairs:
        score = similarity(query.outputs.data.astype(np.float64), document.outputs.data.astype(np.float64))
        output = ScoringRequestOutput(
            request_id=f"{query.request_id}_{document.request_id}",
            outputs=ScoringOutput(float(np.float32(score))),
            prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
            num_cached_tokens=query.num_cached_tokens + document.num_cached_tokens,
        )
        outputs.append(output)
    return outputs
