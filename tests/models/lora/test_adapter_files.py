"""Adapters as PEFT and trainers leave them. Each must add alpha / r * B @ A to the weights that PEFT would adapt."""

import os
import re

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jax_runner import LoRARequest
from jax_runner.models.checkpoint.tensor_files import TensorFiles
from jax_runner.runner.lora.library import AdapterLibrary
from tests.support import tiny

PEFT = "base_model.model."
TENSORS = tiny.adapter_tensors("lora-qv")
MODULES = [f"layers.{layer}.self_attn.{name}_proj" for layer in range(2) for name in "qv"]
Q = f"{PEFT}model.{MODULES[0]}"
SCALE = 2 / 4
MERGE = "merge_and_unload"
RESIZED = "vocabulary was resized.*resize_token_embeddings"


@pytest.fixture(scope="module")
def engines(make_llm):
    return {name: make_llm(name, enable_lora=True).engine for name in ("llama", "gemma3", "qwen3")}


@pytest.fixture
def read(engines, checkpoints, tmp_path):
    """Gives what an adapter adds to each weight that it changes, and its own tables.

    With no tensors, it reads the folder as it is.
    """

    def read(tensors=TENSORS, model="llama", has_base_files=True, **changes):
        if tensors is not None:
            tiny.write_adapter(tmp_path, "lora-qv", tensors, **changes)
        layout = engines[model].runner.plan.lora_layout
        base_files = [checkpoints[model] / "model.safetensors"] * has_base_files
        adapter = AdapterLibrary(layout, engines[model].family, 1, lambda: base_files)(LoRARequest("a", 1, tmp_path))
        added = {}
        for piece in layout.targets.matrices:
            *layer, row, _ = piece.start
            shrink, expand = adapter.stacks[piece.path]
            added[piece.name.removesuffix(".weight")] = expand[*layer, row : row + piece.shape[0]] @ shrink[*layer, :]
        return {module: change for module, change in added.items() if change.any()} | adapter.tables

    return read


def assert_adds(added, modules=MODULES, tensors=TENSORS, scale=SCALE):
    assert sorted(added) == sorted(modules)
    for module in modules:
        a, b = (tensors[f"{PEFT}model.{module}.lora_{half}.weight"].astype(np.float64) for half in "AB")
        np.testing.assert_allclose(added[module], scale * b @ a, rtol=0, atol=1e-6)


def renamed(pattern, replacement, tensors=TENSORS):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"model\.layers", "layers"),  # AutoModel
        (r"^base_model\.model\.", ""),
        (r"model\.layers", "_orig_mod.model.layers"),
        ("^", "_orig_mod.module."),
        ("self_attn", "_fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
        (r"\.weight", ".default.weight"),
    ],
)
def test_names_that_wrappers_leave(read, caplog, pattern, replacement):
    assert_adds(read(renamed(pattern, replacement)))
    assert caplog.messages == []


def test_patterns_are_for_the_names_that_the_trainer_saw(read):
    patterns = {"alpha_pattern": {r"^model\..*": 4}}
    assert_adds(read(renamed("^", "_orig_mod."), **patterns), scale=1)
    assert_adds(read(renamed(r"model\.layers", "_orig_mod.model.layers"), **patterns))


@pytest.mark.parametrize(
    ("text", "vision"),
    [
        ("model.language_model", "model.vision_tower"),
        ("language_model.model", "vision_tower.vision_model"),
        ("language_model", "vision_tower"),
    ],
)
def test_gemma_skips_the_vision_tensors(read, caplog, text, vision):
    weights = tiny.tensors(tiny.CONFIGS["gemma3"])
    rows, columns = weights[f"model.{MODULES[0]}.weight"].shape
    random = np.random.default_rng(0)
    own = {f"{Q}.lora_A.weight": random.random((4, columns)), f"{Q}.lora_B.weight": random.random((rows, 4))}
    tensors = renamed(r"model\.layers", f"{text}.layers", own)
    tensors[f"{PEFT}{vision}.encoder.{MODULES[0]}.lora_A.weight"] = np.ones((64, 16))
    tensors[f"{PEFT}multi_modal_projector.mm_input_projection_weight"] = np.ones((16, 16))
    changes = {"target_modules": [MODULES[0]], "modules_to_save": ["multi_modal_projector"]}
    assert_adds(read(tensors, "gemma3", **changes), MODULES[:1], own)
    [line] = caplog.messages
    assert "which text doesn't use" in line


@pytest.mark.parametrize(
    ("changes", "modules", "warning"),
    [
        ({"target_modules": r"model\..*\.[qv]_proj"}, MODULES, None),
        ({"target_modules": "all-linear"}, MODULES, "no weights for model.layers.0."),
        ({"target_modules": ["q_proj", "proj"]}, MODULES[::2], "doesn't target"),
        ({"exclude_modules": ["0.self_attn.q_proj"]}, MODULES[1:], "doesn't target"),
        ({"exclude_modules": r".*\.1\..*"}, MODULES[:2], "doesn't target"),
        ({"layers_to_transform": 0}, MODULES[:2], "doesn't target"),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, MODULES[2:], "doesn't target"),
        ({"layers_to_transform": 1, "layers_pattern": ["h", "layers"]}, MODULES[2:], "doesn't target"),
        ({"target_modules": None}, MODULES, None),
        ({"modules_to_save": ["classifier", "score"], "ensure_weight_tying": True}, MODULES, None),
        ({"lorap_emb_lr": 1e-6, "lora_dropout": 0.1, "eva_config": {"rho": 2}, "loftq_config": {}}, MODULES, None),
        ({"bias": "all", "fan_in_fan_out": True, "init_lora_weights": "mica"}, MODULES, None),
        ({"use_later": False, "later_config": None, "qalora_group_size": 16}, MODULES, None),
    ],
)
def test_the_config_decides_what_is_adapted(read, caplog, changes, modules, warning):
    assert_adds(read(**changes), modules)
    assert [warning in line for line in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_types_and_training_state(read, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in TENSORS.items()}
    state = {f"{Q}.lora_velora_embed": np.ones(4), f"{Q}.lora_monteclora_sampler.std_prior": np.ones(4)}
    assert_adds(read(tensors | state), tensors=tensors)


def test_a_copy_of_a_table_is_kept_only_if_it_may_differ_from_the_models(read):
    head = tiny.tensors(tiny.CONFIGS["llama"])["lm_head.weight"]
    assert_adds(read(TENSORS | {f"{PEFT}lm_head.weight": head.astype(np.float64)}))
    trained = head.copy()
    trained[-1, -1] += 0.001
    for copy, has_base_files in ((head, False), (trained, True), (head.astype(jnp.bfloat16), True)):
        added = read(TENSORS | {f"{PEFT}lm_head.weight": copy}, has_base_files=has_base_files)
        np.testing.assert_array_equal(added["head.weight"].values, copy.astype(np.float32))


def test_whole_tensors_in_a_state_dict_that_has_the_adapters_name(read):
    own = {f"{PEFT}lm_head.modules_to_save.sql.weight": np.ones((300, 64))}
    added = read(renamed(r"\.weight", ".sql.weight") | own, modules_to_save=["lm_head"])
    assert (added.pop("head.weight").values == 1).all()
    assert_adds(added)


def test_a_copy_of_a_tied_head(read):
    embedding = tiny.tensors(tiny.CONFIGS["qwen3"])["model.embed_tokens.weight"]
    assert read({f"{PEFT}lm_head.weight": embedding}, "qwen3") == {}


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({}, {"use_dora": True}, MERGE),
        ({}, {"peft_type": "IA3"}, MERGE),
        ({}, {"peft_type": "PREFIX_TUNING"}, "run it with PEFT"),
        ({}, {"init_lora_weights": "olora"}, "path_initial_model_for_weight_conversion"),
        ({}, {"r": 17, "rank_pattern": {"v_proj": 32}}, "build the LLM with max_lora_rank=32"),
        ({}, {"target_modules": "("}, "unusable target_modules"),
        ({}, {"lora_alpha": 1e300}, "not finite in float32; check lora_alpha"),
        ({f"{Q}.lora_A.weight": np.full((4, 64), np.inf)}, {}, "training diverged"),
        ({f"{Q}.lora_A.weight": np.zeros(0)}, {}, "DeepSpeed or FSDP"),
        ({f"{Q}.lora_A.weight": np.zeros((4, 8))}, {"base_model_name_or_path": "x/y"}, "this model.*'x/y'"),
        ({}, {"use_later": True}, "unknown settings {'use_later': True}.*remove them"),
        ({}, {"init_lora_weights": "later"}, "unknown settings {'init_lora_weights': 'later'}"),
        ({}, {"kasa_config": {}}, "KaSA"),
        ({}, {"target_modules": r"language_model\..*"}, "targets none of the modules"),
        ({}, {"layers_to_transform": 0, "layers_pattern": "h"}, "targets none of the modules"),
        ({}, {"target_modules": "all-linear", "init_lora_weights": False}, "no weights for model.layers.0."),
        (renamed("q_proj", "o_proj"), {"target_modules": None}, "no target_modules.*o_proj"),
        ({}, {"modules_to_save": "lm_head"}, "unusable modules_to_save"),
        ({}, {"modules_to_save": ["norm"]}, "model.norm in modules_to_save, and there is no tensor"),
        ({f"{PEFT}model.norm.weight": np.full(64, np.nan)}, {}, "training diverged"),
        ({f"{PEFT}model.layers.0.mlp.up_proj.weight": np.zeros((96, 64))}, {}, f"up_proj.weight.*only.*{MERGE}"),
        ({f"{PEFT}score.weight": np.zeros((2, 64))}, {}, "for a classifier.*num_labels"),
        ({f"{PEFT}lm_head.weight": np.zeros((308, 64))}, {"modules_to_save": ["lm_head"]}, RESIZED),
        ({f"{PEFT}model.embed_tokens.lora_embedding_A": np.zeros((4, 308))}, {}, RESIZED),
        ({}, {"trainable_token_indices": [300]}, RESIZED),
        ({}, {"trainable_token_indices": [3, 3]}, "distinct ids"),
        ({}, {"trainable_token_indices": [3]}, "no tensor.*trainable_tokens_delta"),
        ({f"{Q}.lora_A.{name}.weight": np.zeros(1) for name in ("sql", "chat")}, {}, r"adapters \['chat', 'sql'\]"),
    ],
)
def test_a_refusal_says_what_to_do(read, tensors, changes, message):
    with pytest.raises(ValueError, match=message):
        read(TENSORS | tensors, **changes)


def test_folders_that_hold_no_usable_adapter(read, tmp_path):
    def assert_refused(message):
        with pytest.raises(ValueError, match=message):
            read(None)

    tiny.write_adapter(tmp_path / "sql", "lora-qv")
    assert_refused(r"one of the folders in it, \['sql'\]")
    weights = tiny.write_adapter(tmp_path, "lora-qv") / "adapter_model.safetensors"
    os.truncate(weights, weights.stat().st_size - 1)
    assert_refused("truncated")
    save_file({}, weights)
    assert_refused("holds no tensors; a DeepSpeed or FSDP run")
    weights.rename(tmp_path / "adapter_model.bin")
    assert_refused("safe_serialization=True")


@pytest.mark.parametrize("change", ["config", "weights", "truncation"])
def test_a_save_during_reading_is_an_error_and_not_a_mix(read, tmp_path, monkeypatch, change):
    read_tensor = TensorFiles.read

    def read_then_save(self, name):
        tensor = read_tensor(self, name)
        if change == "config":
            (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
        elif change == "weights":
            save_file({name: -tensor for name, tensor in TENSORS.items()}, tmp_path / "adapter_model.safetensors")
        else:
            os.truncate(tmp_path / "adapter_model.safetensors", 100)
        return tensor

    monkeypatch.setattr(TensorFiles, "read", read_then_save)
    with pytest.raises(ValueError, match="changed during loading"):
        read()
