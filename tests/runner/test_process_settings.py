"""The engine lives in the user's process, and leaves their JAX settings to them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.runner.device.compile_cache import _apply, persistent_cache, remove_damaged_entries
from tests.helpers import run_python

FOLDER, MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"

SCRIPT = """
import json, os, sys
import jax
from jax_runner import LLM, SamplingParams

events = []
jax.monitoring.register_event_listener(lambda event, **details: events.append(event.rpartition("/")[2]))
llm = LLM(sys.argv[1], max_num_seqs=1, token_buckets=[8], num_gpu_blocks_override=16, skip_tokenizer_init=True)
[result] = llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=1))
print(json.dumps({
    "hits": events.count("cache_hits"),
    "misses": events.count("cache_misses"),
    "tokens": result.outputs[0].token_ids,
    "left": [jax.config.jax_compilation_cache_dir, os.environ.get("XLA_CLIENT_MEM_FRACTION")],
}))
"""


def test_a_second_process_compiles_nothing(checkpoints, tmp_path):
    variables = {"XDG_CACHE_HOME": tmp_path, "JAX_COMPILATION_CACHE_DIR": None, "JAX_PLATFORMS": None}
    runs = [run_python("-c", SCRIPT, checkpoints["llama"], **variables) for _ in range(2)]
    cold, warm = (json.loads(run.stdout) for run in runs)
    assert cold["misses"] > 3
    assert warm == {"hits": cold["hits"] + cold["misses"], "misses": 0, "tokens": cold["tokens"], "left": [None, None]}
    assert "Traceback" not in runs[0].stderr
    assert "PyTorch" not in runs[0].stderr


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        ({}, ["jax-runner"]),
        ({FOLDER: "theirs", MIN_SECONDS: 0.0}, ["theirs"]),
        ({MIN_SECONDS: 50.0}, []),
        ({"jax_enable_compilation_cache": False}, []),
    ],
)
def test_the_users_cache_settings_hold(tmp_path, monkeypatch, request, settings, written):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    settings = {FOLDER: None, MIN_SECONDS: 1.0, **settings}
    before = {name: jax.config.values[name] for name in settings}
    request.addfinalizer(lambda: _apply(before))
    _apply(settings)
    with persistent_cache():
        jax.jit(lambda x: x + 1)(jnp.zeros(3))
    assert [folder.name for folder in tmp_path.iterdir() if any(folder.iterdir())] == written
    assert {name: jax.config.values[name] for name in settings} == settings


@pytest.mark.oldest
@pytest.mark.parametrize("damage", [lambda entry: entry[: len(entry) // 2], lambda entry: b"", lambda entry: bytes(99)])
def test_a_damaged_cache_entry_is_written_again(tmp_path, monkeypatch, request, recwarn, damage):
    def start_and_compile():
        remove_damaged_entries()
        with persistent_cache():
            jax.jit(lambda x: x + 1).lower(np.float32(0)).compile()
            jax.jit(lambda x: x + 2).lower(np.float32(0)).compile()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = {name: jax.config.values[name] for name in (FOLDER, MIN_SECONDS)}
    request.addfinalizer(lambda: _apply(before))
    _apply({FOLDER: None, MIN_SECONDS: 1.0})
    start_and_compile()
    start_and_compile()
    damaged, sound = tmp_path.glob("jax-runner/*-cache")
    written_at = sound.stat().st_mtime_ns
    size = damaged.stat().st_size
    damaged.write_bytes(damage(damaged.read_bytes()))
    start_and_compile()
    assert damaged.stat().st_size > 0.9 * size
    assert sound.stat().st_mtime_ns == written_at
    assert not recwarn.list


def test_a_platform_that_the_user_chose_is_kept():
    done = run_python("-m", "jax_runner", "generate", "--model", ".", check=False, JAX_PLATFORMS="nonesuch")
    [line] = done.stderr.splitlines()
    assert "JAX can't start with JAX_PLATFORMS=nonesuch" in line
