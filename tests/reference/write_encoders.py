"""Writes encoders.jsonl: what transformers and sentence-transformers give in float32 for the models that pool or hear.

Run `python -m tests.reference.write_encoders` in the references' environment; see docs/development.md.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
import transformers

from tests import reference
from tests.reference.write import CLEAR_LEAD
from tests.support import tiny_encoders, tiny_sentence_models

_LOADING = {"dtype": torch.float32, "attn_implementation": "eager"}


def rounded(values):
    return np.asarray(values, np.float64).round(6).tolist()


def embeddings(folder, texts, sample=slice(None)):
    """Each text alone, so that padding plays no part. sentence-transformers would strip them."""
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu", model_kwargs=_LOADING)
    assert texts == [text.strip() for text in texts]
    return [rounded(model.encode(text)[sample]) for text in texts]


def class_logits(folder, inputs, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **_LOADING)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options |= {"return_tensors": "pt", "return_token_type_ids": model.config.model_type == "bert"}
    return [rounded(model(**tokenizer(*([text] for text in one), **options)).logits[0]) for one in inputs]


def transcript(model, extractor, prompt, clip, new_tokens, end=None):
    features = extractor(clip, sampling_rate=tiny_encoders.SAMPLE_RATE, return_tensors="pt").input_features
    encoded = model.model.encoder(features)

    def logprobs(ids):
        logits = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([ids]), use_cache=False).logits
        return logits[0].double().log_softmax(-1)

    scored = [row[token] for row, token in zip(logprobs(prompt), prompt[1:], strict=False)]
    result = {"prompt": prompt, "prompt_logprobs": rounded(scored), "tokens": [], "logprobs": []}
    while len(result["tokens"]) < new_tokens and end not in result["tokens"]:
        (best, second), (token, _) = (part.tolist() for part in logprobs(prompt + result["tokens"])[-1].topk(2))
        assert best - second > CLEAR_LEAD, "a near tie: choose another clip"
        result["tokens"].append(token)
        result["logprobs"].append(round(best, 5))
    return result


def describe_tiny(folder, name):
    if name == "whisper":
        model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, **_LOADING)
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
        cases = [
            transcript(model, extractor, prompt, tiny_encoders.clip(*clip), tiny_encoders.NEW_TOKENS)
            for prompt, *clip in tiny_encoders.whisper_cases()
        ]
        return {"cases": cases}
    if name in tiny_encoders.SENTENCE_MODULES:
        return {"embeddings": embeddings(folder, tiny_encoders.TEXTS)}
    return {
        "logits": class_logits(folder, [(text,) for text in tiny_encoders.TEXTS]),
        "pair_logits": class_logits(folder, [(tiny_encoders.QUERY, text) for text in tiny_encoders.DOCUMENTS]),
        "cut_pair_logits": class_logits(folder, tiny_encoders.TOO_LONG, truncation=True, max_length=64),
    }


def describe_sentence_model(folder, name):
    texts, query = tiny_sentence_models.TEXTS, tiny_sentence_models.QUERY
    if name in tiny_sentence_models.CROSS_ENCODERS:
        model = sentence_transformers.CrossEncoder(str(folder), device="cpu", model_kwargs=_LOADING)
        if model.config.model_type == "bert":  # as BERT's own tokenizer gives them
            model.tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        return {"scores": rounded(model.predict([(query, text) for text in texts], batch_size=1))}
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu", model_kwargs=_LOADING)
    # Without prompts for these roles, both texts get the default one.
    has_roles = bool(model.prompts["query"])
    encode_query, encode_document = (model.encode_query, model.encode_document) if has_roles else (model.encode,) * 2
    return {
        "embeddings": rounded(model.encode(texts, batch_size=1)),
        "queries": rounded(model.encode_query(texts, batch_size=1)[:, :8]),
        "unprompted": rounded(model.encode(texts, prompt="", batch_size=1)[:, :8]),
        "normalized": rounded(model.encode(texts, normalize_embeddings=True, batch_size=1)[:, :8]),
        "scores": rounded(model.similarity(encode_query([query]), encode_document(texts, batch_size=1))[0]),
    }


def describe_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(reference.WHISPER, **_LOADING)
    processor = transformers.WhisperProcessor.from_pretrained(reference.WHISPER)
    prompt = processor.tokenizer.encode(reference.TRANSCRIBE, add_special_tokens=False)
    cases = []
    for clip in reference.speech_clips():
        case = transcript(model, processor.feature_extractor, prompt, clip, 40, model.config.eos_token_id)
        features = processor(clip, sampling_rate=tiny_encoders.SAMPLE_RATE, return_tensors="pt").input_features
        [text] = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)
        cases.append(case | {"text": text})
    return {"cases": cases}


@torch.no_grad()
def main():
    found = {}
    with tempfile.TemporaryDirectory() as root:
        for name in tiny_encoders.CONFIGS:
            found[name] = describe_tiny(tiny_encoders.write_checkpoint(Path(root, name), name), name)
        for name in tiny_sentence_models.EMBEDDERS | tiny_sentence_models.CROSS_ENCODERS:
            found[name] = describe_sentence_model(tiny_sentence_models.write_checkpoint(Path(root, name), name), name)
    passages = [text.strip() for text in reference.PASSAGES]
    found[reference.MINILM] = {"embeddings": embeddings(reference.MINILM, passages, reference.EMBEDDING_SAMPLE)}
    for name in (reference.ROBERTA, reference.LABSE):
        found[name] = {"embeddings": embeddings(name, passages, reference.EMBEDDING_SAMPLE)}
    pairs = [(reference.SEARCH, text) for text in reference.PASSAGES]
    found[reference.RERANKER] = {"pair_logits": class_logits(reference.RERANKER, pairs)}
    found[reference.WHISPER] = describe_whisper()
    lines = [json.dumps({"model": name, **results}, separators=(",", ":")) for name, results in found.items()]
    (Path(__file__).parent / "encoders.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
