"""Calls of `/v1/embeddings` and `/v1/rerank`."""

import base64
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...engine.outputs.results import RequestOutput
from ...engine.params import PoolingParams
from ...engine.pooling.requests import pooled_outputs
from ...utils import checks
from .bodies import EmbeddingBody, RerankBody, RerankDocument
from .call import MAX_REPEATED, ApiCall, check_completed, read_prompts
from .served import EMBEDDINGS, RERANK, ServedModel


class EmbeddingCall(ApiCall):
    route = EMBEDDINGS
    id_prefix = "embd"
    body_class = EmbeddingBody

    def __init__(self, served: ServedModel, body: EmbeddingBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        prompts = read_prompts("input", body.input, served.options.max_num_queued_reqs)
        self._encoding = body.encoding_format
        self.groups = served.engine.pooling_processor.process(
            [prompt | body.given("cache_salt") for prompt in prompts],
            PoolingParams(**body.given("dimensions", "use_activation", "prompt_name")),
            self._adapter,
            priority=body.priority,
            tokenization_kwargs=body.tokenization(),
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
    body_class = RerankBody

    def __init__(self, served: ServedModel, body: RerankBody, default_seed: int | None) -> None:
        super().__init__(served, body, default_seed)
        most = served.options.max_num_queued_reqs - 1  # an embedding model reads the query by itself
        checks.integer("the number of documents", len(body.documents), 1, most)
        if EMBEDDINGS not in served.routes:  # a cross-encoder reads the whole query again with each document
            repeated = len(body.query) * len(body.documents)
            checks.integer("the query's characters times the documents", repeated, 0, MAX_REPEATED)
        self._documents = [_read_document(index, one) for index, one in enumerate(body.documents)]
        self._num_results = body.top_n or len(body.documents)
        self._returns_documents = body.return_documents
        params = PoolingParams(**body.given("use_activation", "prompt_name"))
        tokenization = body.tokenization()
        self._scoring = served.engine.pooling_processor.process_pairs(
            body.query, self._documents, params, self._adapter, priority=body.priority, tokenization_kwargs=tokenization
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


def _read_document(index: int, given: Any) -> str:
    checks.instance(f"documents[{index}]", given, str | dict, 'a string or an object with "text"')
    return given if isinstance(given, str) else RerankDocument.read(given, "documents", index).text


def _usage(call: ApiCall) -> dict[str, int]:
    return {"prompt_tokens": call.num_prompt_tokens, "total_tokens": call.num_prompt_tokens}
