"""The bodies of `/v1/embeddings` and `/v1/rerank`."""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...engine.outputs.results import RequestOutput
from ...engine.params import PoolingParams
from ...engine.pooling.requests import pooled_outputs
from ...utils import checks
from .bodies import BodyFields
from .call import MAX_REPEATED, ApiCall, check_completed, read_prompts
from .served import EMBEDDINGS, RERANK, ServedModel

_TOKENIZATION_FIELDS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class EmbeddingCall(ApiCall):
    route = EMBEDDINGS
    id_prefix = "embd"

    def __init__(self, served: ServedModel, body: Any, default_seed: int | None = None) -> None:
        super().__init__(served, body, default_seed)
        fields = self._fields
        prompts = read_prompts("input", fields.require("input"), served.options.max_num_queued_reqs)
        self._encoding = fields.take("encoding_format", str, "float")
        checks.one_of("encoding_format", self._encoding, ("float", "base64"))
        params = PoolingParams(**fields.take_given("dimensions", "use_activation", "prompt_name"))
        cache_salt = fields.take_given("cache_salt")
        tokenization = fields.take_given(*_TOKENIZATION_FIELDS)
        fields.refuse_the_rest({"embed_dtype": "float32", "endianness": "little"})
        self.groups = served.engine.pooling_processor.process(
            [prompt | cache_salt for prompt in prompts],
            params,
            self._adapter,
            priority=self._priority,
            tokenization_kwargs=tokenization,
        )

    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        check_completed(outputs)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(result.outputs.data)}
            for index, result in enumerate(pooled_outputs(self.groups))
        ]
        return {**self._head, "object": "list", "data": data, "usage": _usage(self)}

    def _encode(self, embedding: np.ndarray) -> str | list[float]:
        if self._encoding == "float":
            return embedding.tolist()
        return base64.b64encode(embedding.astype("<f4").tobytes()).decode()


class RerankCall(ApiCall):
    route = RERANK
    id_prefix = "rerank"

    def __init__(self, served: ServedModel, body: Any, default_seed: int | None = None) -> None:
        super().__init__(served, body, default_seed)
        fields = self._fields
        query = fields.require("query", str)
        documents = fields.require("documents", list)
        most = served.options.max_num_queued_reqs - 1  # an embedding model reads the query by itself
        checks.integer("the number of documents", len(documents), 1, most)
        if EMBEDDINGS not in served.routes:  # a cross-encoder reads the whole query again with each document
            repeated = len(query) * len(documents)
            checks.integer("the query's characters times the documents", repeated, 0, MAX_REPEATED)
        self._documents = [_read_document(f"documents[{index}]", one) for index, one in enumerate(documents)]
        self._num_results = checks.integer("top_n", fields.take("top_n", default=0), 0) or len(documents)
        self._returns_documents = fields.take("return_documents", bool, True)
        params = PoolingParams(**fields.take_given("use_activation", "prompt_name"))
        tokenization = fields.take_given(*_TOKENIZATION_FIELDS)
        fields.refuse_the_rest()
        self._scoring = served.engine.pooling_processor.process_pairs(
            query, self._documents, params, self._adapter, priority=self._priority, tokenization_kwargs=tokenization
        )
        self.groups = self._scoring.groups

    def response(self, outputs: Iterable[RequestOutput]) -> dict[str, Any]:
        check_completed(outputs)
        scores = [result.outputs.score for result in self._scoring.outputs()]
        results = []
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._num_results]:
            document = {"document": {"text": self._documents[index]}} if self._returns_documents else {}
            results.append({"index": index, "relevance_score": scores[index], **document})
        return {**self._head, "results": results, "usage": _usage(self)}


def _read_document(name: str, given: Any) -> str:
    checks.instance(name, given, str | dict, 'a string or an object with "text"')
    if isinstance(given, str):
        return given
    fields = BodyFields(given, name)
    text = fields.require("text", str)
    fields.refuse_the_rest()
    return text


def _usage(call: ApiCall) -> dict[str, int]:
    num_tokens = sum(len(group.requests[0].prompt_ids) for group in call.groups)
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
