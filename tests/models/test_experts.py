"""The families with experts, gated delta nets or shared keys: their checkpoints' layouts, meshes and refusals."""

import json
import re

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jax_runner import LoRARequest
from jax_runner.diagnostics.inspect.inspection import decode_step_bytes
from jax_runner.models.layers import moe
from jax_runner.models.loading.weights import abstract_model
from tests import reference
from tests.models.test_families import resolve
from tests.support import tiny, tiny_experts
from tests.support.helpers import assert_adapters_match, assert_matches, generate, greedy, mostly_slow

VISION = {"model.visual.blocks.0.attn.qkv.weight": np.ones((2, 2), np.float32)}
SPREAD = [{"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}]


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_same_weights(llm, other):
    jax.tree.map(np.testing.assert_array_equal, nnx.state(llm.model), nnx.state(other.model))


def fused(tensors):
    """As transformers holds experts in memory, from three tensors for each."""
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(r"experts\.\d", name)}
    for module in {name.partition(".0.gate_proj")[0] for name in tensors if "experts.0.gate_proj" in name}:
        gate, up, down = (
            np.stack([tensors[f"{module}.{expert}.{part}_proj.weight"] for expert in range(tiny_experts.NUM_EXPERTS)])
            for part in ("gate", "up", "down")
        )
        kept |= {f"{module}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{module}.down_proj": down}
    return kept


def multimodal(model, model_type, architecture):
    config = {"model_type": model_type, "architectures": [architecture], "text_config": tiny.CONFIGS[model]}
    tensors = tiny.tensors(tiny.CONFIGS[model])
    return config, {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}


def other_layout(model):
    """A config and tensors that hold the same model."""
    config = tiny.CONFIGS[model]
    tensors = tiny.tensors(config)
    extra = np.ones((2, 2), np.float32)
    if model == "qwen3-next":
        return config, fused(tensors) | {"mtp.fc.weight": extra}
    if model == "glm4-moe":
        return config, fused(tensors) | {"model.layers.3.eh_proj.weight": extra}
    if model == "granite-moe":
        names = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
        for older, newer in (names | {"router.layer.weight": "router.weight"}).items():
            tensors = {name.replace(f"moe.{older}", f"moe.{newer}"): tensor for name, tensor in tensors.items()}
        return config, tensors
    if model == "qwen3.5-moe":
        config, tensors = multimodal(model, "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
        return config, tensors | VISION | {"mtp.layers.0.mlp.experts.0.up_proj.weight": extra}
    config, tensors = multimodal(model, "gemma4", "Gemma4ForConditionalGeneration")
    unused = ["audio_tower.a", "embed_vision.a", "vision_tower.a", "language_model.layers.5.self_attn.k_proj"]
    return config, tensors | {f"model.{name}.weight": extra for name in unused}


@pytest.mark.parametrize("model", ["qwen3-next", "glm4-moe", "granite-moe", "qwen3.5-moe", "gemma4"])
def test_another_layout_gives_the_same_weights_without_a_warning(make_llm, tmp_path, caplog, model):
    config, tensors = other_layout(model)
    assert tensors.keys() != tiny.tensors(tiny.CONFIGS[model]).keys()
    usual = make_llm(model)
    assert_same_weights(make_llm(write(tmp_path, config, tensors), skip_tokenizer_init=True), usual)
    updated = make_llm(model, load_format="dummy")
    updated.update_weights(tensors)
    assert_same_weights(updated, usual)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("options", SPREAD, ids=["sliced", "whole"])
@pytest.mark.parametrize("model", mostly_slow(["qwen3-moe", "gpt-oss"], quick=["qwen3-moe"]))
def test_experts_reach_their_devices_from_the_host_and_from_a_device(make_llm, model, options):
    usual = make_llm(model)
    assert_same_weights(make_llm(model, **options), usual)
    updated = make_llm(model, load_format="dummy", **options)
    updated.update_weights(jax.device_put(tiny.tensors(tiny.CONFIGS[model])))
    assert_same_weights(updated, usual)
    weights = updated.engine.runner.device_state.weights
    held = next(leaf for path, leaf in zip(weights._paths, weights.leaves, strict=True) if path.endswith("up_proj"))
    assert held.addressable_shards[1].data.shape[1:] == ((4, 48, 64) if len(options) == 2 else (8, 24, 64))


def test_a_missing_expert_is_named(make_llm, tmp_path):
    config = tiny.CONFIGS["qwen3-moe"]
    tensors = tiny.tensors(config)
    del tensors["model.layers.2.mlp.experts.6.up_proj.weight"]
    with pytest.raises(ValueError, match=r"no tensor model\.layers\.2\.mlp\.experts\.6\.up_proj\.weight"):
        make_llm(write(tmp_path, config, tensors), skip_tokenizer_init=True)


def test_an_expert_that_gets_no_token_is_never_read(make_llm):
    llm = make_llm("glm4-moe")
    tensors = tiny.tensors(tiny.CONFIGS["glm4-moe"])

    def spoil(expert):
        llm.update_weights({name: one * np.nan for name, one in tensors.items() if f"experts.{expert}." in name})

    spoil(tiny_experts.IDLE_EXPERT)
    assert_matches(llm, reference.load("glm4-moe")[:4])
    spoil(tiny_experts.BUSY_EXPERT)
    assert generate(llm, "a")[0].finish_reason == "error"


@pytest.mark.slow
def test_padding_reaches_no_expert(make_llm, monkeypatch):
    real = moe.apply_experts
    counts = []

    def counting(backend, inputs, expert_ids, *others):
        counts.append((len(expert_ids), int((expert_ids >= 0).sum())))
        return real(backend, inputs, expert_ids, *others)

    monkeypatch.setattr(moe, "apply_experts", counting)
    generate(make_llm("qwen3-moe", enforce_eager=True), [[1, 2, 3, 4, 5]], greedy(max_tokens=2))
    assert counts == [(32, 5 * 3)] * 2 + [(32, 3)] * 2


@pytest.mark.parametrize("model", mostly_slow(["qwen3.5-moe", "gemma4"], quick=["qwen3.5-moe"]))
def test_adapters_on_attention_and_gated_delta_nets(make_llm, adapters, model):
    name = next(name for name, (base, _) in tiny.ADAPTERS.items() if base == model)
    assert_adapters_match(make_llm(model, enable_lora=True), adapters, [name, model])


def test_an_adapter_on_experts_is_refused_by_name(make_llm, tmp_path):
    module = "base_model.model.model.layers.1.mlp.experts.0.up_proj"
    tensors = {f"{module}.lora_A.weight": np.ones((4, 64), "f"), f"{module}.lora_B.weight": np.ones((24, 4), "f")}
    adapter = LoRARequest("a", 1, tiny.write_adapter(tmp_path, "lora-qv", tensors, target_modules=["up_proj"]))
    with pytest.raises(ValueError, match=r"experts\.0\.up_proj.*adapters on experts and routers are not supported"):
        make_llm("qwen3-moe", enable_lora=True).generate("a", lora_request=adapter)


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 9}, "num_experts_per_tok=9; it must be an integer from 1 to 8"),
        ("glm4-moe", {"topk_group": 1}, "topk_group=1; too few"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads=3; it must divide"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "isn't causal"),
        ("gemma4", {"num_kv_shared_layers": 4}, "num_kv_shared_layers=4"),
        ("gemma4", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "intermediate_size that differs by layer"),
        ("gpt-oss", {"torch_dtype": "float16"}, "overflow in float16"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name(model, fields, message):
    with pytest.raises(ValueError, match=message):
        resolve(tiny.CONFIGS[model] | fields)


@pytest.mark.parametrize(
    ("config", "variant"),
    [
        ({"model_type": "glm4_moe_lite", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "deepseek_v32", "kv_lora_rank": 512, "index_topk": 2048}, "sparse attention"),
        ({"model_type": "qwen3_vl_moe", "vision_config": {}, "text_config": {}}, "images"),
    ],
)
def test_a_kind_of_model_that_is_not_built_is_named(config, variant):
    with pytest.raises(ValueError, match=f"{config['model_type']} is not supported.*{variant}, which is not built"):
        resolve(config)


@pytest.mark.oldest
def test_a_family_that_transformers_is_too_old_for_says_so():
    import transformers

    if "gemma4_text" in transformers.CONFIG_MAPPING:
        assert resolve(tiny.CONFIGS["gemma4"]).layer_scalars
    else:
        with pytest.raises(ValueError, match="Gemma4ForCausalLM needs a newer transformers"):
            resolve(tiny.CONFIGS["gemma4"])


def test_overrides_hold_in_every_spelling_or_are_refused():
    moe = tiny.CONFIGS["qwen3-moe"]
    saved = {"num_local_experts" if name == "num_experts" else name: moe[name] for name in moe}
    assert resolve(saved, num_experts=4) == resolve(moe, num_local_experts=4) == resolve(moe | {"num_experts": 4})
    whole, _ = multimodal("qwen3.5", "qwen3_5", "Qwen3_5ForConditionalGeneration")
    assert resolve(whole, text_config={"vocab_size": 9}).vocab_size == 9

    gemma = tiny.CONFIGS["gemma4"]
    change = {"sliding_attention": {"rope_type": "default", "rope_theta": 7.0}}
    expected = resolve(gemma | {"rope_parameters": gemma["rope_parameters"] | change})
    assert resolve(gemma, rope_parameters=change) == expected != resolve(gemma)
    with pytest.raises(ValueError, match="must change Gemma 4's RoPE"):
        resolve(gemma, rope_theta=7.0)
    with pytest.raises(ValueError, match="keeps in its per_layer_config"):
        resolve(gemma | {"per_layer_config": {"2": {"head_dim": 32}}}, global_head_dim=64)


def test_expert_parallelism_needs_experts_that_divide(make_llm):
    with pytest.raises(ValueError, match="needs a model with experts"):
        make_llm(enable_expert_parallel=True)
    with pytest.raises(ValueError, match=r"number of experts; these do: 1$"):
        make_llm("qwen3-moe", load_format="dummy", hf_overrides={"num_experts": 7}, **SPREAD[1])


def test_a_step_must_read_only_the_chosen_experts():
    config = tiny.CONFIGS["qwen3-moe"]
    unread = r"embed_tokens|experts\.[3-7]\."
    expected = sum(tensor.nbytes for name, tensor in tiny.tensors(config).items() if not re.search(unread, name))
    assert decode_step_bytes(abstract_model(resolve(config), None)) == expected
