"""`export_weights`, `save_pretrained`, updates from a folder, and the sleep that drops weights."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_runner.models import add_lora, save_adapter
from jax_runner.models.saving import checkpoint as saving
from tests import reference
from tests.support import tiny, tiny_quantized
from tests.support.helpers import assert_matches, generate, mostly_slow, run_python

CASES = reference.load("llama")[3:5]
TENSORS = tiny.tensors(tiny.CONFIGS["llama"])
NEGATED = {name: -tensor for name, tensor in TENSORS.items()}
SHARDED = {"max_shard_bytes": 150_000}


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


@pytest.mark.parametrize("name", mostly_slow(tiny.CONFIGS, ["llama-llama3-tied", "gpt2", "gpt-oss", "qwen3-moe"]))
def test_each_family_is_saved_with_its_own_names_and_values(make_llm, tmp_path, name):
    llm = make_llm(name)
    original = tiny.tensors(tiny.CONFIGS[name])
    assert_equal(llm.export_weights(), original)
    llm.save_pretrained(tmp_path, **SHARDED)
    assert_equal(stored(tmp_path), original)
    again = make_llm(tmp_path)
    assert again.model.config == llm.model.config
    jax.tree.map(np.testing.assert_array_equal, again.model, llm.model)


def test_a_save_has_the_config_the_tokenizer_its_template_and_the_generation_config(make_llm, checkpoints, tmp_path):
    source = Path(shutil.copytree(checkpoints["llama"], tmp_path / "source"))
    generation = {"temperature": 0.3, "do_sample": True, "eos_token_id": [tiny.EOS, 7]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    llm = make_llm(source, dtype="bfloat16", hf_overrides={"rms_norm_eps": 0.5})
    llm.get_tokenizer().chat_template = "{{ messages[0].content }} é"
    shutil.rmtree(source)
    saved = tmp_path / "new" / "folder"
    llm.save_pretrained(saved)
    again = make_llm(saved, dtype="auto")
    assert (again.model.config.dtype, again.model.config.norm_eps) == ("bfloat16", 0.5)
    assert json.loads((saved / "generation_config.json").read_text()) == generation
    assert again.get_tokenizer().chat_template == llm.get_tokenizer().chat_template
    assert again.get_tokenizer().encode("a b") == llm.get_tokenizer().encode("a b")
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1


def test_random_weights_and_a_model_in_memory_get_transformers_names(make_llm, tmp_path):
    for name in ("llama", "gpt2", "mamba2"):
        assert make_llm(name, load_format="dummy").export_weights().keys() == tiny.tensors(tiny.CONFIGS[name]).keys()
    make_llm(make_llm().model).save_pretrained(tmp_path)
    assert_equal(stored(tmp_path), TENSORS)
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"bos_token_id": 256, "eos_token_id": 257}


@pytest.mark.parametrize("kept", [["model.embed_tokens.weight", "lm_head.weight"], ["lm_head.weight"]])
def test_tied_tensors_keep_the_names_that_they_had_without_a_trainers_wrappers(make_llm, tmp_path, kept):
    config = tiny.CONFIGS["llama-llama3-tied"]
    tensors = tiny.tensors(config)
    tensors |= dict.fromkeys(kept, tensors.pop("model.embed_tokens.weight"))
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    assert_equal(make_llm(tiny_quantized.write_checkpoint(tmp_path, config, wrapped)).export_weights(), tensors)


def test_a_model_that_only_pools_saves_no_stale_copy_of_its_embedding(make_llm, tmp_path):
    config = tiny.CONFIGS["llama-llama3-tied"]
    tensors = tiny.tensors(config)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    llm = make_llm(tiny_quantized.write_checkpoint(tmp_path / "source", config, tensors | head), runner="pooling")
    llm.save_pretrained(tmp_path / "saved")
    assert_equal(stored(tmp_path / "saved"), tensors)


TEXT_CONFIG = {name: value for name, value in tiny.CONFIGS["gemma3"].items() if name != "architectures"}
TEXT_TENSORS = {f"language_model.{name}": tensor for name, tensor in tiny.tensors(TEXT_CONFIG).items()}


def tower_of(value):
    return {"vision_tower.patch.weight": np.full(6, value, np.float16)}


def write_multimodal(folder, tower):
    tiny_quantized.write_checkpoint(folder, TEXT_CONFIG, TEXT_TENSORS | tower)
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": TEXT_CONFIG}
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {}}))
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def test_a_tower_for_images_is_carried_over_even_when_saving_in_place(make_llm, tmp_path, caplog):
    text, tensors, tower = TEXT_CONFIG, TEXT_TENSORS, tower_of(1)
    source = write_multimodal(tmp_path / "source", tower)
    llm = make_llm(source, hf_overrides={"rms_norm_eps": 0.5})
    for folder in (source, source, tmp_path / "other"):
        llm.save_pretrained(folder, **SHARDED)
        assert_equal(stored(folder), tensors | tower)
        saved = json.loads((folder / "config.json").read_text())
        assert (saved["model_type"], saved["text_config"]) == ("gemma3", text | {"rms_norm_eps": 0.5})
        assert (folder / "preprocessor_config.json").exists()
    save_adapter(add_lora(llm.model, 2, 2, ["q_proj"]), tmp_path / "adapter")
    assert all(name.startswith("base_model.model.model.language_model.layers") for name in stored(tmp_path / "adapter"))
    shutil.rmtree(source)
    write_multimodal(source, tower_of(2))
    llm.save_pretrained(tmp_path / "last")
    assert_equal(stored(tmp_path / "last"), tensors)
    assert "the save lacks vision_tower.patch.weight" in caplog.text


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_save_has_the_tower_of_the_latest_update(make_llm, tmp_path, load_format):
    def assert_saves(llm, value):
        llm.save_pretrained(tmp_path / "saved", overwrite=True)
        assert_equal(stored(tmp_path / "saved"), TEXT_TENSORS | tower_of(value))

    llm = make_llm(write_multimodal(tmp_path / "1", tower_of(1)), load_format=load_format)
    llm.update_weights(write_multimodal(tmp_path / "2", tower_of(2)))
    shutil.rmtree(tmp_path / "2")
    assert_saves(llm, 2)
    earlier = llm.model
    llm.update_weights(tower := tower_of(3))
    tower["vision_tower.patch.weight"][:] = 0
    llm.update_weights(nnx.state(llm.model))
    assert_saves(llm, 3)
    assert_saves(make_llm(earlier), 2)
    llm.update_weights(make_llm(tmp_path / "1").model)
    trained = make_llm(tmp_path / "1")
    trained.update_weights(nnx.state(trained.model))
    shutil.rmtree(tmp_path / "1")
    assert_saves(llm, 1)
    assert_saves(trained, 1)
    assert (tmp_path / "saved" / "preprocessor_config.json").exists()


def test_a_model_that_a_jitted_function_returns_keeps_its_checkpoint(make_llm, checkpoints, tmp_path):
    step = jax.jit(lambda model: model)
    for index, (eos, template) in enumerate([(2, "a"), (7, "a"), (7, "b")]):
        config = tiny.CONFIGS["llama"] | {"eos_token_id": eos}
        source = tiny.write_checkpoint(tmp_path / f"source-{index}", config)
        (source / "chat_template.jinja").write_text(template)
        saved = tmp_path / f"saved-{index}"
        make_llm(step(make_llm(source).model)).save_pretrained(saved)
        assert json.loads((saved / "config.json").read_text())["eos_token_id"] == eos
        assert (saved / "chat_template.jinja").read_text() == template
    for source in (checkpoints["llama"], Path(shutil.copytree(checkpoints["llama"], tmp_path / "copy"))):
        save_adapter(step(add_lora(make_llm(source).model, 2, 2)), tmp_path / "adapter", overwrite=True)
        assert str(source) in (tmp_path / "adapter" / "adapter_config.json").read_text()


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_master_weights_are_saved_in_their_own_type(make_llm, tmp_path, quantization):
    master = jax.tree.map(lambda weight: weight + 1e-5, nnx.state(make_llm().model))
    llm = make_llm(dtype="bfloat16", quantization=quantization)
    llm.update_weights(master)
    llm.sleep(level=2)
    for weights in (master, jax.device_get(master)):
        llm.save_pretrained(tmp_path, weights=weights)
        assert_equal(stored(tmp_path), {name: tensor + np.float32(1e-5) for name, tensor in TENSORS.items()})
    assert make_llm(tmp_path, dtype="auto").model.config.dtype == "float32"
    llm.update_weights(master)
    with pytest.raises(ValueError, match="weights that this save would lose"):
        llm.save_pretrained(tmp_path)


def test_the_engine_gives_the_weights_that_a_trainers_state_lacks(llm, tmp_path):
    llm.save_pretrained(tmp_path, weights={"norm": {"weight": NEGATED["model.norm.weight"]}})
    assert_equal(stored(tmp_path), TENSORS | {"model.norm.weight": NEGATED["model.norm.weight"]})
    for weights, message in (({"norm": {"weight": np.zeros(3)}}, "has shape"), ({"a": np.zeros(3)}, "has not")):
        with pytest.raises(ValueError, match=message):
            llm.save_pretrained(tmp_path, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_master_weights_on_a_trainers_mesh(llm, tmp_path, axis):
    def shard(weight):
        spec = [None] * weight.ndim
        spec[axis] = "fsdp"
        return jax.device_put(weight, jax.P(*spec))

    with jax.set_mesh(jax.make_mesh((2,), ("fsdp",))):
        llm.save_pretrained(tmp_path, weights=jax.tree.map(shard, nnx.state(llm.model)))
    assert_equal(stored(tmp_path), TENSORS)


@pytest.mark.parametrize("name", mostly_slow(["awq", "mxfp4", "fp8-block-qwen3-next", "gptq-v2-gpt2"], ["awq"]))
def test_quantized_weights_are_saved_widened(make_llm, tmp_path, name):
    make_llm(tiny_quantized.write_case(tmp_path / "source", name)).save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved").keys() == tiny.tensors(tiny_quantized.CASES[name].model).keys()
    llm = make_llm(tmp_path / "saved")
    assert llm.model.config.quantized is None
    case = reference.load_quantized(name)[0]
    np.testing.assert_allclose(llm.model.token_logprobs([case["prompt"]])[0], case["prompt_logprobs"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "by_expert"), [("llama", False), pytest.param("qwen3-next", True, marks=pytest.mark.slow)]
)
def test_from_a_mesh(make_llm, name, by_expert):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    llm = make_llm(name, tensor_parallel_size=2, enable_expert_parallel=by_expert)
    assert_equal(llm.export_weights(), tiny.tensors(tiny.CONFIGS[name]))


def test_a_quantized_save_has_no_stray_scales_and_never_replaces_its_source(make_llm, tmp_path, caplog):
    """Gemma 4's pattern of unused tensors also matches the keys and values of layers that are used."""
    writers = {r"[kv]_proj\.weight": tiny_quantized.static_fp8}
    case = tiny_quantized.Case(tiny.CONFIGS["gemma4-unified"], {"quant_method": "fp8"}, writers, reader="")
    tower = tiny_quantized.static_fp8(np.random.RandomState(0), "vision_tower.patch.weight", (4, 4))
    llm = make_llm(
        tiny_quantized.write_checkpoint(tmp_path / "source", case.config, tiny_quantized.tensors(case) | tower)
    )
    llm.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved").keys() == tiny.tensors(case.model).keys()
    assert "the save lacks vision_tower.patch" in caplog.text
    with pytest.raises(ValueError, match="weights that this save would lose"):
        llm.save_pretrained(tmp_path / "source")


@pytest.mark.parametrize(
    ("file", "fields"),
    [("tokenizer_config.json", {"pad_token": "a"}), ("tokenizer.json", {"normalizer": {"type": "Lowercase"}})],
)
def test_jit_tells_tokenizers_of_one_vocabulary_apart(make_llm, checkpoints, tmp_path, file, fields):
    source = Path(shutil.copytree(checkpoints["llama"], tmp_path / "source"))
    (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | fields))
    step = jax.jit(lambda model: model)
    step(make_llm().model)
    make_llm(step(make_llm(source).model)).save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / file).read_text()).items() >= fields.items()


def test_the_head_of_a_task_that_is_left_out_is_carried_over(make_llm, tmp_path):
    """The saved config.json still names the task, so transformers would draw a missing head at random."""
    config = tiny.CONFIGS["llama"] | {"architectures": ["LlamaForTokenClassification"]}
    tensors = TENSORS | {"score.weight": np.ones((2, 64), np.float32)}
    llm = make_llm(tiny_quantized.write_checkpoint(tmp_path / "source", config, tensors), runner="generate")
    llm.save_pretrained(tmp_path / "saved")
    assert_equal(stored(tmp_path / "saved"), tensors)


def test_an_engine_without_a_tokenizer_or_a_generation_config_saves_the_checkpoints(make_llm, checkpoints, tmp_path):
    source = Path(shutil.copytree(checkpoints["llama"], tmp_path / "source"))
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    make_llm(make_llm(source).model).save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "generation_config.json").read_text()) == {"eos_token_id": [7, 9]}
    assert make_llm(tmp_path / "saved").get_tokenizer().chat_template


def test_a_later_save_replaces_all_weights_and_keeps_other_files(llm, make_llm, tmp_path):
    (tmp_path / "optimizer.safetensors.note").write_text("mine")
    (tmp_path / ".jax-runner-saving-killed").mkdir()
    for tensors, options in ((NEGATED, {}), (TENSORS, SHARDED), (NEGATED, SHARDED), (TENSORS, {})):
        llm.update_weights(tensors)
        llm.save_pretrained(tmp_path, **options)
        assert_equal(make_llm(tmp_path).export_weights(), tensors)
        assert sum(len(load_file(path)) for path in tmp_path.glob("*.safetensors")) == len(tensors)
        assert (tmp_path / "model.safetensors.index.json").exists() == bool(options)
    assert (tmp_path / "optimizer.safetensors.note").exists() and not list(tmp_path.glob(".*"))


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def usual_ctrl_c():
    """A background job starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("fault", ["a full disk", "a late full disk", "Ctrl-C"])
def test_a_save_that_fails_leaves_the_earlier_one_whole(llm, tmp_path, monkeypatch, usual_ctrl_c, fault):
    llm.save_pretrained(tmp_path / "old", **SHARDED)
    before = contents(tmp_path)
    llm.update_weights(NEGATED)
    write = saving.write_tensors

    def write_second_badly(path, *arguments):
        write(path, *arguments)
        if path.name == "1":
            signal.raise_signal(signal.SIGINT) if fault == "Ctrl-C" else full_disk()

    with monkeypatch.context() as patch:
        patch.setattr(*((os, "fsync", full_disk) if "late" in fault else (saving, "write_tensors", write_second_badly)))
        for folder in ("old", "new"):
            with pytest.raises(KeyboardInterrupt if fault == "Ctrl-C" else OSError):
                llm.save_pretrained(tmp_path / folder, **SHARDED)
    assert contents(tmp_path) == before
    llm.save_pretrained(tmp_path / "old")
    assert_equal(stored(tmp_path / "old"), NEGATED)


@pytest.mark.slow
def test_a_real_limit_on_the_size_of_files(checkpoints, tmp_path):
    script = f"""
import resource, signal
from jax_runner import LLM
llm = LLM({str(checkpoints["llama"])!r}, kv_cache_memory_bytes=1 << 20)
llm.save_pretrained({str(tmp_path)!r})
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
llm.save_pretrained({str(tmp_path)!r})
"""
    assert "OSError: " in run_python("-c", script, check=False).stderr
    assert_equal(stored(tmp_path), TENSORS)
    assert not list(tmp_path.glob(".*"))


# Updates from a folder


def test_an_update_from_a_folder(make_llm, checkpoints):
    llm = make_llm(load_format="dummy")
    llm.update_weights(checkpoints["llama"])
    assert_matches(llm, CASES)
    quantizing = make_llm(load_format="dummy", quantization="fp8")
    quantizing.update_weights(str(checkpoints["llama"]))
    jax.tree.map(np.testing.assert_array_equal, quantizing.model, make_llm(quantization="fp8").model)


def test_a_folder_leaves_the_caches_scales_and_the_overridden_quantization_as_they_were(
    make_llm, checkpoints, tmp_path
):
    llm = make_llm(tiny_quantized.write_calibrated(tmp_path / "calibrated", "llama"))
    before = jax.tree.map(np.array, llm.model)
    llm.update_weights(checkpoints["llama"])
    jax.tree.map(np.testing.assert_array_equal, llm.model, before)
    case = tiny_quantized.CASES["awq"]
    bare = tiny_quantized.write_checkpoint(tmp_path / "bare", case.model, tiny_quantized.tensors(case))
    make_llm(bare, hf_overrides={"quantization_config": case.quantization}).update_weights(bare)


def test_a_folder_may_differ_in_overridden_fields_and_in_those_that_change_no_result(make_llm, tmp_path):
    fields = {"rms_norm_eps": 0.25, "max_position_embeddings": 99, "use_cache": False, "dtype": "bfloat16"}
    save_file(NEGATED, tiny.write_checkpoint(tmp_path, tiny.CONFIGS["llama"] | fields) / "model.safetensors")
    llm = make_llm(hf_overrides={"rms_norm_eps": 0.5})
    llm.update_weights(tmp_path)
    assert_equal(llm.export_weights(), NEGATED)


def test_a_folder_that_does_not_fit_changes_nothing(make_llm, llm, checkpoints, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "short", tiny.CONFIGS["llama"])
    save_file({name: one for name, one in NEGATED.items() if "1.mlp.up" not in name}, folder / "model.safetensors")
    awq = make_llm(tiny_quantized.write_case(tmp_path / "awq", "awq"))
    for engine, weights, message in [
        (llm, folder, "no tensor model.layers.1.mlp.up_proj"),
        (llm, checkpoints["qwen3"], "has shape"),
        (
            llm,
            tiny.write_checkpoint(tmp_path / "eps", tiny.CONFIGS["llama"] | {"rms_norm_eps": 0.5}),
            "in rms_norm_eps",
        ),
        (llm, tmp_path / "absent", "is not a folder"),
        (make_llm("llama-llama3-tied"), checkpoints["llama"], "this model ties the two"),
        (awq, tiny_quantized.write_case(tmp_path / "gptq", "gptq"), "keeps it in int4 in groups of 32, with zeros"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.update_weights(weights)
    assert_matches(llm, CASES)


# The deeper sleep


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_level_2_frees_the_weights_until_updates_have_brought_all_of_them_back(make_llm):
    llm = make_llm()
    llm.sleep()
    with_weights = live_bytes()
    llm.sleep(level=2)
    assert live_bytes() <= with_weights - sum(tensor.nbytes for tensor in TENSORS.values())
    llm.wake_up(tags=["weights"])
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate("a")
    llm.wake_up(tags=["kv_cache"])
    last = "model.layers.1.self_attn.k_proj.weight"
    for _ in range(2):  # a tensor that comes twice counts once
        for name in TENSORS.keys() - {last}:
            llm.update_weights({name: TENSORS[name]})
    for call in (lambda: llm.generate("a"), lambda: llm.model, llm.export_weights):
        with pytest.raises(RuntimeError, match=r"1 of them, such as blocks\.0\.attention\.qkv\.weight, are not wholly"):
            call()
    llm.update_weights({last: TENSORS[last]})
    assert_matches(llm, CASES)


def test_level_2_leaves_a_trainers_arrays_and_loses_no_request(llm):
    weights = nnx.state(llm.model)
    llm.llm_engine.add_request("running", CASES[0]["prompt"], llm.get_default_sampling_params())
    llm.sleep(2)
    llm.update_weights(weights)
    llm.wake_up()
    assert llm.llm_engine.has_unfinished_requests()
    assert_matches(llm, CASES)
    for call, message in ((lambda: llm.sleep(3), "level must be"), (lambda: llm.wake_up(["cache"]), "each of tags")):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", mostly_slow(["awq", "mxfp4", "awq-experts", "fp8-block-fused-experts"], ["awq"]))
def test_a_quantized_model_comes_back_from_its_folder(make_llm, tmp_path, name):
    llm = make_llm(tiny_quantized.write_case(tmp_path, name))
    before = jax.tree.map(np.array, llm.model)
    llm.sleep(level=2)
    llm.update_weights(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, llm.model, before)


@pytest.mark.slow
def test_level_2_keeps_a_draft_model_and_the_caches_scales(make_llm, checkpoints, tmp_path):
    drafts = {"model": checkpoints["llama"], "num_speculative_tokens": 2}
    llm = make_llm(tiny_quantized.write_calibrated(tmp_path, "llama"), speculative_config=drafts)
    before = generate(llm, "text")
    llm.sleep(level=2)
    assert all(isinstance(leaf, np.ndarray) for leaf in llm.engine.runner.device_state.draft_weights)
    llm.update_weights(TENSORS)
    llm.wake_up()
    assert generate(llm, "text") == before
