"""Families that use only what docs/models.md tells: they work, or the error names the cause."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops import rearrange
from flax import nnx
from safetensors.numpy import load_file

from jax_runner import LLM, register_model
from jax_runner.models import Family, Model, Source, add_lora, llama_config, llama_sources, registry
from jax_runner.models.decoder import Decoder
from jax_runner.models.model import named_weights
from tests import reference
from tests.models.loading.test_saved_folders import LLAMA, TENSORS, assert_holds, load, open_source, without, write
from tests.support import tiny, tiny_neox, tiny_quantized
from tests.support.helpers import assert_matches


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))


class Linear(nnx.Module):
    def __init__(self, rows, columns, dtype, has_bias=True):
        self.weight = nnx.Param(jnp.zeros((rows, columns), dtype))
        self.bias = nnx.Param(jnp.zeros(rows, dtype)) if has_bias else None

    def __call__(self, inputs):
        outputs = jnp.dot(inputs, self.weight[...].T, precision="highest")
        return outputs if self.bias is None else outputs + self.bias[None]


class LayerNorm(nnx.Module):
    def __init__(self, config):
        self.eps = config.norm_eps
        self.weight, self.bias = (nnx.Param(jnp.zeros(config.hidden_size, config.dtype)) for _ in "ab")

    def __call__(self, hidden):
        return jax.nn.standardize(hidden, epsilon=self.eps) * self.weight[None] + self.bias[None]


class Layer(nnx.Module):
    def __init__(self, config, index):
        size, inner, dtype = config.hidden_size, config.intermediate_size, config.dtype
        self.index, self.head_dim = index, config.layers[index].head_dim
        self.input_layernorm, self.post_attention_layernorm = LayerNorm(config), LayerNorm(config)
        self.attention = nnx.Dict(query_key_value=Linear(3 * size, size, dtype), dense=Linear(size, size, dtype))
        self.mlp = nnx.Dict(dense_h_to_4h=Linear(inner, size, dtype), dense_4h_to_h=Linear(size, inner, dtype))

    def __call__(self, hidden, context):
        fused = self.attention.query_key_value(self.input_layernorm(hidden))
        qkv = rearrange(fused, "token (head part dim) -> token (part head) dim", part=3, dim=self.head_dim)
        attended = self.attention.dense(context.attend(qkv, self.index).reshape(hidden.shape))
        inner = jax.nn.gelu(self.mlp.dense_h_to_4h(self.post_attention_layernorm(hidden)), approximate=False)
        return hidden + attended + self.mlp.dense_4h_to_h(inner)


class NeoX(Model):
    def __init__(self, config):
        self.config = config
        table = config.vocab_size, config.hidden_size, config.dtype
        self.embed_in, self.embed_out = (Linear(*table, has_bias=False) for _ in "ab")
        self.layers = nnx.List([Layer(config, index) for index in range(len(config.layers))])
        self.final_layer_norm = LayerNorm(config)

    def forward(self, token_ids, context):
        hidden = self.embed_in.weight[token_ids]
        for layer in self.layers:
            hidden = layer(hidden, context)
        return self.final_layer_norm(hidden)

    def logits(self, hidden):
        return self.embed_out(hidden).astype("float32")


NEOX = Family(
    architecture="GPTNeoXForCausalLM",
    model_type="gpt_neox",
    configure=lambda hf, dtype: llama_config(hf, dtype, partial_rotary=True, norm_eps=hf.layer_norm_eps),
    prefixes=("gpt_neox.",),
    build=NeoX,
)


def test_gpt_neox_loads_with_a_quarter_of_each_head_rotated(tmp_path):
    register_model(NEOX)
    source = open_source(tiny_neox.write_checkpoint(tmp_path))
    layer = source.shapes.config.layers[0]
    assert (layer.num_kv_heads, layer.rope.frequencies) == (4, pytest.approx((1, 500**-0.5)))
    np.testing.assert_array_equal(load(tmp_path)["embed_out.weight"], tiny_neox.tensors()["embed_out.weight"])


@pytest.mark.slow
@pytest.mark.oldest
def test_gpt_neox_gives_transformers_tokens(make_llm, tmp_path):
    register_model(NEOX)
    assert_matches(make_llm(tiny_neox.write_checkpoint(tmp_path)), reference.load("gpt-neox"))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"configure": llama_config}, "passes partial_rotary=True to llama_config"),
        ({"prefixes": ("model.",)}, r"no tensor embed_in\.weight, .* gpt_neox\.embed_in\.weight; .*`prefixes`"),
        ({"unused_tensors": "inv_freq"}, r"holds gpt_neox\.layers\.0\.attention\.bias.*`unused_tensors`"),
    ],
)
def test_a_slip_in_a_family_is_named(tmp_path, slip, message):
    register_model(dataclasses.replace(NEOX, **slip))
    with pytest.raises(ValueError, match=message):
        load(tiny_neox.write_checkpoint(tmp_path))


def test_your_own_architecture_is_refused_a_cache_whose_scales_it_would_ignore(tmp_path):
    register_model(NEOX)
    scheme = tiny_quantized.compressed("dense", kv_cache_scheme={"type": "float", "num_bits": 8})
    scales = {"gpt_neox.layers.0.self_attn.k_scale": np.ones(1, np.float32)}
    write(tmp_path, tiny_neox.tensors() | scales, tiny_neox.CONFIG | {"quantization_config": scheme})
    with pytest.raises(ValueError, match="pass kv_cache_dtype='float32'"):
        load(tmp_path)
    assert "embed_in.weight" in load(tmp_path, kv_cache_dtype="float32")


NEOX_WEIGHTS = without(tiny_neox.tensors(), r"attention\.(masked_)?bias")
DENSE = "gpt_neox.layers.1.attention.dense.weight"
TABLE, HEAD = "gpt_neox.embed_in.weight", "embed_out.weight"


def open_llm(folder, **options):
    return LLM(folder, dtype="float32", skip_tokenizer_init=True, enforce_eager=True, max_model_len=16, **options)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without(NEOX_WEIGHTS, DENSE), f"has no tensor {DENSE}"),
        (NEOX_WEIGHTS | {DENSE: np.ones((64, 3), np.float32)}, rf"{DENSE} has shape \(64, 3\)"),
        (NEOX_WEIGHTS | {"gpt_neox.extra.weight": np.ones(3, np.float32)}, "holds gpt_neox.extra.weight, which"),
    ],
)
def test_a_load_and_an_update_check_your_own_architectures_tensors(tmp_path, tensors, message):
    register_model(NEOX)
    llm = open_llm(write(tmp_path, NEOX_WEIGHTS, tiny_neox.CONFIG))
    write(tmp_path, tensors, tiny_neox.CONFIG)
    for call in (load, llm.update_weights):
        with pytest.raises(ValueError, match=message):
            call(tmp_path)


def test_your_own_architecture_is_updated_from_a_folder_and_saved(tmp_path):
    register_model(NEOX)
    llm = open_llm(write(tmp_path, NEOX_WEIGHTS, tiny_neox.CONFIG))
    negated = {name: -tensor for name, tensor in NEOX_WEIGHTS.items()}
    llm.update_weights(write(tmp_path, negated, tiny_neox.CONFIG))
    llm.save_pretrained(tmp_path / "save")
    assert_same(load_file(tmp_path / "save" / "model.safetensors"), negated)
    assert_same(load(tmp_path / "save"), {name.removeprefix("gpt_neox."): one for name, one in negated.items()})
    with pytest.raises(ValueError, match=r"describes another model .* layer_norm_eps"):
        llm.update_weights(write(tmp_path, config=tiny_neox.CONFIG | {"layer_norm_eps": 0.1}))


class TiedNeoX(NeoX):
    def __init__(self, config):
        super().__init__(config)
        if config.tied_embeddings:
            del self.embed_out


def test_a_head_that_your_family_names_is_tied_and_untied_as_ours_are(tmp_path, caplog):
    sources = {"embedding": [Source("embed_in")], "head": [Source("embed_out")]}
    register_model(dataclasses.replace(NEOX, build=TiedNeoX, sources=lambda config: sources))
    config = tiny_neox.CONFIG | {"tie_word_embeddings": True}
    assert HEAD not in load(write(tmp_path, NEOX_WEIGHTS | {HEAD: NEOX_WEIGHTS[TABLE].copy()}, config))
    np.testing.assert_array_equal(load(write(tmp_path, NEOX_WEIGHTS, config))[HEAD], NEOX_WEIGHTS[HEAD])
    assert caplog.text.count(f"{HEAD} differs from {TABLE}") == 1


@pytest.mark.parametrize("config_says_so", [False, True])
def test_a_save_keeps_a_tie_that_only_your_own_class_knows_of(tmp_path, config_says_so):
    """With a stale copy of the head, or without the field, transformers would load another model."""

    def headless(config):
        model = NeoX(config)
        del model.embed_out
        return model

    family = dataclasses.replace(
        NEOX,
        configure=lambda hf, dtype: dataclasses.replace(NEOX.configure(hf, dtype), tied_embeddings=config_says_so),
        build=headless,
        unused_tensors="lm_head",
    )
    register_model(family)
    own = without(NEOX_WEIGHTS, HEAD)
    config = tiny_neox.CONFIG | {"tie_word_embeddings": True}
    open_llm(write(tmp_path, own | {"lm_head.weight": own[TABLE].copy()}, config)).save_pretrained(tmp_path / "save")
    assert_same(load_file(tmp_path / "save" / "model.safetensors"), own)
    assert json.loads((tmp_path / "save" / "config.json").read_text())["tie_word_embeddings"] is True


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda folder: load(folder, quantization="fp8"), "your own architecture has no quantized layers"),
        (lambda folder: load(folder, convert="classify"), "your own architecture, which can embed but not classify"),
        (lambda folder: open_llm(folder, enable_lora=True), "your own architecture has none that take adapters"),
        (lambda folder: add_lora(open_llm(folder).model, 2, 2), "give your own architecture nnx.LoRA"),
    ],
)
def test_what_needs_the_built_in_layers_is_refused_by_name(tmp_path, use, message):
    register_model(NEOX)
    with pytest.raises(ValueError, match=message):
        use(write(tmp_path, NEOX_WEIGHTS, tiny_neox.CONFIG))


class WithGain(Decoder):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nnx.Param(jnp.zeros(3, config.dtype))


def test_your_own_class_of_built_in_layers_is_quantized_and_takes_adapters(tmp_path):
    ours = load(write(tmp_path, TENSORS), quantization="fp8")
    register_model(dataclasses.replace(registry.find_family(LLAMA), build=WithGain))
    gain = {"gain": np.arange(3, dtype=np.float32)}
    llm = open_llm(write(tmp_path, TENSORS | gain), quantization="fp8", enable_lora=True)
    assert_same({path: weight[...] for path, weight in named_weights(llm.model).items()}, ours | gain)
    assert llm.load_adapter("new", add_lora(llm.model, 2, 2)).lora_name == "new"


def write_wrapped(folder, outer_type):
    """The tiny Llama, as the text model of another. Only the outer config has the EOS id."""
    text = {name: value for name, value in LLAMA.items() if name != "eos_token_id"}
    config = {"architectures": ["Wrapper"], "model_type": outer_type, "text_config": text, "eos_token_id": 7}
    return write(folder, {f"text.{name}": tensor for name, tensor in TENSORS.items()}, config)


@pytest.mark.oldest
@pytest.mark.parametrize(("outer_type", "family_type"), [("llava", "llava"), ("novel", "novel"), ("llava", "llama")])
def test_a_text_config_whose_inner_type_is_llama(tmp_path, outer_type, family_type):
    write_wrapped(tmp_path, outer_type)
    with pytest.raises(ValueError, match="of the type 'llama', needs a registered family with a `text_config`"):
        load(tmp_path)
    family = Family(
        architecture="Wrapper",
        model_type=family_type,
        configure=llama_config,
        sources=llama_sources,
        prefixes=("text.", "text.model."),
        text_config=lambda raw: raw["text_config"] if raw.get("model_type") == outer_type else None,
    )
    register_model(family)
    source = open_source(tmp_path, hf_overrides={"rms_norm_eps": 1e-3})
    assert (source.family, source.eos_ids, source.shapes.config.norm_eps) == (family, {7}, 1e-3)
    assert source.shapes.config.layers == registry.resolve_model(LLAMA, "float32", on_gpu=False)[1].layers
    assert_holds(load(tmp_path), TENSORS)
    assert registry.find_family(tiny.CONFIGS["llama"]).architecture == "LlamaForCausalLM"


def test_a_built_in_wrapper_around_another_type_is_refused(tmp_path):
    with pytest.raises(ValueError, match="text_config of the type 'llama', and the text model of a gemma3 must be"):
        load(write_wrapped(tmp_path, "gemma3"))
