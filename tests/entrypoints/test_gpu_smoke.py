"""`pytest -m gpu_smoke`: what to run first on a GPU. On a CPU the same tests interpret the kernels.

That `-m` replaces the default one, so it runs the slow cases too.
"""

import dataclasses

import numpy as np
import pytest

from jax_runner.attention import AttentionConfig, select_backend
from jax_runner.attention.kernels.backends import KERNEL_SETS, compute_capability
from jax_runner.attention.paged.reference import dense_attention
from jax_runner.attention.paged.samples import PADDING, decoding, disagreement
from jax_runner.attention.paged.selection import ATTENTION
from jax_runner.attention.paged.suite import CASES, long_rope
from jax_runner.diagnostics.check.parts.training import training_round
from jax_runner.diagnostics.check.worker import FALLBACK_WARNING
from jax_runner.runner.device.startup import driver_failure
from tests.support import tiny
from tests.support.helpers import assert_idle, generate, greedy, mostly_slow, require_backend

pytestmark = [pytest.mark.gpu_smoke, pytest.mark.filterwarnings(f"error:{FALLBACK_WARNING}")]

# Llama-3.1-8B's head size and group.
HEADS = AttentionConfig(num_heads=8, num_kv_heads=2, head_dim=128, rope=long_rope(64))
MIXED = dataclasses.replace(CASES["mixed"], config=HEADS)
BATCHES = {
    "mixed": MIXED,
    "long and short decodes": dataclasses.replace(MIXED, rows=[decoding(2500), PADDING, decoding(17)], num_tokens=3),
    **{name: CASES[name] for name in ("drafts", "head size 96", "head size 256, scaled")},
}
MODEL = tiny.CONFIGS["llama"] | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128}
TOP_K = 5
# Of a log-probability, between two ways of rounding in bfloat16.
TOLERANCE = 0.15


@pytest.fixture
def backend(request, device):
    require_backend(request.param, device)
    return request.param


def test_the_driver_starts():
    """A GPU that can't be used fails this test, and the `device` fixture of all the others."""
    assert driver_failure() is None


@pytest.mark.gpu
def test_the_best_backend_passes_its_trial(device):
    chosen = select_backend(HEADS, "auto", device)
    assert chosen.kernels == ATTENTION.first_choice(HEADS, "auto", compute_capability(device)).kernels


@pytest.mark.parametrize("name", mostly_slow(BATCHES, quick=["mixed"]))
@pytest.mark.parametrize("backend", mostly_slow(KERNEL_SETS, quick=["xla"]), indirect=True)
def test_kernels_match_float64(backend, name, device):
    case = BATCHES[name]
    config = case.config_for(backend, compute_capability(device))
    assert config.interpret == (device.platform != "gpu" and backend != "xla")
    assert disagreement(case.sample().run(config), dense_attention(case.sample()), config.dtype) is None


@pytest.fixture(scope="module")
def engine_with(make_llm, tmp_path_factory):
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("smoke"), MODEL)

    def make(backend, **options):
        sizes = {"token_buckets": [64], "num_gpu_blocks_override": 16}
        return make_llm(folder, dtype="bfloat16", attention_backend=backend, **sizes, **options)

    return make


def largest_gap(llm, reference):
    """Between the log-probabilities of what one engine generates, and the other's for the same tokens."""
    # The long prompt comes in chunks, beside decodes. Decode steps go on until their graph has been replayed.
    prompts = [tiny.prompts()[index] for index in (1, 4, 8)]
    params = [greedy(max_tokens=6, logprobs=0)] * 2
    params.append(greedy(max_tokens=6, logprobs=0, temperature=1, top_k=TOP_K, top_p=0.95, seed=0))
    outputs = generate(llm, prompts, params)
    assert_idle(llm)
    gaps = []
    for prompt, output in zip(prompts, outputs, strict=True):
        entries = [step[token] for step, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert all(entry.rank <= TOP_K for entry in entries)
        [expected] = reference.logprobs([prompt + output.token_ids])
        gaps.append(np.abs([entry.logprob for entry in entries] - expected[len(prompt) - 1 :]))
    return np.max(gaps)


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNEL_SETS, indirect=True)
def test_an_engine_agrees_with_the_xla_backend(backend, engine_with):
    """For that backend itself, this holds its decode steps against its prefill."""
    assert largest_gap(engine_with(backend), engine_with("xla")) < TOLERANCE


@pytest.mark.slow
def test_the_comparison_sees_a_fault_in_attention(engine_with):
    wrongly_rotated = engine_with("xla", hf_overrides={"rope_theta": 2 * MODEL["rope_theta"]})
    assert largest_gap(wrongly_rotated, engine_with("xla")) > 2 * TOLERANCE


@pytest.mark.slow
def test_an_engine_sleeps_and_wakes_with_the_weights_of_a_training_step(engine_with):
    """On an Ampere GPU or newer, the trainer's attention must be cuDNN's."""
    assert training_round(engine_with("auto")).get("error") is None
