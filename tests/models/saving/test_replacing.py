"""What a save may replace in a folder, and that the folder holds one whole save at every moment."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_runner.models import add_lora, save_adapter
from jax_runner.models.checkpoint.checkpoint import Checkpoint
from jax_runner.models.saving import checkpoint as saving
from tests.models.saving.test_saving import (
    NEGATED,
    SHARDED,
    TENSORS,
    assert_equal,
    contents,
    stored,
    tower_of,
    write_multimodal,
)
from tests.support import tiny
from tests.support.tiny_sentence_models import pooling, write_modules


@pytest.fixture
def source(checkpoints, tmp_path):
    return Path(shutil.copytree(checkpoints["llama"], tmp_path / "source"))


def assert_refused(folder, save, words="overwrite=True"):
    before = contents(folder)
    with pytest.raises(ValueError, match=words):
        save(folder)
    assert contents(folder) == before


def loaded(folder):
    """All that a reader takes from a folder."""
    checkpoint = Checkpoint(folder)
    weights = {name: one.tobytes() for path in checkpoint.weight_files() for name, one in load_file(path).items()}
    return checkpoint.read_settings(), weights


@pytest.mark.parametrize("rounding", [{"quantization": "fp8"}, {"dtype": "bfloat16"}], ids=["fp8", "bfloat16"])
def test_rounded_weights_never_replace_the_ones_that_they_came_from(make_llm, source, tmp_path, rounding):
    make_llm(source).save_pretrained(tmp_path / "saved")
    for folder in (source, tmp_path / "saved"):
        llm = make_llm(folder, **rounding)
        assert_refused(folder, llm.save_pretrained, "weights that this save would lose")
    for tensors in (TENSORS, NEGATED):
        llm.update_weights(tensors)
        llm.save_pretrained(tmp_path / "rounded")
    llm.save_pretrained(source, overwrite=True)
    assert_equal(stored(source), stored(tmp_path / "rounded"))


def test_a_few_master_weights_dont_let_rounded_ones_replace_float32(llm, make_llm, tmp_path):
    llm.save_pretrained(tmp_path / "float32")
    rounded = make_llm(tmp_path / "float32", dtype="bfloat16")

    def save(folder):
        rounded.save_pretrained(folder, {"norm": {"weight": NEGATED["model.norm.weight"]}})

    assert_refused(tmp_path / "float32", save)
    for one in (rounded.save_pretrained, save, save):
        one(tmp_path / "mixed")
    assert_refused(tmp_path / "mixed", rounded.save_pretrained)


def test_trained_weights_replace_only_the_models_own_saves(make_llm, source, tmp_path):
    saved = tmp_path / "saved"
    llm = make_llm(source)
    llm.update_weights({"model.norm.weight": NEGATED["model.norm.weight"]})
    (tmp_path / "link").symlink_to(source)
    for folder in (source, tmp_path / "link"):
        assert_refused(folder, llm.save_pretrained, r"its model\.norm\.weight differs")
    llm.save_pretrained(saved)
    assert_refused(saved, make_llm(source).save_pretrained)

    read_by_an_update = make_llm(source)
    read_by_an_update.update_weights(saved)
    for engine, tensors in ((read_by_an_update, NEGATED), (None, TENSORS)):
        engine = engine or make_llm(make_llm(saved).model)
        engine.update_weights(tensors)
        engine.save_pretrained(saved)
        assert_equal(stored(saved), tensors)
    assert_refused(saved, llm.save_pretrained)


def test_a_part_of_a_model_never_replaces_its_own_whole_save(llm, make_llm, tmp_path):
    saved = tmp_path / "saved"
    llm.save_pretrained(saved)
    assert_refused(saved, make_llm(saved, hf_overrides={"num_hidden_layers": 1}).save_pretrained, r"layers\.1\.")

    make_llm(write_modules(Path(shutil.copytree(saved, tmp_path / "a")), [pooling("lasttoken")])).save_pretrained(
        tmp_path / "b"
    )
    assert_refused(tmp_path / "b", make_llm(tmp_path / "b", runner="generate").save_pretrained, "modules.json")

    multimodal = make_llm(write_multimodal(tmp_path / "source", tower_of(1)))
    multimodal.save_pretrained(tmp_path / "c")
    shutil.rmtree(tmp_path / "source")
    assert_refused(tmp_path / "c", multimodal.save_pretrained, "vision_tower")


def test_a_save_that_loses_nothing_needs_no_overwrite(llm, make_llm, source, tmp_path):
    make_llm(source).save_pretrained(source, **SHARDED)
    assert_equal(stored(source), TENSORS)
    llm.get_tokenizer().save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / "preprocessor_config.json").write_text("{}")
    for engine in (llm, llm, make_llm()):
        engine.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "chat_template.jinja", "special_tokens_map.json", "modules.json", "adapter_config.json"),
        *("model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin", "consolidated.safetensors"),
        "sentencepiece.model",
    ],
)
def test_any_file_of_another_model_stops_a_save(llm, tmp_path, name):
    (tmp_path / name).write_text('{"a": 1}')
    assert_refused(tmp_path, llm.save_pretrained, f"another model's {name}")


def test_after_overwriting_what_reloads_is_what_was_saved(llm, checkpoints, tmp_path):
    other = Path(shutil.copytree(checkpoints["qwen3"], tmp_path / "other"))
    (other / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "pytorch_model.bin", "params.json"):
        (other / name).write_text("theirs")
    (other / "special_tokens_map.json").write_text('{"eos_token": "a"}')
    (other / "added_tokens.json").write_text('{"<theirs>": 300}')
    tiny.write_adapter(other, "lora-qv")
    assert_refused(other, llm.save_pretrained)
    llm.get_tokenizer().chat_template = None
    llm.save_pretrained(other, overwrite=True)
    llm.save_pretrained(tmp_path / "new")
    assert loaded(other) == loaded(tmp_path / "new")
    assert {path.name for path in other.rglob("*.*")} == {"params.json", *os.listdir(tmp_path / "new")}


def test_a_later_save_drops_a_template_that_the_model_no_longer_has(llm, tmp_path):
    llm.save_pretrained(tmp_path)
    llm.get_tokenizer().chat_template = None
    llm.save_pretrained(tmp_path)
    assert Checkpoint(tmp_path).tokenizer().chat_template is None


def test_an_adapter_replaces_only_one_that_was_saved_here_for_its_model(make_llm, tmp_path):
    adapted = add_lora(make_llm().model, 2, 2)
    save_adapter(add_lora(make_llm("qwen3").model, 2, 2), tmp_path / "other")
    for folder in (tiny.write_adapter(tmp_path / "peft", "lora-qv"), tmp_path / "other"):
        assert_refused(folder, lambda folder: save_adapter(adapted, folder))
        save_adapter(adapted, folder, overwrite=True)
        save_adapter(add_lora(make_llm().model, 2, 8), folder)
        assert json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] == 8
    model = tiny.write_checkpoint(tmp_path / "model", tiny.CONFIGS["llama"])
    assert_refused(model, lambda folder: save_adapter(adapted, folder), "holds a model")


# Crashes


@contextlib.contextmanager
def copies_at_each_change(folder):
    """Gives a list of copies of the folder, as a crash before each rename, link or removal would leave it."""
    copies = []

    def copy_first(change):
        def changed(*arguments, **options):
            copies.append(shutil.copytree(folder, folder.with_name(f"crash-{len(copies)}"), symlinks=True))
            return change(*arguments, **options)

        return changed

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "symlink_to"):
            patch.setattr(Path, name, copy_first(getattr(Path, name)))
        yield copies


def assert_switches_once(seen, before, after):
    assert before != after
    assert seen == [before] * seen.count(before) + [after] * seen.count(after)
    assert seen[0] == before


@pytest.mark.parametrize(("earlier", "later"), [({}, {}), (SHARDED, {}), ({}, SHARDED), (SHARDED, SHARDED)], ids=str)
@pytest.mark.parametrize("changes_settings", [False, True])
def test_a_crash_at_any_moment_leaves_one_whole_model(llm, tmp_path, earlier, later, changes_settings):
    live = tmp_path / "live"
    llm.save_pretrained(live, **earlier)
    before = loaded(live)
    llm.update_weights(NEGATED)
    if changes_settings:
        llm.get_tokenizer().chat_template = {"default": "a", "tool_use": "b"}
    with copies_at_each_change(live) as copies:
        llm.save_pretrained(live, **later)
    assert_switches_once(list(map(loaded, copies)), before, loaded(live))
    for folder in (*copies[::5], live):
        llm.save_pretrained(folder)
        assert loaded(folder) == loaded(copies[0])
        assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".")]


def read_adapter(folder):
    fields = json.loads((folder / "adapter_config.json").read_text())
    return fields["lora_alpha"], {one.shape for one in load_file(folder / "adapter_model.safetensors").values()}


def test_a_crash_at_any_moment_leaves_one_whole_adapter(llm, tmp_path):
    live = tmp_path / "live"
    save_adapter(add_lora(llm.model, 2, 2), live)
    before = read_adapter(live)
    with copies_at_each_change(live) as copies:
        save_adapter(add_lora(llm.model, 4, 16), live)
    assert_switches_once(list(map(read_adapter, copies)), before, read_adapter(live))


def test_without_links_old_weights_are_never_beside_new_settings(llm, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise PermissionError

    live = tmp_path / "live"
    save_adapter(add_lora(llm.model, 2, 2), live)
    before = read_adapter(live)
    monkeypatch.setattr(os, "link", unsupported)
    with copies_at_each_change(live) as copies:
        save_adapter(add_lora(llm.model, 4, 16), live)
    whole = [folder for folder in copies if (folder / "adapter_model.safetensors").exists()]
    assert_switches_once(list(map(read_adapter, whole)), before, read_adapter(live))


def test_two_saves_to_one_folder_take_turns(make_llm, tmp_path, monkeypatch):
    first, second = make_llm(), make_llm(hf_overrides={"rms_norm_eps": 0.5})
    second.update_weights(NEGATED)
    rival = threading.Thread(target=second.save_pretrained, args=[tmp_path], kwargs={"overwrite": True})
    write = saving.write_tensors

    def start_the_rival(*arguments):
        write(*arguments)
        if rival.ident is None:
            rival.start()
            rival.join(0.5)

    monkeypatch.setattr(saving, "write_tensors", start_the_rival)
    first.save_pretrained(tmp_path, **SHARDED)
    rival.join()
    assert_equal(stored(tmp_path), NEGATED)
    assert Checkpoint(tmp_path).config()["rms_norm_eps"] == 0.5


def test_shards_of_any_name_that_an_index_lists_are_replaced(llm, tmp_path, caplog):
    shard = "model.safetensors-00001-of-00001.safetensors"  # as Qwen3.5's
    save_file(NEGATED, tmp_path / shard)
    save_file({"step": np.zeros(1)}, tmp_path / "optimizer.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(TENSORS, shard)}))
    assert_refused(tmp_path, llm.save_pretrained)
    llm.save_pretrained(tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {"model.safetensors", "optimizer.safetensors"}
    assert "also holds optimizer.safetensors" in caplog.text
