"""Folders as trainers and converters leave them. Where transformers loads one, it takes the weights expected here."""

import json
import os
import re

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.inspection import plan_for
from jax_runner.entrypoints.sources import open_model
from jax_runner.models.checkpoint.checkpoint import Checkpoint
from jax_runner.models.checkpoint.tensor_files import TensorFiles
from jax_runner.models.families import gemma3
from jax_runner.models.loading import weights as loading
from jax_runner.models.loading.layout import WeightLayout
from jax_runner.models.model import named_weights
from tests import reference
from tests.models.checkpoint.test_checkpoint import mock_hub
from tests.support import tiny
from tests.support.helpers import assert_matches, run_python

LLAMA = tiny.CONFIGS["llama"]
TIED = LLAMA | {"tie_word_embeddings": True}
TENSORS = tiny.tensors(LLAMA)
NEGATED = {name: -tensor for name, tensor in TENSORS.items()}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write(folder, tensors=None, config=LLAMA):
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        save_file(tensors, folder / SINGLE)
    return folder


def write_shards(folder, tensors, index=INDEX, shards=SHARDS):
    weight_map = {name: shards[position % 2] for position, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / index).write_text(json.dumps({"weight_map": weight_map}))


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def open_source(folder, **options):
    options = EngineConfig(dtype="float32", skip_tokenizer_init=True, use_tqdm_on_load=False, **options)
    return open_model(folder, options, jax.devices()[0])


def weights_of(source):
    leaves = source.load(WeightLayout(source.shapes, jax.devices()[0]))
    return dict(zip(named_weights(source.shapes), map(np.asarray, leaves), strict=True))


def load(folder, **options):
    return weights_of(open_source(folder, **options))


def assert_holds(weights, tensors):
    np.testing.assert_array_equal(weights["embedding.weight"], tensors[EMBEDDING])
    np.testing.assert_array_equal(weights["head.weight"], tensors[HEAD])
    for layer in range(2):
        stored = [tensors[f"model.layers.{layer}.self_attn.{name}_proj.weight"] for name in "qkv"]
        np.testing.assert_array_equal(weights["blocks.0.attention.qkv.weight"][layer], np.concatenate(stored))


# Which files


@pytest.mark.parametrize("num_gone", [0, 1, 2])
def test_the_single_file_wins_over_an_index(tmp_path, caplog, num_gone):
    write_shards(write(tmp_path, TENSORS), NEGATED)
    for shard in SHARDS[:num_gone]:
        (tmp_path / shard).unlink()
    assert_holds(load(tmp_path), TENSORS)
    assert caplog.text.count("Remove it to load the shards") == (num_gone == 0)


@pytest.mark.parametrize("index", ["", '{"weight_map": {"other.weight": "gone.safetensors"}}'])
def test_a_broken_or_foreign_index_beside_the_single_file(tmp_path, index):
    (write(tmp_path, TENSORS) / INDEX).write_text(index)
    assert_holds(load(tmp_path), TENSORS)


def test_a_single_file_that_is_not_the_whole_model_must_be_one_of_the_shards(tmp_path):
    write_shards(write(tmp_path), TENSORS, shards=[SINGLE, "rest.safetensors"])
    assert_holds(load(tmp_path), TENSORS)
    write_shards(tmp_path, TENSORS)
    (tmp_path / SINGLE).write_bytes(b"cut")
    with pytest.raises(ValueError, match="remove it to load the shards"):
        load(tmp_path)


def test_of_a_tensor_in_two_shards_the_last_counts(tmp_path, caplog):
    write_shards(write(tmp_path), TENSORS)
    save_file(NEGATED, tmp_path / SHARDS[0])
    save_file(TENSORS, tmp_path / SHARDS[1])
    assert_holds(load(tmp_path), TENSORS)
    assert "several shards hold" in caplog.text


@pytest.mark.parametrize("name", ["own.safetensors", "own.safetensors.index.json"])
def test_the_config_may_name_the_weights(tmp_path, name):
    write(tmp_path, NEGATED, LLAMA | {"transformers_weights": name})
    save_file(TENSORS, tmp_path / "own.safetensors")
    write_shards(tmp_path, TENSORS, "own.safetensors.index.json")
    assert_holds(load(tmp_path), TENSORS)


@pytest.mark.parametrize("name", ["../model.safetensors", "adapter_model.bin", 5])
def test_the_config_may_name_nothing_else(tmp_path, name):
    with pytest.raises(ValueError, match="must name a safetensors file or index in its folder"):
        load(write(tmp_path, TENSORS, LLAMA | {"transformers_weights": name}))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("adapter_config.json adapter_model.safetensors", "PEFT adapter.*'org/base'.*enable_lora=True"),
        ("config.json adapter_config.json adapter_model.bin optimizer.pt", "PEFT adapter"),
        ("checkpoint-900/config.json checkpoint-1000/config.json", "folders in it, such as checkpoint-1000"),
        ("config.json checkpoint-5/config.json training_args.bin", "such as checkpoint-5"),
        ("snapshots/abc/config.json", "such as snapshots/abc"),
        ("params.json consolidated.safetensors", "release in transformers' format"),
        ("config.json pytorch_model_fsdp_0/__0_0.distcp", "accelerate merge-weights"),
        ("config.json global_step5/mp_rank_00_model_states.pt", "zero_to_fp32"),
        ("config.json model.fp16.safetensors", '"transformers_weights": "model.fp16.safetensors"'),
        (f"config.json {SHARDS[0]}", "index.json that shards need"),
        ("config.json optimizer.pt rng_state.pth", "weights must be safetensors"),
    ],
)
def test_a_folder_without_a_model_says_what_to_do(tmp_path, names, message):
    for path in map(tmp_path.joinpath, names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(LLAMA | {"base_model_name_or_path": "org/base"}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


# Tied embeddings


def test_a_tied_model_with_its_own_head_uses_it(make_llm, tmp_path, caplog):
    llm = make_llm(tiny.write_checkpoint(tmp_path, LLAMA), hf_overrides={"tie_word_embeddings": True})
    assert caplog.text.count(f"{HEAD} differs from {EMBEDDING}") == 1
    assert_matches(llm, reference.load("llama")[:2])
    llm.update_weights(NEGATED)
    assert_holds(named_weights(llm.model), NEGATED)


def test_a_head_that_differs_in_its_last_value_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_runner.models.checkpoint.tensor_files._COMPARED_AT_ONCE", 1000)
    tensors = TENSORS | {HEAD: TENSORS[EMBEDDING].copy()}
    tensors[HEAD][-1, -1] += 1
    assert_holds(load(write(tmp_path, tensors, TIED)), tensors)
    assert open_source(tmp_path, load_format="dummy").shapes.head is None


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_under_either_name_or_both_stays_tied(tmp_path, caplog, stored):
    table = TENSORS[EMBEDDING].astype(ml_dtypes.bfloat16)
    copies = dict(zip(stored, (table, table.astype(np.float32)), strict=False))
    weights = load(write(tmp_path, without(TENSORS, "embed|lm_head") | copies, TIED))
    np.testing.assert_array_equal(weights["embedding.weight"], table.astype(np.float32))
    assert "head.weight" not in weights
    assert not caplog.text


def test_inspect_counts_a_drafts_own_head_and_needs_no_weights(tmp_path):
    shapes = open_source(write(tmp_path, TENSORS, TIED)).shapes
    options = EngineConfig(speculative_config={"model": tmp_path, "num_speculative_tokens": 2})
    assert len(jax.tree.leaves(plan_for("h100", shapes, options).draft_weights)) == len(jax.tree.leaves(shapes))
    (tmp_path / SINGLE).write_bytes(b"cut")
    assert len(jax.tree.leaves(plan_for("h100", shapes, options).draft_weights)) == len(jax.tree.leaves(shapes)) - 1


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("has_head", [False, True])
def test_from_the_hub_a_tied_model_waits_for_its_weights_unless_it_stores_a_head(tmp_path, has_head):
    (folder := tmp_path / "model").mkdir()
    write_shards(folder, NEGATED)
    write(folder, TENSORS if has_head else without(TENSORS, HEAD), TIED)
    (folder / INDEX).write_text(json.dumps({"weight_map": {EMBEDDING: SHARDS[0]}}))
    script = f"""if True:
        from {__name__} import Checkpoint, open_source, weights_of
        source = open_source("open/model")
        print(Checkpoint("open/model").has_weights(), "head.weight" in weights_of(source))
    """
    downloads = set()
    with mock_hub(folder, downloads) as endpoint:
        variables = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": None, "HF_TOKEN": None}
        assert run_python("-c", script, HF_HOME=tmp_path, **variables).stdout.split() == [str(has_head)] * 2
    assert downloads == {"config.json", INDEX, SINGLE}


def test_a_load_parses_each_header_once_and_builds_one_abstract_model(tmp_path, monkeypatch):
    write_shards(write(tmp_path, config=TIED), TENSORS)
    parse, build, calls = huggingface_hub.parse_local_safetensors_file_metadata, loading.abstract_model, []
    monkeypatch.setattr(
        huggingface_hub, "parse_local_safetensors_file_metadata", lambda path: calls.append(path.name) or parse(path)
    )
    monkeypatch.setattr(loading, "abstract_model", lambda *arguments: calls.append("model") or build(*arguments))
    assert_holds(load(tmp_path), TENSORS)
    assert calls == [*SHARDS, "model"]


# Names and shapes


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "base_model.model."),
        (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_names_that_a_trainers_wrappers_left(tmp_path, caplog, pattern, replacement):
    tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in TENSORS.items()}
    assert_holds(load(write(tmp_path, tensors)), TENSORS)
    assert not caplog.text


def test_a_wrapped_name_beside_the_plain_one_is_refused(tmp_path):
    with pytest.raises(ValueError, match=f"holds module.{HEAD}, which"):
        load(write(tmp_path, {f"module.{HEAD}": NEGATED[HEAD]} | TENSORS))


@pytest.mark.parametrize("prefix", ["language_model.model.model.", "model.language_model.model."])
def test_gemmas_doubled_prefix(prefix):
    assert gemma3.FAMILY.bare_name(f"{prefix}norm.weight") == "norm.weight"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (without(TENSORS, HEAD), '"tie_word_embeddings": True'),
        (TENSORS | {name: np.ones((333, 64), np.float32) for name in (EMBEDDING, HEAD)}, '"vocab_size": 333'),
        ({name: np.ones(0, np.float32) for name in TENSORS}, "must gather the whole weights"),
        ({name.replace("q_proj", "q_proj.base_layer"): one for name, one in TENSORS.items()}, "merge_and_unload"),
        ({name.replace("q_proj.weight", "q_proj.qweight"): one for name, one in TENSORS.items()}, "quantized"),
        ({f"policy.{name}": one for name, one in TENSORS.items()}, r"it holds policy\..*save_pretrained"),
    ],
)
def test_tensors_that_do_not_fit_say_what_to_do(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, tensors))


# Files that change or are damaged


def replace(path):
    save_file(NEGATED, path.with_name("new"))
    os.replace(path.with_name("new"), path)


def overwrite_keeping_the_time(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.write(save(NEGATED))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 5000)


def after_reading(monkeypatch, count, action):
    read = TensorFiles.read
    names = []

    def read_and_act(files, name):
        tensor = read(files, name)
        names.append(name)
        if len(names) == count:
            action()
        return tensor

    monkeypatch.setattr(TensorFiles, "read", read_and_act)


@pytest.mark.parametrize("change", [replace, overwrite_keeping_the_time, truncate, os.unlink])
def test_a_file_that_changes_during_the_load_is_an_error(tmp_path, monkeypatch, change):
    after_reading(monkeypatch, 5, lambda: change(tmp_path / SINGLE))
    with pytest.raises(ValueError, match=r"model\.safetensors was replaced, truncated or changed during loading"):
        load(write(tmp_path, TENSORS))


@pytest.mark.parametrize("name", [*SHARDS, "config.json"])
def test_no_file_may_change_until_all_are_read(tmp_path, monkeypatch, name):
    write_shards(write(tmp_path), TENSORS)
    after_reading(monkeypatch, len(TENSORS), lambda: replace(tmp_path / name))
    with pytest.raises(ValueError, match=f"{name} was replaced"):
        load(tmp_path)


def test_weights_that_change_once_the_model_is_known_to_be_tied(tmp_path):
    source = open_source(write(tmp_path, without(TENSORS, HEAD), TIED))
    replace(tmp_path / SINGLE)
    with pytest.raises(ValueError, match="was replaced"):
        weights_of(source)


@pytest.mark.parametrize(
    "entry",
    [
        None,
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]},
    ],
)
def test_a_header_that_disagrees_with_its_file(tmp_path, entry):
    header = json.dumps({"weight": entry}).encode()
    (tmp_path / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(ValueError, match=r"is truncated.*download it again"):
        TensorFiles(Checkpoint(tmp_path).weight_files())


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_what_the_safetensors_library_writes_is_read_exactly(tmp_path, dtype):
    shapes = {"scalar": (), "empty": (0, 3), "odd": (3,), "é": (2, 3, 5)}
    tensors = {name: np.array(np.random.RandomState(0).normal(size=shape), dtype) for name, shape in shapes.items()}
    save_file(tensors | {"mask": np.ones(3, bool)}, tmp_path / SINGLE, {"format": "pt"})
    files = TensorFiles([tmp_path / SINGLE])
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(files.read(name), tensor, strict=True)
