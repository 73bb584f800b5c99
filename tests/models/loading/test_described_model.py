"""A checkpoint runs as the model that its files describe, or is refused."""

import json

import numpy as np
import pytest

from jax_runner.models.checkpoint.generation import eos_ids, sampling_defaults
from tests.models.loading.test_saved_folders import LLAMA, TENSORS, assert_holds, load, without, write
from tests.models.test_families import resolve
from tests.support import tiny, tiny_encoders

ROW = np.ones((1, 64), np.float32)


@pytest.mark.parametrize(
    ("model", "bias"), [("qwen2", "k_proj"), ("gpt2", "ln_f"), ("mamba2", "conv1d"), ("llama-linear-biases", "up_proj")]
)
def test_a_missing_bias_is_refused(tmp_path, model, bias):
    config = tiny.CONFIGS[model]
    with pytest.raises(ValueError, match=rf"no tensor .*{bias}\.bias; if the model was trained without"):
        load(write(tmp_path, without(tiny.tensors(config), rf"{bias}\.bias"), config))


def test_a_llama_that_was_converted_from_qwen_has_no_bias_on_its_attentions_output(tmp_path):
    config = tiny.CONFIGS["llama-linear-biases"]
    weights = load(write(tmp_path, without(tiny.tensors(config), r"o_proj\.bias"), config))
    assert weights["blocks.0.attention.qkv.bias"].all() and not weights["blocks.0.attention.out.bias"].any()
    with pytest.raises(ValueError, match=r"no tensor model\.layers\.1\.self_attn\.o_proj\.bias"):
        load(write(tmp_path, without(tiny.tensors(config), r"1\.self_attn\.o_proj\.bias"), config))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("model.layers.0.self_attn.q_proj.bias", "the config.json that was saved with these weights"),
        ("model.layers.0.self_attn.q_norm.weight", "the config.json that was saved with these weights"),
        ("model.layers.2.mlp.up_proj.weight", "the config.json that was saved with these weights"),
        ("lm_head.bias", "the config.json that was saved with these weights"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", "merge_and_unload"),
        ("score.weight", 'convert="classify"'),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(tmp_path, name, advice):
    with pytest.raises(ValueError, match=f"holds {name}, which .* does not use; .*{advice}"):
        load(write(tmp_path, TENSORS | {name: ROW}))


def test_tensors_that_change_no_output_are_skipped(tmp_path, caplog):
    names = ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.rotary_emb.inv_freq", "v_head.summary.weight"]
    assert_holds(load(write(tmp_path, TENSORS | dict.fromkeys(names, ROW))), TENSORS)
    assert not caplog.text


def test_an_override_may_cut_the_model_short(tmp_path):
    weights = load(write(tmp_path, TENSORS), hf_overrides={"num_hidden_layers": 1})
    np.testing.assert_array_equal(weights["blocks.0.mlp.down.weight"], [TENSORS["model.layers.0.mlp.down_proj.weight"]])


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_another_tasks_checkpoint_runs_without_its_head_only_on_request(tmp_path, task):
    head = "score.weight" if task == "TokenClassification" else "qa_outputs.weight"
    write(tmp_path, TENSORS | {head: ROW}, LLAMA | {"architectures": [f"LlamaFor{task}"]})
    with pytest.raises(ValueError, match=f"describes a LlamaFor{task}, and the head for that task is not supported"):
        load(tmp_path)
    assert_holds(load(tmp_path, hf_overrides={"architectures": ["LlamaForCausalLM"]}), TENSORS)
    assert "head.weight" not in load(tmp_path, convert="embed")


def test_a_tagger_is_not_run_as_an_embedder(tmp_path):
    config = tiny_encoders.CONFIGS["bert-reranker"] | {"architectures": ["BertForTokenClassification"]}
    with pytest.raises(ValueError, match="describes a BertForTokenClassification"):
        load(write(tmp_path, tiny_encoders.tensors("bert-reranker"), config))


def test_a_classifier_never_loses_a_part_of_its_head(tmp_path):
    tensors = tiny_encoders.tensors("qwen3-classifier") | {"score.bias": np.ones(3, np.float32)}
    with pytest.raises(ValueError, match=r"holds score\.bias, which"):
        load(write(tmp_path, tensors, tiny_encoders.CONFIGS["qwen3-classifier"]))


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3-next", "linear_allow_neg_eigval", True),
        ("qwen3.5-moe", "layer_scale", True),
        ("llama", "logit_scale", 0.5),
        ("mistral", "llama_4_scaling", {"beta": 0.1}),
        ("gemma4", "attn_logit_softcapping", 50.0),
    ],
)
def test_a_field_on_which_vllm_and_transformers_disagree_is_refused(model, name, value):
    config = tiny.CONFIGS[model]
    with pytest.raises(ValueError, match=f"has {name}=.*vLLM follows it and transformers ignores it"):
        resolve(config | {name: value})
    assert resolve(config | {name: value}, **{name: None}) == resolve(config)


def test_the_values_on_which_they_agree_load():
    agreed = {"output_gate_type": "swish", "linear_allow_neg_eigval": False, "attn_output_gate": True}
    assert resolve(tiny.CONFIGS["qwen3.5"] | agreed) == resolve(tiny.CONFIGS["qwen3.5"])


def with_floats(fields):
    return json.loads(json.dumps(fields), parse_int=float)


@pytest.mark.parametrize(
    "model",
    [pytest.param(name, marks=[pytest.mark.oldest] * (name not in tiny.EXPERT_CONFIGS)) for name in tiny.CONFIGS],
)
def test_a_config_may_write_whole_numbers_as_floats(model):
    assert repr(resolve(with_floats(tiny.CONFIGS[model])).layers) == repr(resolve(tiny.CONFIGS[model]).layers)
    assert resolve(with_floats(tiny.CONFIGS[model])) == resolve(tiny.CONFIGS[model])


def test_a_generation_config_may_write_whole_numbers_as_floats():
    fields = {"top_k": 20, "max_new_tokens": 32, "eos_token_id": [2, 7], "suppress_tokens": [3]}
    assert repr(sampling_defaults(with_floats(fields), 10)) == repr(sampling_defaults(fields, 10))
    assert repr(sorted(eos_ids({"eos_token_id": 1.0}, with_floats(fields), None))) == "[1, 2, 7]"
