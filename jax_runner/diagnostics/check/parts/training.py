"""Runs a round of reinforcement learning: an `LLM` on a model in memory, with default memory, beside a trainer."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ....engine.params import SamplingParams
from ....entrypoints.llm import LLM
from ....models import Model
from ....models.loading.layout import WeightLayout
from ....models.loading.weights import abstract_model, random_weights
from ....models.registry import resolve_model
from ...shapes import SHAPES
from ..worker import CheckTask, Result, task
from .comparisons import judge_logprob_gap
from .defaults import default_options
from .dummy_engine import sizes
from .measuring import capability, is_ampere_or_later, random_prompts

_NUM_LAYERS = 2  # more would only take longer to compile
_NEW_TOKENS = 4
_WANTED_GAIN = 1.0  # what the step would add to the mean log-probability, if the gradient stayed the same
_LEAST_GAIN = 0.3  # a wrong gradient, or an engine that kept its old weights, gains less


def train(model: str) -> Iterator[CheckTask]:
    yield task(f"{model} in memory, with {_NUM_LAYERS} layers", _train_in_memory, model)


def training_round(llm: LLM) -> Result:
    """Samples, sleeps, takes a step up the gradient and wakes. Engine and trainer must agree before and after."""
    prompts = random_prompts(2, sizes().prompt_len - _NEW_TOKENS)
    params = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    outputs = [result.outputs[0].token_ids for result in llm.generate(prompts, params, use_tqdm=False)]
    ids = np.concatenate([prompts, outputs], axis=1).astype(np.int32)
    engine_before = np.stack(llm.logprobs(ids))
    graph, weights = nnx.split(llm.model)
    llm.sleep()

    step = jax.jit(functools.partial(_step, graph)).lower(weights, ids).compile()
    trained, trainer_before = jax.block_until_ready(step(weights, ids))
    start = time.perf_counter()
    _, trainer_after = jax.block_until_ready(step(trained, ids))
    seconds = time.perf_counter() - start

    llm.update_weights(trained)
    llm.wake_up()
    engine_after = np.stack(llm.logprobs(ids))
    gain = float(np.mean(engine_after - engine_before))
    uses_cudnn = "cudnn$fmha" in (step.as_text() or "")
    figures = {"step_ms": 1e3 * seconds, "logprob_gain": gain, "attention": "cudnn" if uses_cudnn else "blockwise"}
    gaps = np.abs([engine_before - trainer_before, engine_after - trainer_after])
    figures |= judge_logprob_gap(float(gaps.max()))
    if not gain > _LEAST_GAIN:
        figures["error"] = f"the step raised the log-probabilities by only {gain:.3g}"
    if is_ampere_or_later() and not uses_cudnn:
        figures["error"] = "the trainer's attention is not cuDNN's"
    return figures


def _train_in_memory(model: str) -> Result:
    with LLM(_random_model(model), use_tqdm_on_load=False, **default_options(model)) as llm:
        return training_round(llm) | {"num_blocks": llm.stats().num_blocks}


def _random_model(model: str) -> Model:
    """Builds a model before any engine, as a user does, so that JAX starts with its own default memory fraction."""
    device = jax.local_devices()[0]
    raw_config = SHAPES[model] | {"num_hidden_layers": _NUM_LAYERS}
    dtype = "bfloat16" if is_ampere_or_later() or not capability() else "float16"
    family, config = resolve_model(raw_config, dtype, on_gpu=device.platform == "gpu")
    shapes = abstract_model(config, family)
    weights = random_weights(WeightLayout(shapes, device), family, seed=0, progress=False)
    return jax.tree.unflatten(jax.tree.structure(shapes), weights)


def _step(graph: Any, weights: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
    """Returns the weights after one step, and the log-probabilities before it."""

    def objective(weights: Any) -> tuple[jax.Array, jax.Array]:
        logprobs = nnx.merge(graph, weights).token_logprobs(ids)
        return logprobs.mean(), logprobs

    gradients, logprobs = jax.grad(objective, has_aux=True)(weights)
    rate = _WANTED_GAIN / sum(jnp.square(leaf.astype(jnp.float32)).sum() for leaf in jax.tree.leaves(gradients))
    trained = jax.tree.map(lambda weight, slope: (weight + rate * slope).astype(weight.dtype), weights, gradients)
    return trained, logprobs
