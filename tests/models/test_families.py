"""What differs by family: refusals, spellings, and families from outside the package."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_runner import register_model
from jax_runner.models import Family, llama_config, llama_sources, registry
from jax_runner.models.layers.activations import ACTIVATIONS
from jax_runner.models.registry import apply_overrides
from tests import reference
from tests.docs.pages import code_blocks
from tests.support import tiny
from tests.support.helpers import assert_matches

GEMMA = tiny.CONFIGS["gemma3"]


def resolve(config, dtype="auto", **overrides):
    return registry.resolve_model(apply_overrides(config, overrides), dtype, on_gpu=False)[1]


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))


@pytest.mark.parametrize(("index", "name"), list(enumerate(tiny.OUTSIDE_CONFIGS)))
def test_the_manuals_examples(make_llm, own_registry, tmp_path, index, name):
    folder = tiny.write_checkpoint(tmp_path, tiny.OUTSIDE_CONFIGS[name])
    with pytest.raises(ValueError, match="register_model adds others"):
        make_llm(folder)
    example = code_blocks("models.md", "python")[1 + index]  # after the page's opening example
    assert index or len(example.splitlines()) < 60  # the second is a whole architecture
    exec(example, {"__name__": "example"})
    model, cases = make_llm(folder).model, reference.load(name)
    assert_matches(make_llm(model), cases, prompt_logprobs=True)
    assert model([cases[4]["prompt"]])[0, -1].argmax() == cases[4]["tokens"][0]


def test_a_family_that_transformers_does_not_know(make_llm, own_registry, tmp_path):
    register_model(Family(architecture="Novel", model_type="novel", configure=llama_config, sources=llama_sources))
    folder = tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"])
    config = tiny.CONFIGS["llama"] | {"architectures": ["Novel"], "model_type": "novel", "hidden_act": "silu"}
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches(make_llm(folder), reference.load("llama")[:3])
    with pytest.raises(TypeError, match=r"takes a jax_runner\.models\.Family"):
        register_model("Novel")


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("granite-hybrid", {"num_local_experts": 1}, "num_experts_per_tok=2; it must be an integer from 1 to 1"),
        ("granite-hybrid", {"position_embedding_type": "alibi"}, "'alibi'"),
        ("granite-hybrid", {"mamba_n_groups": 3}, "mamba_n_groups=3; it must divide"),
        ("qwen3", {"architectures": ["Qwen2MoeForCausalLM"]}, "Qwen2MoeForCausalLM.* is not supported"),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen2", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ("llama", {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "by its model_type, pass hf_over"),
        ("llama", {"is_causal": False}, "isn't causal"),
        ("mistral", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "isn't causal"),
        ("gemma3", {"torch_dtype": "float16"}, "overflow in float16"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("mamba2", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_name(model, fields, message):
    with pytest.raises(ValueError, match=message):
        resolve(tiny.CONFIGS[model] | fields)


@pytest.mark.parametrize(
    "model", ["llama", "qwen2", "gemma3", "gpt2", "mamba2", "granite-hybrid", *tiny.EXPERT_CONFIGS]
)
def test_absurd_sizes_are_refused_before_anything_is_allocated(make_llm, tmp_path, monkeypatch, model):
    monkeypatch.setattr("jax_runner.models.loading.weights._fill", None)
    config = tiny.CONFIGS[model]
    harmless = ["_token_id", "window", "_multiplier", "_scalar", "_interval", "nextn"]
    harmless += ["^intermediate_size"] * (model in ("granite-hybrid", "qwen3.5-moe"))
    harmless += ["_per_layer_input"] * (model == "gemma4-moe")
    for name in [name for name in config if type(config[name]) is int and not re.search("|".join(harmless), name)]:
        (tmp_path / "config.json").write_text(json.dumps(config | {name: 2**40}))
        with pytest.raises(ValueError, match=r"config\.json"):
            make_llm(tmp_path, load_format="dummy")


def test_a_model_larger_than_the_machine_is_refused_with_the_numbers(make_llm):
    with pytest.raises(ValueError, match=r"the weights take 8,192\.\d+ GiB"):
        make_llm(hf_overrides={"hidden_size": 2**16, "vocab_size": 2**24, "head_dim": 16})


@pytest.mark.parametrize("model", tiny.CONFIGS)
def test_a_config_that_transformers_5_wrote_gives_the_same_model(tmp_path, model):
    from jax_runner.models.checkpoint.checkpoint import Checkpoint

    config = {name: value for name, value in tiny.CONFIGS[model].items() if name != "time_step_limit"}
    registry.read_config(registry.find_family(config), config).save_pretrained(tmp_path)
    assert resolve(Checkpoint(tmp_path).config()) == resolve(config)


def test_overrides_of_gemmas_rope_hold_in_both_spellings():
    rewritten = registry.read_config(registry.find_family(GEMMA), GEMMA).to_dict()
    for change in ({"rope_theta": 100.0}, {"rope_local_base_freq": 9.0}, {"rope_scaling": None}, {"vocab_size": 9}):
        assert resolve(rewritten, **change) == resolve(GEMMA, **change) == resolve(GEMMA | change) != resolve(GEMMA)


@pytest.mark.parametrize(
    ("model", "architecture"),
    [
        ("llama", "FSDPLlamaForCausalLM"),
        ("llama", "LLaMAForCausalLM"),
        ("llama", "LlamaForTokenClassification"),
        ("qwen2", "LlamaForCausalLM"),
        ("gpt2", "PeftModelForCausalLM"),
        ("gemma3", "Gemma3ForConditionalGeneration"),
        ("gemma3", "Gemma3TextModel"),
    ],
)
def test_the_model_type_decides_as_in_transformers(caplog, model, architecture):
    assert resolve(tiny.CONFIGS[model] | {"architectures": [architecture]}) == resolve(tiny.CONFIGS[model])
    assert caplog.text.count("its model_type decides") == 1


def test_an_override_of_the_architecture_beats_the_model_type():
    assert resolve(tiny.CONFIGS["llama"], architectures=["MistralForCausalLM"]).architecture == "MistralForCausalLM"


def test_every_layer_of_phi3_has_the_window():
    config = tiny.CONFIGS["phi3"] | {"sliding_window": 8, "layer_types": ["full_attention"] * 2}
    assert [layer.sliding_window for layer in resolve(config).layers] == [8, 8]


@pytest.mark.parametrize(("name", "expected"), [("gelu_fast", [-0.158808, 1.954598]), ("relu2", [0, 4])])
def test_rarer_activations(name, expected):
    activation = ACTIVATIONS[resolve(tiny.CONFIGS["llama"], hidden_act=name).activation]
    assert activation(np.float32([-1, 2])).tolist() == pytest.approx(expected, abs=1e-6)


def test_a_window_that_never_slides_is_no_window():
    assert [layer.sliding_window for layer in resolve(tiny.CONFIGS["phi3"]).layers] == [None, None]
    assert [layer.sliding_window for layer in resolve(tiny.CONFIGS["phi3"], sliding_window=100).layers] == [100, 100]
    assert resolve(tiny.CONFIGS["llama"] | {"sliding_window": 8}) == resolve(tiny.CONFIGS["llama"])


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma(make_llm, tmp_path, prefix):
    folder = tiny.write_checkpoint(tmp_path, GEMMA)
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": GEMMA}))
    tensors = {re.sub(r"^model\.", prefix, name): tensor for name, tensor in tiny.tensors(GEMMA).items()}
    save_file(tensors | {"vision_tower.weight": tensors["lm_head.weight"].copy()}, folder / "model.safetensors")
    assert_matches(make_llm(folder), reference.load("gemma3")[:3])
