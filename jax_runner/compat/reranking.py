"""Rerankers that are language models, such as Qwen3-Reranker. A template makes one prompt of a query and a document."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..engine.inputs.chat import chat_prompts
from ..engine.inputs.chat_template_file import load_chat_template
from ..engine.inputs.prompts import Prompt, as_prompt_list
from ..engine.inputs.tokenization import (
    AS_MANY_AS_FIT,
    count_added_tokens,
    read_tokenization,
    truncate,
    with_special_tokens,
)
from ..engine.outputs.pooling_results import ScoringOutput, ScoringRequestOutput
from ..engine.params import PoolingParams, SamplingParams
from ..entrypoints.llm import LLM
from ..utils import checks

_TWO_WAY = "from_2_way_softmax"
_CONVERSION_FIELDS = ("architectures", "classifier_from_token", "is_original_qwen3_reranker", "method")


class AnswerTokens(NamedTuple):
    """A pair's score is the probability that the model answers `yes`, if it must answer one of the two."""

    no: str
    yes: str


def read_answer_tokens(hf_overrides: Any) -> AnswerTokens | None:
    if not isinstance(hf_overrides, Mapping) or "classifier_from_token" not in hf_overrides:
        return None
    method = _TWO_WAY if hf_overrides.get("is_original_qwen3_reranker") else hf_overrides.get("method")
    checks.one_of("with classifier_from_token, the method of hf_overrides", method, (_TWO_WAY,))
    match hf_overrides["classifier_from_token"]:
        case [str(no), str(yes)] if no != yes:
            return AnswerTokens(no, yes)
        case other:
            raise ValueError(f"classifier_from_token must be two tokens, for no and yes, not {checks.brief(other)}")


def as_language_model(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM makes a classifier from two rows of the head. Here the head stays, and only those two tokens are allowed."""
    if options.get("pooler_config") is not None:
        raise ValueError("pooler_config is not supported with classifier_from_token; give score its pooling_params")
    overrides = {name: value for name, value in options["hf_overrides"].items() if name not in _CONVERSION_FIELDS}
    own = {"runner": "generate", "convert": "auto", "logprobs_mode": "processed_logprobs", "hf_overrides": overrides}
    return {**options, **own}


def pair_up(queries: Any, documents: Any) -> list[tuple[Any, Any]]:
    queries = as_prompt_list(queries)
    documents = as_prompt_list(documents)
    if len(queries) not in (1, len(documents)):
        raise ValueError(f"score got {len(queries)} queries for {len(documents)} documents; give one, or one each")
    return [(queries[index % len(queries)], document) for index, document in enumerate(documents)]


def render_pairs(
    llm: LLM, pairs: Sequence[tuple[Any, Any]], chat_template: str | None, tokenization_kwargs: Mapping[str, Any] | None
) -> list[Prompt]:
    """The template gets two messages, whose roles are "query" and "document". Without one, the texts are joined."""
    for index, (query, document) in enumerate(pairs):
        checks.instance(f"the query of pair {index}", query, str, "a string")
        checks.instance(f"the document of pair {index}", document, str, "a string")
    source = load_chat_template(chat_template, llm.get_tokenizer())
    if source is None:
        return [query + document for query, document in pairs]
    conversations = [
        [{"role": "query", "content": query}, {"role": "document", "content": document}] for query, document in pairs
    ]
    chats = (
        chat_prompts(llm._input_processor, conversations, {"chat_template": source}, to_truncate=True) if pairs else []
    )
    reader = llm._input_processor.reader
    backend = reader.tokenizer.backend_tokenizer
    add_special_tokens, max_tokens, side = read_tokenization(tokenization_kwargs)
    if max_tokens == AS_MANY_AS_FIT:
        max_tokens = reader.max_model_len

    def as_prompt(chat: dict[str, Any]) -> Prompt:
        """A text is read by the pooling model's own rules. Only ids can keep a pair's control tokens as characters."""
        token_ids = chat["prompt_token_ids"]
        if token_ids == backend.encode(chat["prompt"], add_special_tokens=False).ids:
            return chat["prompt"]
        if not add_special_tokens:
            return token_ids
        token_ids = with_special_tokens(backend, token_ids)
        if max_tokens is None or "generate" in llm.model_config.supported_tasks:
            return token_ids
        # A classifier reads the special tokens, and only a text would keep them when it is cut later.
        return truncate(token_ids, max_tokens, side or reader.pooling_side, count_added_tokens(backend))

    return list(map(as_prompt, chats))


def score_by_classifier(llm: LLM, prompts: list[Prompt], **options: Any) -> list[ScoringRequestOutput]:
    shape = llm._engine.pooling_processor.shape
    if shape is None or (shape.task, shape.size) != ("classify", 1):
        raise ValueError("score's chat_template needs a classifier with one label, or classifier_from_token")
    params = options.pop("pooling_params", None) or PoolingParams()
    checks.instance("pooling_params", params, PoolingParams, "a PoolingParams")
    params = dataclasses.replace(params, prompt_name="")  # the template makes the whole prompt
    return list(map(ScoringRequestOutput.from_base, llm.encode(prompts, params, **options)))


def score_by_answer(
    llm: LLM,
    prompts: list[Prompt],
    answers: AnswerTokens,
    *,
    pooling_params: PoolingParams | None = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[ScoringRequestOutput]:
    checks.instance("pooling_params", pooling_params, PoolingParams | None, "a PoolingParams")
    params = pooling_params or PoolingParams()
    if params.dimensions is not None or params.task not in (None, "classify"):
        raise ValueError(f"pooling_params={checks.brief(params)} applies to embeddings, and this model classifies")
    no_id, yes_id = (_token_id(llm.get_tokenizer(), token) for token in answers)
    one_answer = SamplingParams(max_tokens=1, allowed_token_ids=[no_id, yes_id], logprobs=2, seed=0, detokenize=False)
    tokenization = {"truncation_side": "right", **(tokenization_kwargs or {})}  # as for any pooling model
    outputs = []
    for index, result in enumerate(llm.generate(prompts, one_answer, tokenization_kwargs=tokenization, **options)):
        [completion] = result.outputs
        if not completion.logprobs:
            raise RuntimeError(f"pair {index} can't be read: {completion.stop_reason}")
        no, yes = (completion.logprobs[0][token].logprob for token in (no_id, yes_id))
        output = ScoringRequestOutput(
            request_id=result.request_id,
            outputs=ScoringOutput(yes - no if params.use_activation is False else math.exp(yes)),
            prompt_token_ids=result.prompt_token_ids,
            num_cached_tokens=result.num_cached_tokens,
        )
        outputs.append(output)
    return outputs


def _token_id(tokenizer: Any, token: str) -> int:
    token_id = tokenizer.backend_tokenizer.token_to_id(token)
    if token_id is None:
        raise ValueError(f"classifier_from_token has {checks.brief(token)}, which is not a token of this model")
    return int(token_id)
