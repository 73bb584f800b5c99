"""`/v1/embeddings` and `/v1/rerank`, against sentence-transformers and transformers."""

import json

import numpy as np
import pytest

from jax_runner.cli import main
from tests import reference
from tests.server.serving import live_server
from tests.support.helpers import assert_idle
from tests.support.tiny_encoders import DOCUMENTS, QUERY, TEXTS

CLOSE = {"rtol": 0, "atol": 1e-4}
EMBEDDINGS = np.array(reference.load_encoder_case("bert")["embeddings"])


@pytest.fixture(scope="module")
def bert(make_llm, encoders):
    with make_llm(encoders["bert"], token_buckets=[64]) as llm:
        yield llm


@pytest.fixture(scope="module")
def embedder(bert):
    with live_server(bert) as (_, endpoint):
        yield endpoint
    assert_idle(bert)


def embed(endpoint, inputs, **fields):
    response = endpoint.client.embeddings.create(model="tiny", input=inputs, **fields)
    assert [one.index for one in response.data] == list(range(len(response.data)))
    return np.array([one.embedding for one in response.data]), response.usage.prompt_tokens


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_texts_and_ids_are_embedded(embedder, bert, fields):
    ids = [bert.get_tokenizer().encode(text) for text in TEXTS]
    for inputs, rows in ((TEXTS, slice(None)), (ids, slice(None)), (TEXTS[2], slice(2, 3)), (ids[2], slice(2, 3))):
        found, num_tokens = embed(embedder, inputs, **fields)
        np.testing.assert_allclose(found, EMBEDDINGS[rows], **CLOSE)
        assert num_tokens == sum(map(len, ids[rows]))


def test_an_embedding_and_its_input_may_be_cut(embedder):
    first = EMBEDDINGS[:, :8]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(embedder, TEXTS, dimensions=8)[0], expected, **CLOSE)
    found, _ = embed(embedder, TEXTS[-1] + " and more", extra_body={"truncate_prompt_tokens": -1})
    np.testing.assert_allclose(found, EMBEDDINGS[-1:], **CLOSE)


def test_an_embedding_model_reranks_by_cosine(embedder):
    status, body = embedder.call("/v1/rerank", {"query": TEXTS[2], "documents": TEXTS, "return_documents": False})
    cosines = EMBEDDINGS @ EMBEDDINGS[2]
    expected = [
        {"index": index, "relevance_score": pytest.approx(cosines[index], abs=1e-4)} for index in np.argsort(-cosines)
    ]
    assert (status, body["results"]) == (200, expected)


def test_a_cross_encoder_reranks(make_llm, encoders):
    logits = np.ravel(reference.load_encoder_case("bert-reranker")["pair_logits"])[: len(DOCUMENTS)]
    best = np.argsort(-logits)[:2].tolist()
    documents = [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]]
    with live_server(make_llm(encoders["bert-reranker"], token_buckets=[64])) as (_, endpoint):
        results = endpoint.call("/v1/rerank", {"query": QUERY, "documents": documents, "top_n": 2})[1]["results"]
        assert endpoint.call("/v1/embeddings", {"input": "a"})[0] == 400
        repeated = {"query": "a" * 10_000, "documents": ["b"] * 2000, "truncate_prompt_tokens": -1}
        assert "times the documents" in endpoint.call("/v1/rerank", repeated)[1]["error"]["message"]
    assert [(one["index"], one["document"]["text"]) for one in results] == [(index, DOCUMENTS[index]) for index in best]
    np.testing.assert_allclose([one["relevance_score"] for one in results], 1 / (1 + np.exp(-logits[best])), **CLOSE)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "the number of inputs"),
        ("/v1/embeddings", {"input": "a" * 63}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/rerank", {"query": "a", "documents": []}, "the number of documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"image": "b"}]}, "documents[1].text"),
        ("/v1/completions", {"prompt": "a"}, "only /v1/embeddings and /v1/rerank"),
        ("/v1/chat/completions", {}, "only /v1/embeddings and /v1/rerank"),
        ("/v1/audio/transcriptions", {}, "only /v1/embeddings and /v1/rerank"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_400(embedder, path, body, words):
    status, answer = embedder.call(path, body)
    assert (status, words in answer["error"]["message"]) == (400, True), answer


def test_a_batch_file_may_ask_for_embeddings(encoders, tmp_path, capsys):
    import pydantic  # noqa: F401 (so that its absence is a skip)

    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags = ["--dtype", "float32", "--max-num-seqs", "4", "--token-buckets", "64", "--num-gpu-blocks-override", "64"]
    flags += ["--max-tokens", "4"]  # it is for lines that generate
    assert main(["generate", "--model", str(encoders["bert"]), *flags, "--input", str(tmp_path / "in.jsonl")]) == 0
    data = json.loads(capsys.readouterr().out)["response"]["body"]["data"]
    np.testing.assert_allclose([one["embedding"] for one in data], EMBEDDINGS, **CLOSE)
