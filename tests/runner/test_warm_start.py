"""A second process finds its programs on disk without tracing, and never finds those of other code or options."""

import json
import shutil
import types

import jax
import pytest

from jax_runner.attention.kernels import operation
from jax_runner.compilation.fingerprint import environment, fingerprint
from jax_runner.config.engine import EngineConfig
from jax_runner.diagnostics.inspect.absent_gpu import absent_devices
from jax_runner.diagnostics.inspect.cards import COMPILING_ONLY
from jax_runner.entrypoints import assembly
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.registry import resolve_model
from jax_runner.runner.distributed.placement import Placement
from jax_runner.utils.isolation import isolated
from tests import reference
from tests.support import tiny, tiny_quantized
from tests.support.gpus import needs_plugin
from tests.support.helpers import ROOT, run_python
from tests.support.shapes import SHAPES

SCRIPT = """
import json, os, sys
import jax
from jax_runner import LLM, SamplingParams

events = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **details: events.append(details.get("fun_name")) if "/core/compile/" in event else None
)
tokens = []
for folder, options, prompt in json.loads(sys.argv[1]):
    sizes = {"max_num_seqs": 1, "token_buckets": [32], "num_gpu_blocks_override": 16, "dtype": "float32"}
    with LLM(folder, skip_tokenizer_init=True, **sizes, **options) as llm:
        [result] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=4, temperature=0))
        llm.sleep()
        llm.wake_up()
    tokens.append(result.outputs[0].token_ids)
left = [jax.config.jax_compilation_cache_dir, os.environ.get("XLA_CLIENT_MEM_FRACTION")]
print(json.dumps({"traced": sorted(set(events)), "tokens": tokens, "left": left}))
"""
CASE = reference.load("llama")[1]


def start(cache, engines, root=ROOT):
    variables = {"XDG_CACHE_HOME": cache, "JAX_COMPILATION_CACHE_DIR": None, "JAX_PLATFORMS": None}
    quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "JAX_NUM_CPU_DEVICES": 2}
    arguments = json.dumps([(str(folder), options, CASE["prompt"]) for folder, options in engines])
    done = run_python("-c", SCRIPT, arguments, cwd=root, PYTHONPATH=root, **variables, **quick)
    assert "Traceback" not in done.stderr
    assert "PyTorch" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.oldest
def test_a_second_process_traces_nothing_until_the_source_changes(checkpoints, tmp_path):
    shutil.copytree(ROOT / "jax_runner", tmp_path / "jax_runner")
    engines = [(checkpoints["llama"], {})]
    cold = start(tmp_path, engines)
    assert "jit(run_model)" in cold["traced"]
    # Where the source lies makes no difference.
    assert start(tmp_path, engines, root=tmp_path) == {"traced": [], "tokens": [CASE["tokens"][:4]], "left": [None] * 2}

    norm = tmp_path / "jax_runner/models/layers/norm.py"
    norm.write_text(norm.read_text().replace("return values * lax", "return -values * lax"))
    assert start(tmp_path, engines, root=tmp_path)["tokens"] != cold["tokens"]


def test_options_that_keep_every_shape_still_get_their_own_programs(make_llm, compilations):
    for overrides in {"rms_norm_eps": 0.011}, {"rms_norm_eps": 0.012}, {"rms_norm_eps": 0.012, "hidden_act": "gelu"}:
        compilations.clear()
        make_llm(hf_overrides=overrides).hidden_states([CASE["prompt"]])
        assert "jit(run_model)" in compilations


def test_so_does_another_setting_of_jaxs(make_llm, compilations, request):
    make_llm().hidden_states([CASE["prompt"]])
    request.addfinalizer(lambda: jax.config.update("jax_default_matmul_precision", None))
    jax.config.update("jax_default_matmul_precision", "float32")
    compilations.clear()
    make_llm().hidden_states([CASE["prompt"]])
    assert "jit(run_model)" in compilations


def test_an_engine_tries_no_kernel_that_has_passed_before(monkeypatch):
    """The device passes for an H100, and each start ends once the kernels are chosen."""
    tried = []
    monkeypatch.setattr(operation, "compute_capability", lambda device: "9.0")
    monkeypatch.setattr(operation, "try_on_device", lambda trial, device: tried.append(trial.__module__.split(".")[-2]))
    raw_config = SHAPES["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 4, "vocab_size": 256, "num_experts": 8}
    family, config = resolve_model(raw_config, "bfloat16", on_gpu=True)
    source = types.SimpleNamespace(shapes=abstract_model(config, family), family=family, is_loaded=lambda layout: False)
    monkeypatch.setattr(assembly, "fit_to_memory", lambda *arguments: 1 / 0)
    for expected in {"paged", "matmul", "recurrent"}, set():
        tried.clear()
        with pytest.raises(ZeroDivisionError):
            assembly._start_runner(source, None, EngineConfig(), Placement(jax.devices("cpu")[0]))
        assert set(tried) == expected


def keys_for_an_absent_gpu(gpu):
    [device] = absent_devices(gpu, 1)
    yield fingerprint(environment([device]))


@needs_plugin
@pytest.mark.oldest
def test_a_card_has_the_same_key_in_every_process_and_another_card_has_its_own():
    function = f"{__name__}:keys_for_an_absent_gpu"
    first, again, other = (list(isolated(function, gpu, variables=COMPILING_ONLY)) for gpu in ("h100", "h100", "a100"))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.oldest
def test_nor_does_one_with_any_family_or_feature(checkpoints, tmp_path, device):
    import transformers

    llama = checkpoints["llama"]
    known = [name for name, config in tiny.CONFIGS.items() if config["model_type"] in transformers.CONFIG_MAPPING]
    quantized = [name for name, case in tiny_quantized.CASES.items() if case.model["model_type"] == "llama"]
    engines = [
        *((checkpoints[name], {}) for name in known),
        *((tiny_quantized.write_case(tmp_path / name, name), {}) for name in quantized),
        (checkpoints["gpt2"], {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        (llama, {"load_format": "dummy", "enable_lora": True}),
        (llama, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}),
        (llama, {"speculative_config": {"model": str(llama), "num_speculative_tokens": 2}}),
        *([(llama, {"tensor_parallel_size": 2})] if device.platform == "cpu" else []),
    ]
    cold = start(tmp_path, engines)
    assert start(tmp_path, engines) == cold | {"traced": []}
