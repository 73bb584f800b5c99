"""Folders that sentence-transformers wrote, or would load, give its results or are refused."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_runner import LLM, AsyncLLM, LoRARequest, PoolingParams
from tests import reference
from tests.engine.pooling.test_pooling import CLOSE, embed, expected, score, set_tokenizer_settings, unit
from tests.support import tiny_adapters, tiny_sentence_models
from tests.support.helpers import mostly_slow
from tests.support.hub import require_checkpoint
from tests.support.tiny_sentence_models import (
    CROSS_ENCODERS,
    EMBEDDERS,
    PROMPTS,
    QUERY,
    TEXTS,
    dense,
    pooling,
    write_modules,
)

AS_QUERY = PoolingParams(prompt_name="query")
UNPROMPTED = PoolingParams(prompt_name="")
MEAN = [pooling("mean")]


@pytest.fixture
def folder_of(tmp_path):
    return lambda name: tiny_sentence_models.write_checkpoint(tmp_path / name, name)


@pytest.fixture(scope="module")
def load(make_llm):
    return lambda folder, **options: make_llm(folder, token_buckets=[64], **options)


@pytest.fixture
def with_modules(encoders, tmp_path):
    return lambda *settings, base="bert": write_modules(shutil.copytree(encoders[base], tmp_path / base), *settings)


def ids_of(llm, prompt, params=None, **options):
    """Returns the ids that the model would read, without running it."""
    [group] = llm.engine.pooling_processor.process(prompt, params, **options)
    return group.requests[0].prompt_ids


@pytest.mark.parametrize("name", mostly_slow(list(EMBEDDERS), quick=["no modules", "everything"]))
def test_embeddings_and_scores_match(load, folder_of, name):
    llm = load(folder_of(name))
    np.testing.assert_allclose(embed(llm, TEXTS), expected(name), **CLOSE)
    np.testing.assert_allclose(score(llm, QUERY, TEXTS), expected(name, "scores"), **CLOSE)
    cases = {"unprompted": UNPROMPTED, "normalized": PoolingParams(use_activation=True)}
    for kind, params in (cases | ({} if name == "no modules" else {"queries": AS_QUERY})).items():
        np.testing.assert_allclose(embed(llm, TEXTS, pooling_params=params)[:, :8], expected(name, kind), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", CROSS_ENCODERS)
def test_a_cross_encoders_scores_match(load, folder_of, name):
    np.testing.assert_allclose(score(load(folder_of(name)), QUERY, TEXTS), expected(name, "scores"), **CLOSE)


def test_a_cross_encoder_of_modules_reads_pairs_after_its_prompt(load, folder_of):
    llm = load(folder_of("cross-encoder of modules"))
    [group] = llm.engine.pooling_processor.process_pairs("a", "b").groups
    assert llm.supported_tasks == ("classify",)
    assert group.requests[0].prompt_ids == llm.get_tokenizer().encode("So a", "b")


def test_the_async_engine_and_the_server_take_a_prompts_name(load, folder_of):
    from tests.server.serving import live_server

    llm, wanted = load(folder_of("everything")), expected("everything", "queries")[1]

    async def encode(engine):
        return [output.outputs.data async for output in engine.encode(TEXTS[1], AS_QUERY, "id")]

    with AsyncLLM(llm) as engine:
        np.testing.assert_allclose(asyncio.run(encode(engine))[0][:8], wanted, **CLOSE)
    with live_server(llm) as (_, endpoint):
        [named] = endpoint.call("/v1/embeddings", {"input": TEXTS[1], "prompt_name": "query"})[1]["data"]
        np.testing.assert_allclose(named["embedding"][:8], wanted, **CLOSE)
        [default] = endpoint.call("/v1/embeddings", {"input": TEXTS[1]})[1]["data"]
        np.testing.assert_allclose(default["embedding"], expected("everything")[1], **CLOSE)
        results = endpoint.call("/v1/rerank", {"query": QUERY, "documents": TEXTS})[1]["results"]
        scores = [result["relevance_score"] for result in results]
        np.testing.assert_allclose(scores, np.sort(expected("everything", "scores"))[::-1], **CLOSE)
        assert endpoint.call("/v1/embeddings", {"input": "a", "prompt_name": "passage"})[0] == 400


def test_a_modules_weights_are_updated_saved_and_kept_in_sleep(load, folder_of, tmp_path):
    folder = folder_of("everything")
    llm = load(folder)
    state = {".".join(map(str, path)): np.array(value[...]) for path, value in nnx.to_flat_state(nnx.state(llm.model))}
    stored = load_file(folder / "7_Dense/model.safetensors")
    llm.update_weights({f"7_Dense/{name}": -tensor for name, tensor in stored.items()})
    llm.sleep()
    llm.wake_up()
    np.testing.assert_allclose(embed(llm, TEXTS), -expected("everything"), **CLOSE)

    llm.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    np.testing.assert_allclose(embed(load(tmp_path / "saved"), TEXTS), -expected("everything"), **CLOSE)
    for weights, sign in ((folder, 1), (tmp_path / "saved", -1), (state, 1)):
        llm.update_weights(weights)
        np.testing.assert_allclose(embed(llm, TEXTS), sign * expected("everything"), **CLOSE)
    plain = shutil.copytree(folder, tmp_path / "plain", ignore=shutil.ignore_patterns("modules.json"))
    with pytest.raises(ValueError, match="a module that this model lacks"):
        load(plain).update_weights(folder)
    (folder / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no 2_Dense/model\.safetensors"):
        llm.update_weights(folder)


def test_a_save_replaces_a_modules_other_weights_only_with_overwrite(load, folder_of):
    folder = folder_of("everything")
    file = folder / "2_Dense/model.safetensors"
    bias = load_file(file)["linear.bias"]
    llm = load(folder)
    llm.update_weights({"2_Dense/linear.bias": bias + 1})
    with pytest.raises(ValueError, match=r"2_Dense/model\.safetensors.*overwrite"):
        llm.save_pretrained(folder)
    np.testing.assert_array_equal(load_file(file)["linear.bias"], bias)
    llm.save_pretrained(folder, overwrite=True)
    np.testing.assert_array_equal(load_file(file)["linear.bias"], bias + 1)
    load(folder).save_pretrained(folder)  # which loses nothing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"tensor_parallel_size": 2}, 1e-4), ({"data_parallel_size": 2}, 1e-4), ({"dtype": "bfloat16"}, 0.03)],
)
def test_modules_run_on_a_mesh_and_in_16_bits(load, folder_of, tmp_path, options, tolerance):
    llm = load(folder_of("everything"), **options)
    found = embed(llm, TEXTS)
    np.testing.assert_allclose(found, expected("everything"), rtol=0, atol=tolerance)
    llm.save_pretrained(tmp_path / "saved")
    for again in (load(tmp_path / "saved", **options), load(llm.model, tokenizer=tmp_path / "saved", **options)):
        np.testing.assert_array_equal(embed(again, TEXTS), found)


@pytest.mark.slow
def test_dimensions_replace_truncate_dim_and_are_normalised(load, folder_of):
    found = embed(load(folder_of("everything")), TEXTS, pooling_params=PoolingParams(dimensions=5))
    np.testing.assert_allclose(found, unit(expected("everything")[:, :5]), **CLOSE)


def test_a_prompt_goes_only_before_text(load, folder_of):
    llm = load(folder_of("everything"))
    encode = llm.get_tokenizer().encode
    assert ids_of(llm, {"prompt": "A", "cache_salt": "s"}) == encode("so a")
    assert ids_of(llm, [5, 6]) == [5, 6]
    with pytest.raises(ValueError, match="not text, so it can't have prompt_name='query'"):
        ids_of(llm, [5, 6], AS_QUERY)
    with pytest.raises(ValueError, match=r"'passage' is not one of this model's: \['query', 'document', 'other'\]"):
        ids_of(llm, "a", PoolingParams(prompt_name="passage"))
    for name, texts in {None: ["ask: a", "say: b"], "other": ["so a", "say: b"], "": ["a", "b"]}.items():
        scoring = llm.engine.pooling_processor.process_pairs("a", "b", PoolingParams(prompt_name=name))
        assert [group.requests[0].prompt_ids for group in scoring.groups] == list(map(encode, texts))


def test_a_text_that_needs_a_chat_template_is_refused_unless_it_is_whole(load, with_modules):
    output = {"method": "forward", "method_output_name": "last_hidden_state"}
    llm = load(with_modules(MEAN, {"prompts": PROMPTS}, {"modality_config": {"text": output, "message": output}}))
    with pytest.raises(ValueError, match="would put prompt 0 in its chat template"):
        ids_of(llm, "a")
    assert ids_of(llm, "a", UNPROMPTED) == llm.get_tokenizer().encode("a")


@pytest.mark.parametrize(
    ("modules", "settings", "length"),
    [
        (None, {}, 30),
        (MEAN, {"max_seq_length": 40, "tokenizer_args": {"model_max_length": 20}}, 20),
        (MEAN, {"max_seq_length": 40, "processing_kwargs": {"text": {"max_length": 9}}}, 9),
    ],
)
def test_the_length_is_the_one_that_texts_would_be_cut_to(load, with_modules, modules, settings, length):
    folder = with_modules(modules, {}, settings)
    set_tokenizer_settings(folder, model_max_length=30)
    assert load(folder).model_config.max_model_len == length


@pytest.mark.parametrize(
    ("base", "fields", "activation"),
    [
        ("xlm-roberta-classifier", {"sentence_transformers": {"version": "4.0.1"}}, "identity"),
        ("bert-reranker", {"sentence_transformers": {}, "problem_type": "regression"}, "sigmoid"),
        ("bert-reranker", {"problem_type": "regression"}, "identity"),
    ],
)
def test_a_classifier_that_names_no_activation_has_its_librarys(load, with_modules, base, fields, activation):
    folder = with_modules(None, base=base)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    assert load(folder).model.config.pooler.activation == activation


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([[pooling("median")]], "'median' pooling is not supported"),
        ([[("WeightedLayerPooling", {}), *MEAN]], "the module sentence_transformers.models.WeightedLayerPooling"),
        ([[dense(64, 8), *MEAN]], "must start with one Transformer and one Pooling"),
        ([[*MEAN, dense(32, 8)]], "takes 32 features, and what comes before it gives 64"),
        ([[*MEAN, dense(64, 8, "PReLU")]], "'torch.nn.PReLU' is not supported"),
        ([[*MEAN, dense(64, 8, activation_function="mine.Tanh")]], "'mine.Tanh' is not supported"),
        ([[*MEAN, dense(64, 8, module_input_name="token_embeddings")]], "module_input_name in 2_Dense"),
        ([MEAN, {"model_type": "SparseEncoder"}], "not 'SparseEncoder'"),
        ([MEAN, {"model_type": "CrossEncoder"}], "no Dense module that gives its scores"),
        ([MEAN, {"default_prompt_name": "missing"}], "default_prompt_name"),
        ([MEAN, {}, {"query_length": 8}], "query_length=8"),
        ([MEAN, {}, {"config_args": {"num_hidden_layers": 1}}], "num_hidden_layers=1"),
        ([MEAN, {}, {"processing_kwargs": {"text": {"add_special_tokens": False}}}], "add_special_tokens=False"),
        ([MEAN, {}, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}], "modality_config"),
    ],
)
def test_settings_that_would_give_other_vectors_are_refused(load, with_modules, settings, message):
    with pytest.raises(ValueError, match=message):
        load(with_modules(*settings))


def test_another_packages_module_is_refused(load, with_modules):
    file = with_modules([*MEAN, dense(64, 8)]) / "modules.json"
    file.write_text(file.read_text().replace("sentence_transformers.models.Dense", "pylate.models.Dense.Dense"))
    with pytest.raises(ValueError, match=r"the module pylate\.models\.Dense\.Dense"):
        load(file.parent)


def test_a_modules_file_must_be_safetensors_that_fit(load, with_modules):
    folder = with_modules([*MEAN, dense(64, 8)])
    file = folder / "2_Dense/model.safetensors"
    tensors = load_file(file)
    broken = {
        "no tensor 2_Dense/linear.bias": {"linear.weight": tensors["linear.weight"]},
        r"2_Dense/config.json implies \(8, 64\)": tensors | {"linear.weight": tensors["linear.weight"][:4]},
        "2_Dense/residual.weight, which": tensors | {"residual.weight": tensors["linear.weight"]},
    }
    for message, stored in broken.items():
        save_file(stored, file)
        with pytest.raises(ValueError, match=message):
            load(folder)
    file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin in its place is a pickle"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", [reference.ROBERTA, reference.LABSE])
def test_real_models_match(name):
    llm = LLM(require_checkpoint(name), dtype="float32", token_buckets=[256], max_model_len=256, max_num_seqs=4)
    found = embed(llm, [text.strip() for text in reference.PASSAGES])
    np.testing.assert_allclose(found[:, reference.EMBEDDING_SAMPLE], expected(name), **CLOSE)


def test_an_adapter_that_was_saved_with_other_modules_or_prompts_is_refused(load, with_modules, tmp_path):
    modules = [*MEAN, dense(64, 8)]
    llm = load(with_modules(modules), enable_lora=True)
    query = "base_model.model.encoder.layer.0.attention.self.query"
    shapes = {f"{query}.lora_A.weight": (8, 64), f"{query}.lora_B.weight": (64, 8)}
    line = {"name": "bert", "config": {"target_modules": ["query"]}, "shapes": shapes, "copies": []}

    def adapter(name, *settings):
        return LoRARequest(name, 1, write_modules(tiny_adapters.write_adapter(tmp_path / name, line), *settings))

    ids_of(llm, "a", loras=adapter("same", modules, {"prompts": {"query": ""}}))
    trained = adapter("trained", modules)
    file = trained.lora_path / "2_Dense" / "model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(file).items()}, file)
    for lora, words in (
        (trained, "2_Dense/linear"),
        (adapter("cls", [pooling("cls"), dense(64, 8)]), "pooling"),
        (adapter("prompted", modules, {"prompts": PROMPTS}), "prompts"),
    ):
        with pytest.raises(ValueError, match=f"sentence-transformers' files differ from the model's in .*{words}"):
            ids_of(llm, "a", loras=lora)
