"""Rerankers such as Qwen3-Reranker, for which a chat template makes one prompt of a query and a document."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...utils import checks
from ..inputs.chat import chat_prompts
from ..inputs.chat_template import load_chat_template
from ..inputs.input_processor import InputProcessor
from ..inputs.prompts import Prompt
from ..inputs.tokenization import AS_MANY_AS_FIT, count_added_tokens, read_tokenization, truncate, with_special_tokens
from ..params import PoolingParams, SamplingParams
from ..request import RequestGroup
from .named_prompts import NO_PROMPT
from .pairs import Pairs
from .requests import PoolingProcessor, PrefillJob, classifier_job, result_of
from .results import ScoringRequestOutput


class AnswerTokens(NamedTuple):
    """A pair's score is the probability that the model answers `yes`, if it must answer one of the two."""

    no: str
    yes: str


def reranking_job(
    pooling: PoolingProcessor,
    pairs: Pairs,
    chat_template: str | None,  # None: the two texts are joined
    answers: AnswerTokens | None,  # None: the model is a classifier
    params: PoolingParams | None,
    loras: Any,
    tokenization_kwargs: Mapping[str, Any] | None,
) -> PrefillJob[ScoringRequestOutput]:
    processor = pooling.input_processor
    prompts = _render(processor, pairs.texts(), chat_template, tokenization_kwargs)
    checks.instance("pooling_params", params, PoolingParams | None, "a PoolingParams")
    params = params or PoolingParams()
    if answers is None:
        if pooling.shape is None or (pooling.shape.task, pooling.shape.size) != ("classify", 1):
            raise ValueError("score's chat_template needs a classifier with one label, or classifier_from_token")
        params = dataclasses.replace(params, prompt_name=NO_PROMPT)  # the template makes the whole prompt
        return classifier_job(pooling.process(prompts, params, loras, tokenization_kwargs=tokenization_kwargs))

    if params.dimensions is not None or params.task not in (None, "classify"):
        raise ValueError(f"pooling_params={checks.brief(params)} applies to embeddings, and this model classifies")
    answer_ids = [_token_id(processor.tokenizer, token) for token in answers]
    one_answer = SamplingParams(max_tokens=1, allowed_token_ids=answer_ids, logprobs=2, seed=0, detokenize=False)
    tokenization = {"truncation_side": "right", **(tokenization_kwargs or {})}  # as for any pooling model
    groups = processor.process(prompts, one_answer, loras, tokenization_kwargs=tokenization)
    return PrefillJob(groups, lambda: _score_answers(groups, answer_ids, as_logit=params.use_activation is False))


def _render(
    processor: InputProcessor,
    pairs: list[tuple[str, str]],
    chat_template: str | None,
    tokenization_kwargs: Mapping[str, Any] | None,
) -> list[Prompt]:
    """Makes a prompt of each pair. The template gets two messages, whose roles are "query" and "document"."""
    source = load_chat_template(chat_template, processor.require_tokenizer())
    if source is None or not pairs:
        return [query + document for query, document in pairs]
    conversations = [
        [{"role": "query", "content": query}, {"role": "document", "content": document}] for query, document in pairs
    ]
    reader = processor.reader
    backend = reader.tokenizer.backend_tokenizer
    add_special_tokens, max_tokens, side = read_tokenization(tokenization_kwargs)
    if max_tokens == AS_MANY_AS_FIT:
        max_tokens = reader.max_model_len

    def as_prompt(chat: dict[str, Any]) -> Prompt:
        """Returns the text, for the model's own rules to read, or ids if control tokens must stay as characters."""
        token_ids = chat["prompt_token_ids"]
        if token_ids == backend.encode(chat["prompt"], add_special_tokens=False).ids:
            return chat["prompt"]
        if not add_special_tokens:
            return token_ids
        token_ids = with_special_tokens(backend, token_ids)
        if max_tokens is None or processor.generates:
            return token_ids
        # A classifier reads the special tokens, and only a text would keep them when it is cut later.
        return truncate(token_ids, max_tokens, side or reader.pooling_side, count_added_tokens(backend))

    return list(map(as_prompt, chat_prompts(processor, conversations, {"chat_template": source}, to_truncate=True)))


def _score_answers(groups: list[RequestGroup], answer_ids: list[int], as_logit: bool) -> list[ScoringRequestOutput]:
    outputs = []
    for index, group in enumerate(groups):
        [request] = group.requests
        if not request.completion.logprobs:
            raise RuntimeError(f"pair {index} can't be read: {request.completion.error}")
        no, yes = (request.completion.logprobs[0][token].logprob for token in answer_ids)
        score = np.array([yes - no if as_logit else math.exp(yes)])
        outputs.append(ScoringRequestOutput.from_base(result_of(request, score)))
    return outputs


def _token_id(tokenizer: Any, token: str) -> int:
    token_id = tokenizer.backend_tokenizer.token_to_id(token)
    if token_id is None:
        raise ValueError(f"classifier_from_token has {checks.brief(token)}, which is not a token of this model")
    return int(token_id)
