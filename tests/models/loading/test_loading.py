import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_runner import LLM
from jax_runner.models.checkpoint.checkpoint import Checkpoint
from jax_runner.models.checkpoint.tensor_files import TensorFiles
from jax_runner.models.loading import weights
from jax_runner.models.loading.layout import WeightLayout
from jax_runner.models.registry import apply_overrides, resolve_model
from tests import reference
from tests.support import tiny
from tests.support.helpers import assert_matches, generate, greedy

LLAMA = tiny.CONFIGS["llama"]
CASES = reference.load("llama")[:4]
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model", LLAMA)


def resolve(config, dtype="auto", on_gpu=False):
    return resolve_model(config, dtype, on_gpu)[1]


def without(mapping, *names):
    return {name: value for name, value in mapping.items() if name not in names}


def test_the_index_decides_among_shards_and_a_stray_file(make_llm, folder):
    tensors = tiny.tensors(LLAMA)
    weight_map = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    for stray in ("model-3.safetensors", "consolidated.safetensors"):
        save_file({name: -tensor for name, tensor in tensors.items()}, folder / stray)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_matches(make_llm(folder), CASES)

    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no model-1\.safetensors"):
        make_llm(folder)


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_any_stored_type_loads_as_any_other(folder, device, stored, dtype):
    tensors = {name: tensor.astype(stored) for name, tensor in tiny.tensors(LLAMA).items()}
    save_file(tensors, folder / "model.safetensors")
    family, config = resolve_model(LLAMA, dtype, on_gpu=False)
    layout = WeightLayout(weights.abstract_model(config, family), device)
    leaves = weights.load_weights(layout, family, Checkpoint(folder), progress=False)
    model = jax.tree.unflatten(jax.tree.structure(layout.shapes), leaves)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {dtype}
    np.testing.assert_array_equal(
        model.blocks[0].attention.qkv.weight[1, 64:96], tensors[KEYS].astype(np.float32).astype(dtype)
    )


def test_loading_holds_one_tensor_beside_the_weights(folder, device, monkeypatch):
    read, before, peaks = TensorFiles.read, sum(array.nbytes for array in jax.live_arrays()), []

    def spy(files, name):
        peaks.append(sum(array.nbytes for array in jax.live_arrays()) - before)
        return read(files, name)

    monkeypatch.setattr(TensorFiles, "read", spy)
    family, config = resolve_model(LLAMA, "float32", on_gpu=False)
    layout = WeightLayout(weights.abstract_model(config, family), device)
    weights.load_weights(layout, family, Checkpoint(folder), progress=False)
    sizes = [tensor.nbytes for tensor in tiny.tensors(LLAMA).values()]
    assert len(peaks) == len(sizes)
    assert max(peaks) < sum(sizes) + max(sizes) + 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: without(tensors, KEYS), f"no tensor {KEYS}"),
        (lambda tensors: without(tensors, "lm_head.weight"), "no tensor lm_head.weight"),
        (lambda tensors: tensors | {KEYS: tensors[KEYS].T.copy()}, rf"{KEYS} has shape \(64, 32\).*\(32, 64\)"),
        (lambda tensors: tensors | {KEYS: tensors[KEYS].astype(np.int8)}, f"{KEYS} has type I8"),
    ],
)
def test_a_bad_tensor_is_named(make_llm, folder, change, message):
    save_file(change(tiny.tensors(LLAMA)), folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


@pytest.mark.parametrize(
    ("name", "length", "message"),
    [
        ("model.safetensors", -10, r"model\.safetensors is truncated, inside the tensor model\.norm\.weight"),
        ("model.safetensors", 20, r"model\.safetensors is truncated"),
        ("model.safetensors", 0, r"model\.safetensors is truncated"),
        ("config.json", 20, r"config\.json can't be read as JSON"),
        ("tokenizer.json", 20, "tokenizer of .* can't be loaded"),
    ],
)
def test_a_truncated_file_is_named(make_llm, folder, name, length, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "no config.json"), ("model.safetensors", "no model.safe"), ("tokenizer.json", "no tokenizer")],
)
def test_a_missing_file_is_named(make_llm, folder, name, message):
    (folder / name).unlink()
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"architectures": ["T5Model"]}, "T5Model.*LlamaForCausalLM, Phi3ForCausalLM"),
        ({"architectures": None, "model_type": "t5"}, "t5.*LlamaForCausalLM"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "tanh"}, "hidden_act='tanh'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported.*longrope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0.0}}, "factor=0.0"),
        ({"rope_scaling": {"rope_type": "linear", "factor": -2.0}}, "factor=-2.0"),
        ({"rope_scaling": "linear"}, "must be dictionaries"),
        ({"rope_theta": float("nan")}, "rope_theta=nan"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps=-1.0"),
        ({"partial_rotary_factor": 0.5}, "llama rotates whole heads"),
        ({"architectures": 5}, "architectures=5"),
        ({"rope_thetta": 10.0}, "'rope_thetta', which is not a field"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(make_llm, overrides, message):
    with pytest.raises(ValueError, match=message):
        make_llm(hf_overrides=overrides)


def test_spellings_of_a_config_give_the_same_model():
    bare = without(LLAMA, "rope_theta")
    spellings = [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "head_dim": None},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}, "head_dim": 16},
    ]
    [config] = {resolve(bare | spelling) for spelling in spellings}
    assert config.layers[0].rope.frequencies[4] == pytest.approx(500**-0.5 / 2)


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 500.0}, {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}}]
)
@pytest.mark.parametrize(
    ("overrides", "frequency"),
    [
        ({"rope_theta": 100.0}, 100**-0.5),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 500**-0.5 / 2),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, 500**-0.5 / 2),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}, 100**-0.5 / 2),
        ({"rope_scaling": None}, 500**-0.5),
    ],
)
def test_an_override_holds_whatever_the_spellings(stored, overrides, frequency):
    config = resolve(apply_overrides(without(LLAMA, "rope_theta") | stored, overrides))
    assert config.layers[0].rope.frequencies[4] == pytest.approx(frequency)


@pytest.mark.parametrize("model", ["llama-yarn", "llama-llama3-tied", "phi3"])
def test_an_override_of_the_trained_length_is_followed(model):
    config, length = tiny.CONFIGS[model], {"original_max_position_embeddings": 20}
    scaling = config["rope_scaling"] | length
    expected = resolve(config | length | {"rope_scaling": scaling})
    for overrides in (length, {"rope_scaling": scaling}, {"rope_parameters": scaling}):
        assert resolve(apply_overrides(config, overrides)) == expected != resolve(config)


def test_tied_embeddings_may_be_stored_twice(make_llm, tmp_path):
    config = tiny.CONFIGS["llama-llama3-tied"]
    folder, tensors = tiny.write_checkpoint(tmp_path, config), tiny.tensors(config)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, folder / "model.safetensors")
    assert_matches(make_llm(folder), reference.load("llama-llama3-tied")[:2])


def test_phi4_minis_shape():
    factors = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    sizes = {"hidden_size": 3072, "num_attention_heads": 24, "num_key_value_heads": 8, "rope_scaling": factors}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    config = resolve(tiny.CONFIGS["phi3-partial"] | sizes | lengths)
    assert (
        config.layers[0].head_dim,
        len(config.layers[0].rope.long_frequencies),
        config.layers[0].rope.long_threshold,
    ) == (128, 48, 4096)
    assert config.layers[0].rope.scale == pytest.approx(1.190238)


def test_auto_dtype():
    half = without(LLAMA, "torch_dtype") | {"dtype": "float16"}
    found = [resolve(config, on_gpu=on_gpu).dtype for config in (LLAMA, half) for on_gpu in (False, True)]
    assert found == ["float32", "bfloat16", "float16", "float16"]
    assert resolve(LLAMA, jax.numpy.bfloat16).dtype == "bfloat16"


def test_dummy_weights_need_only_the_config(make_llm, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "generation_config.json").write_text("not read")
    engines = [make_llm(tmp_path, load_format="dummy", seed=seed) for seed in (0, 0, 1)]
    first, same, other = (generate(llm, {"prompt_token_ids": [1, 2]}, greedy(logprobs=0))[0] for llm in engines)
    assert np.isfinite(first.cumulative_logprob)
    assert first == same != other


@pytest.mark.parametrize("name", ["/no/such/folder", "./nothing", "~/nothing", "", "a/b/c"])
def test_a_path_is_never_looked_up_on_the_hub(name):
    with pytest.raises(ValueError, match="is not a folder; give"):
        LLM(name)
