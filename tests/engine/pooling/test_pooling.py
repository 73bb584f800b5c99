"""Embeddings, classes and scores, against transformers and sentence-transformers."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from jax_runner import LLM, AsyncLLM, PoolingParams
from jax_runner.cli import main
from jax_runner.runner import kernel_backends
from tests import reference
from tests.support import tiny, tiny_encoders
from tests.support.helpers import generate, greedy, mostly_slow, require_backend
from tests.support.hub import require_checkpoint
from tests.support.tiny_encoders import DOCUMENTS, QUERY, TEXTS

CLOSE = {"rtol": 0, "atol": 1e-4}
RAW = PoolingParams(use_activation=False)


@pytest.fixture(scope="module")
def make_pooler(make_llm, encoders):
    return lambda model="bert", **options: make_llm(encoders.get(model, model), **{"token_buckets": [64]} | options)


@pytest.fixture
def own_copy(encoders, tmp_path):
    return lambda name: shutil.copytree(encoders[name], tmp_path / name)


def expected(model, kind="embeddings"):
    return np.array(reference.load_encoder_case(model)[kind])


def embed(llm, texts=TEXTS, **options):
    return np.array([result.outputs.embedding for result in llm.embed(texts, use_tqdm=False, **options)])


def classify(llm, texts=TEXTS, **options):
    return np.array([result.outputs.probs for result in llm.classify(texts, use_tqdm=False, **options)])


def score(llm, queries=QUERY, documents=DOCUMENTS, **options):
    return np.array([result.outputs.score for result in llm.score(queries, documents, use_tqdm=False, **options)])


def set_tokenizer_settings(folder, **settings):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("model", tiny_encoders.SENTENCE_MODULES)
def test_embeddings_match_together_and_alone(make_pooler, model):
    llm = make_pooler(model)
    np.testing.assert_allclose(embed(llm), expected(model), **CLOSE)
    np.testing.assert_allclose([embed(llm, text)[0] for text in TEXTS], expected(model), **CLOSE)
    assert llm.supported_tasks == ("embed",)
    assert llm.model.head is None


@pytest.mark.parametrize("model", ["xlm-roberta-classifier", "qwen3-classifier"])
def test_classes_match(make_pooler, model):
    llm, logits = make_pooler(model), expected(model, "logits")
    np.testing.assert_allclose(classify(llm, pooling_params=RAW), logits, **CLOSE)
    np.testing.assert_allclose(classify(llm), np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), **CLOSE)
    with pytest.raises(ValueError, match="one label, and this one has 3"):
        score(llm)
    with pytest.raises(ValueError, match='can classify, but not embed; pass convert="embed"'):
        embed(llm)


def test_a_decoder_classifies_by_its_last_token_that_is_not_padding(make_pooler):
    llm = make_pooler("qwen3-classifier", hf_overrides={"pad_token_id": tiny.EOS})
    logits = classify(llm, "abc", pooling_params=RAW)
    np.testing.assert_allclose(logits, [[-0.313676, 0.154499, 0.98695]], **CLOSE)  # transformers'


def test_a_cross_encoder_reads_pairs_with_their_token_types(make_pooler):
    llm, [logits] = make_pooler("bert-reranker"), expected("bert-reranker", "pair_logits").T
    np.testing.assert_allclose(score(llm), 1 / (1 + np.exp(-logits)), **CLOSE)
    np.testing.assert_allclose(score(llm, [QUERY] * 3, pooling_params=RAW), logits, **CLOSE)
    ids = llm.score(QUERY, DOCUMENTS[0], use_tqdm=False)[0].prompt_token_ids
    types = [int(index >= len(QUERY) + 2) for index in range(len(ids))]
    [[by_ids]] = classify(llm, {"prompt_token_ids": ids, "token_type_ids": types}, pooling_params=RAW)
    assert by_ids == pytest.approx(logits[0], abs=1e-4)

    queries, documents = zip(*tiny_encoders.TOO_LONG, strict=True)
    with pytest.raises(ValueError, match=r"pair 0 has 113 tokens.*truncation"):
        score(llm, queries, documents)
    cut = score(llm, queries, documents, pooling_params=RAW, tokenization_kwargs={"truncation": True})
    np.testing.assert_allclose(cut, expected("bert-reranker", "cut_pair_logits")[:, 0], **CLOSE)


@pytest.mark.parametrize(
    "settings", [{"model_input_names": ["input_ids", "attention_mask"]}, {"tokenizer_class": "TokenizersBackend"}]
)
def test_a_pair_has_no_token_types_if_the_tokenizers_files_leave_them_out(make_pooler, own_copy, tmp_path, settings):
    folder = own_copy("bert-reranker")
    set_tokenizer_settings(folder, **settings)
    llm = make_pooler(folder)
    llm.save_pretrained(tmp_path / "saved")
    for one in (llm, make_pooler(tmp_path / "saved")):
        np.testing.assert_allclose(score(one), [0.211137, 0.345946, 0.276681], **CLOSE)  # transformers'


def test_a_text_is_not_cut_down_to_its_special_tokens(make_pooler):
    with pytest.raises(ValueError, match="prompt 0 can't be cut to 2 tokens, since 2 are special"):
        embed(make_pooler(), TEXTS[3], tokenization_kwargs={"truncate_prompt_tokens": 2})


def test_an_embedding_model_scores_by_cosine(make_pooler):
    vectors = unit(expected("xlm-roberta"))
    np.testing.assert_allclose(score(make_pooler("xlm-roberta"), TEXTS[2], TEXTS), vectors @ vectors[2], **CLOSE)


def test_each_request_has_its_own_dimensions_and_activation(make_pooler):
    params = [PoolingParams(dimensions=5, use_activation=True), PoolingParams(dimensions=9), None]
    results = make_pooler("xlm-roberta").encode(TEXTS[:3], params, use_tqdm=False)
    first, second, third = expected("xlm-roberta")[:3]
    for result, wanted in zip(results, (unit(first[:5]), second[:9], third), strict=True):
        np.testing.assert_allclose(result.outputs.data, wanted, **CLOSE)


def test_prompts_are_packed_whole_and_never_cached(make_pooler):
    llm = make_pooler()
    with llm.log_steps() as steps:
        results = llm.embed(["x" * 38, "x" * 38, "y" * 18, "x" * 38], use_tqdm=False)
    assert [(step.num_actual_tokens, step.num_prefill_rows) for step in steps] == [(60, 2), (40, 1), (40, 1)]
    assert [result.num_cached_tokens for result in results] == [0] * 4
    assert llm.stats().num_blocks == 0


def test_a_step_grows_to_hold_a_whole_prompt(make_pooler):
    """The usual choice, a smaller bucket with less padding, would never admit it."""
    llm = make_pooler(token_buckets=[2, 34, 200], max_num_seqs=1)
    assert embed(llm, "x" * 33).shape == (1, 64)


def test_a_decoder_pools_its_last_token_across_chunks_and_cached_prefixes(make_pooler):
    llm = make_pooler("qwen3-embedding", token_buckets=[16])
    np.testing.assert_allclose(embed(llm), expected("qwen3-embedding"), **CLOSE)
    [again] = llm.embed(TEXTS[-1], use_tqdm=False)
    assert again.num_cached_tokens == 48
    np.testing.assert_allclose(again.outputs.embedding, expected("qwen3-embedding")[-1], **CLOSE)


def test_a_language_model_with_sentence_modules_generates_and_embeds_in_one_step(make_llm, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["qwen3"], tmp_path / "both")
    tiny_encoders.write_sentence_modules(folder, "lasttoken", normalises=True)
    llm, case = make_llm(folder), reference.load("qwen3")[1]
    assert llm.supported_tasks == ("generate", "embed")
    llm.llm_engine.add_request("running", case["prompt"], greedy())
    llm.llm_engine.step()
    with llm.log_steps() as steps:
        found = embed(llm, case["prompt"])
    assert (steps[0].num_decode_rows, steps[0].num_prefill_rows) == (1, 1)
    np.testing.assert_allclose(found, unit(llm.hidden_states(case["prompt"])[0][:, -1]), **CLOSE)
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
    assert outputs[0].outputs[0].token_ids == case["tokens"]


def test_a_model_that_also_generates_reads_texts_to_embed_as_the_checkpoint_says(make_pooler, own_copy):
    folder = own_copy("qwen3-embedding")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16, "do_lower_case": true}')
    tied = {"hf_overrides": {"tie_word_embeddings": True}}
    llm, wanted = make_pooler(folder, **tied), expected("qwen3-embedding")
    np.testing.assert_allclose(embed(llm, ["", "A"]), wanted[:2], **CLOSE)
    np.testing.assert_allclose(score(llm, "A", ["", "a"]), wanted[:2] @ wanted[1], **CLOSE)
    with pytest.raises(ValueError, match=r"at most 16 fit.*truncation"):
        embed(llm, TEXTS[3])
    [cut] = llm.embed(TEXTS[3], use_tqdm=False, tokenization_kwargs={"truncation": True})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert cut.prompt_token_ids == tokenizer.encode(TEXTS[3].lower(), truncation=True, max_length=16)
    [result] = llm.generate(TEXTS[3], greedy(max_tokens=1), use_tqdm=False)
    assert result.prompt_token_ids == tokenizer.encode(TEXTS[3])
    np.testing.assert_allclose(embed(make_pooler(folder, max_model_len=64, **tied), TEXTS[-1]), wanted[-1:], **CLOSE)


def test_the_options_replace_the_checkpoints_pooling(make_pooler, make_llm):
    llm = make_pooler(pooler_config={"seq_pooling_type": "LAST", "use_activation": False})
    [states] = llm.hidden_states(TEXTS[4], layers=[0, -1])
    np.testing.assert_allclose(embed(llm, TEXTS[4]), states[1:, -1], **CLOSE)
    np.testing.assert_allclose(unit(states[1].mean(axis=0)), expected("bert")[4], **CLOSE)
    assert make_llm("llama", runner="pooling").supported_tasks == ("embed",)
    assert make_pooler("bert-reranker", convert="embed").supported_tasks == ("embed",)


def test_the_files_that_sentence_transformers_6_writes(make_pooler, own_copy):
    folder = own_copy("bert")
    modules = json.loads((folder / "modules.json").read_text())
    renamed = [one | {"type": one["type"].replace(".models.", ".base.modules.pooling.")} for one in modules]
    (folder / "modules.json").write_text(json.dumps(renamed), encoding="utf-8-sig")
    (folder / "1_Pooling/config.json").write_text('{"embedding_dimension": 64, "pooling_mode": "mean"}')
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    set_tokenizer_settings(folder, model_max_length=20)
    llm = make_pooler(folder)
    assert llm.model_config.max_model_len == 20
    np.testing.assert_allclose(embed(llm, "A"), expected("bert")[1:2], **CLOSE)


def test_a_long_text_is_refused_unless_it_may_be_cut(make_pooler):
    llm = make_pooler()
    with pytest.raises(ValueError, match=r"prompt 1 has 65 tokens, and at most 64 fit.*truncation"):
        embed(llm, ["a", TEXTS[-1] + "!"])
    cut = embed(llm, TEXTS[-1] + " and more", tokenization_kwargs={"truncation": True})
    np.testing.assert_allclose(cut, expected("bert")[-1:], **CLOSE)


@pytest.mark.parametrize(("saved", "asked"), [("left", None), ("right", "left"), ("left", "right")])
def test_a_cut_on_either_side_keeps_the_special_tokens(make_pooler, own_copy, saved, asked):
    folder = own_copy("bert-reranker")
    set_tokenizer_settings(folder, truncation_side=saved)
    llm, cut = make_pooler(folder), {"truncation": True, "max_length": 12}
    options = {"use_tqdm": False, "tokenization_kwargs": cut | {"truncation_side": asked}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=asked or saved)
    assert llm.classify(TEXTS[4], **options)[0].prompt_token_ids == tokenizer.encode(TEXTS[4], **cut)
    assert llm.score(QUERY, TEXTS[4], **options)[0].prompt_token_ids == tokenizer.encode(QUERY, TEXTS[4], **cut)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bert", {"runner": "generate"}, "BertModel only pools"),
        ("bert", {"max_model_len": 64, "token_buckets": [32]}, "computes a prompt in one"),
        ("bert", {"pooler_config": {"pooling_type": "ALL"}}, "'all' pooling is not supported"),
        ("bert", {"pooler_config": {"enable_chunked_processing": True}}, "'enable_chunked_processing'"),
        ("bert", {"kv_cache_dtype": "fp8"}, "kv_cache_dtype='fp8' is not supported"),
        ("bert", {"hf_overrides": {"is_decoder": True}}, "is_decoder"),
        ("qwen3-embedding", {"pooler_config": {"pooling_type": "MEAN"}, "runner": "pooling"}, "only last"),
        ("qwen3-embedding", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, "only pools"),
        ("whisper", {"runner": "pooling"}, "doesn't pool"),
    ],
)
def test_options_that_do_not_apply_are_refused(make_pooler, model, options, message):
    with pytest.raises(ValueError, match=message):
        make_pooler(model, **options)


def test_a_tokenizers_mark_for_no_limit_leaves_the_models_own(make_pooler, own_copy):
    folder = own_copy("bert")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": Infinity}')
    assert make_pooler(folder).model_config.max_model_len == 64


@pytest.mark.parametrize(("model", "tried"), [("bert", {False: {0}}), ("whisper", {True: {1}, False: {0, 1}})])
def test_the_trial_runs_the_kernels_that_an_encoder_uses(make_llm, own_copy, monkeypatch, model, tried):
    found, select_backend = {}, kernel_backends.select_backend

    def note(layer, *arguments, decode_query_lens, run_trial):
        found[layer.is_causal] = decode_query_lens
        return select_backend(layer, *arguments, decode_query_lens=decode_query_lens)

    monkeypatch.setattr(kernel_backends, "select_backend", note)
    make_llm(own_copy(model))
    assert found == tried


@pytest.mark.parametrize(
    ("command", "model", "message"),
    [("chat", "bert", "only pools"), ("bench", "bert", "only pools"), ("bench", "whisper", "needs audio")],
)
def test_commands_that_do_not_apply_are_refused(encoders, capsys, command, model, message):
    assert main([command, "--model", str(encoders[model])]) != 0
    assert message in capsys.readouterr().err


def test_calls_that_do_not_apply_are_refused(make_pooler, make_llm):
    llm = make_pooler()
    calls = {
        "only pools": lambda: generate(llm, "a"),
        "no output head": lambda: llm.logprobs("a"),
        "only a language model": lambda: llm.model([[1]]),
        "it has no classifier": lambda: classify(llm),
        "between 1 and 64, not 65": lambda: embed(llm, pooling_params=PoolingParams(dimensions=65)),
        "2 queries for 3 documents": lambda: score(llm, ["a", "b"]),
        "zeros and then ones": lambda: embed(llm, {"prompt_token_ids": [1, 2], "token_type_ids": [1, 0]}),
        'runner="pooling"': lambda: embed(make_llm()),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_a_number_that_is_not_finite_fails_only_its_own_text(make_pooler):
    llm = make_pooler()
    table = tiny_encoders.tensors("bert")["embeddings.word_embeddings.weight"]
    table[llm.get_tokenizer().encode("#")[1]] = np.nan
    llm.update_weights({"embeddings.word_embeddings.weight": table})

    async def encode_all(engine):
        async def encode(text):
            return [output.outputs.data async for output in engine.encode(text, PoolingParams(), f"id {text}")]

        return await asyncio.gather(*map(encode, (TEXTS[1], "#", TEXTS[2])), return_exceptions=True)

    with pytest.raises(RuntimeError, match="prompt 1 can't be read: the model's pooled states are not finite"):
        embed(llm, [TEXTS[1], "#", TEXTS[2]])
    with AsyncLLM(llm) as engine:
        [before], failure, [after] = asyncio.run(encode_all(engine))
    assert isinstance(failure, RuntimeError)
    np.testing.assert_allclose([before, after], expected("bert")[1:3], **CLOSE)


@pytest.mark.parametrize("model", mostly_slow(tiny_encoders.POOLING_MODELS, quick=["bert"]))
def test_a_save_is_the_same_model(make_pooler, encoders, tmp_path, model):
    llm = make_pooler(model)
    llm.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == tiny_encoders.tensors(model).keys()
    pair = transformers.AutoTokenizer.from_pretrained(tmp_path)("a", "b")
    assert ("token_type_ids" in pair) == model.startswith("bert")
    wanted = llm.encode(TEXTS, use_tqdm=False)
    for again in (make_pooler(tmp_path), make_pooler(llm.model, tokenizer=encoders[model])):
        assert [one.outputs for one in again.encode(TEXTS, use_tqdm=False)] == [one.outputs for one in wanted]


def test_after_warmup_nothing_compiles(make_pooler, compilations):
    llm = make_pooler("bert-reranker")
    llm.warmup(use_tqdm=False)
    compilations.clear()
    for count in (1, 2, 3):
        score(llm, documents=["a"] * count)
    assert compilations == []


@pytest.mark.parametrize("size", mostly_slow(["tensor_parallel_size", "data_parallel_size"], ["tensor_parallel_size"]))
def test_on_a_mesh(make_pooler, size):
    logits = score(make_pooler("bert-reranker", **{size: 2}), pooling_params=RAW)
    np.testing.assert_allclose(logits, expected("bert-reranker", "pair_logits")[:, 0], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["portable", "hopper"])
def test_pallas_kernels_with_heads_of_32(make_pooler, device, backend):
    require_backend(backend, device)
    options = {"attention_backend": backend, "dtype": "float16"}
    np.testing.assert_allclose(embed(make_pooler(**options)), expected("bert"), rtol=0, atol=3e-3)


def test_minilm_matches_sentence_transformers():
    llm = LLM(require_checkpoint(reference.MINILM), dtype="float32", token_buckets=[256], max_num_seqs=4)
    alone = np.concatenate([embed(llm, text) for text in reference.PASSAGES])
    for found in (embed(llm, reference.PASSAGES), alone):
        np.testing.assert_allclose(found[:, reference.EMBEDDING_SAMPLE], expected(reference.MINILM), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_the_ms_marco_reranker_matches_transformers():
    llm = LLM(require_checkpoint(reference.RERANKER), dtype="float32", token_buckets=[256], max_num_seqs=4)
    alone = np.concatenate([score(llm, reference.SEARCH, text) for text in reference.PASSAGES])
    for found in (score(llm, reference.SEARCH, reference.PASSAGES), alone):
        np.testing.assert_allclose(found, expected(reference.RERANKER, "pair_logits")[:, 0], **CLOSE)
