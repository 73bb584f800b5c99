import os

import jax
import numpy as np
import pytest

from jax_runner.compilation import disk_cache, fingerprint
from jax_runner.compilation.disk_cache import DiskCache

pytestmark = pytest.mark.oldest


@pytest.fixture
def run(tmp_path, device):
    """Compiles and runs a function through the cache. Returns its result, and whether it was traced."""

    def run(function, description="known", folder=tmp_path):
        traced = []
        values = jax.device_put(np.ones(100, np.float32), device)

        def lower():
            traced.append(True)
            return jax.jit(lambda values: function(values)).lower(values)

        compiled = DiskCache(folder).prepare("test", description, [device], lower)()
        return float(compiled(values).sum()), bool(traced)

    return run


def double(values):
    return 2 * values


def test_a_program_is_found_by_its_description_alone(run):
    assert [run(double), run(double), run(abs, "other")] == [(200, True), (200, False), (100, True)]


def test_a_loaded_programs_results_have_the_type_of_any_other_array(tmp_path, device, compilations):
    values = jax.device_put(np.ones(3, np.float32), device)
    for _ in range(2):
        result = DiskCache(tmp_path).prepare("test", "known", [device], lambda: jax.jit(double).lower(values))()(values)
    assert compilations[-1] == "loaded"
    assert jax.typeof(result) == jax.typeof(values)
    assert jax.lax.fori_loop(0, 2, lambda _, carry: double(carry), result).tolist() == [8, 8, 8]


def test_one_that_is_in_jaxs_own_cache_is_stored_whole(run, request):
    name = "jax_persistent_cache_min_compile_time_secs"
    request.addfinalizer(lambda before=jax.config.values[name]: jax.config.update(name, before))
    jax.config.update(name, 0)
    assert [run(double, folder=None), run(double), run(double)] == [(200, True), (200, True), (200, False)]


def test_another_source_has_its_own_entries(run, monkeypatch):
    run(double)
    monkeypatch.setattr(fingerprint, "_source_digest", lambda: "edited")
    assert [run(abs), run(abs)] == [(100, True), (100, False)]


def test_a_source_that_changed_after_it_was_imported_reads_and_writes_nothing(run, monkeypatch, tmp_path):
    run(double)
    monkeypatch.setattr(fingerprint, "_IMPORTED_STAMPS", [(0, 0), *fingerprint._IMPORTED_STAMPS[1:]])
    assert run(abs) == (100, True)
    assert len(list(tmp_path.iterdir())) == 1


def test_the_source_includes_the_models_and_the_kernels():
    for ending in ("models/layers/norm.py", "attention/paged/mosaic/softmax.py", "runner/forward.py"):
        assert any(path.endswith(ending) for path in fingerprint._SOURCES)


def test_a_users_code_is_traced_and_found_by_its_operations_and_constants(run, compilations):
    def scaled_by(scale):
        scales = np.full(100, scale, np.float32)
        return lambda values: values * scales

    assert [run(scaled_by(scale), object()) for scale in (3, 4)] == [(300, True), (400, True)]
    compilations.clear()
    assert run(scaled_by(3), object()) == (300, True)
    assert compilations == ["loaded"]


def test_a_program_that_calls_back_is_not_stored(run):
    def with_callback(values):
        return jax.pure_callback(lambda array: 5 * array, values, values)

    assert [run(with_callback), run(with_callback)] == [(500, True)] * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry[: len(entry) // 2],
        lambda entry: b"",
        lambda entry: bytes(99),
        lambda entry: entry[:200] + bytes([entry[200] ^ 1]) + entry[201:],
    ],
)
def test_a_damaged_entry_is_written_again(run, tmp_path, damage):
    run(double)
    [path] = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run(double), run(double)] == [(200, True), (200, False)]


def test_a_folder_that_cannot_be_written_only_costs_time(run, tmp_path):
    (tmp_path / "file").touch()
    assert [run(double, folder=tmp_path / "file" / "cache") for _ in range(2)] == [(200, True)] * 2


def test_the_least_recently_used_entries_go_when_the_folder_is_full(run, tmp_path, monkeypatch):
    for age, name in enumerate(["new", "old", "oldest"]):
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (0, 1000 - age))
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 1500)
    run(double)
    assert sorted(path.name.partition("-")[0] for path in tmp_path.iterdir()) == ["new", "test"]


@pytest.mark.parametrize(
    ("settings", "folder"),
    [
        ({}, "home/jax-runner"),
        ({"jax_compilation_cache_dir": "theirs"}, "theirs/jax-runner"),
        ({"jax_compilation_cache_dir": "gs://bucket"}, None),
        ({"jax_enable_compilation_cache": False}, None),
    ],
)
def test_the_users_cache_settings_hold(tmp_path, monkeypatch, request, settings, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name, value in ({"jax_compilation_cache_dir": None} | settings).items():
        request.addfinalizer(lambda name=name, before=jax.config.values[name]: jax.config.update(name, before))
        jax.config.update(name, value)
    assert DiskCache.from_settings().folder == (folder and tmp_path / folder)


def test_only_a_trial_that_passed_is_remembered(tmp_path, device):
    tried = []

    def trial(size, device):
        tried.append(size)
        return "it is too large" if size > 1 else None

    assert [DiskCache(tmp_path).run_trial(trial, size, device) for size in (1, 2, 1, 2)] == [
        None,
        "it is too large",
    ] * 2
    assert tried == [1, 2, 2]
