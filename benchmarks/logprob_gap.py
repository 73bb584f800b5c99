"""Measures how far a bfloat16 sampler's log-probabilities are from those of a trainer with float32 master weights.

.venv/bin/python benchmarks/logprob_gap.py [learning rate]

It needs optax. The trainer takes Adam steps on all weights, with seeded noise for advantages.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_runner import LLM, SamplingParams

PROMPT = "Here is a story about a lighthouse keeper."
SAMPLES = 8
NEW_TOKENS = 32
STEPS = 5


def sample(llm: LLM, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns whole rows of ids, and the log-probabilities of their new tokens."""
    params = SamplingParams(n=SAMPLES, seed=seed * SAMPLES, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    [result] = llm.generate(PROMPT, params, use_tqdm=False)
    ids = [result.prompt_token_ids + output.token_ids for output in result.outputs]
    logprobs = [
        [entry[token].logprob for entry, token in zip(output.logprobs or (), output.token_ids, strict=True)]
        for output in result.outputs
    ]
    return np.array(ids), np.array(logprobs)


def measure(learning_rate: float, forward_dtype: str) -> list[np.ndarray]:
    """Returns each token's gap, before any step and after each."""
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16", max_model_len=64, use_tqdm_on_load=False)
    graph, weights = nnx.split(llm.model)
    master = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    optimizer = optax.adam(learning_rate)
    state = optimizer.init(master)

    def loss(master: Any, ids: jax.Array, advantages: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = nnx.merge(graph, jax.tree.map(lambda weight: weight.astype(forward_dtype), master))
        logprobs = model.token_logprobs(ids)[:, -NEW_TOKENS:]
        return -(advantages[:, None] * logprobs).mean(), logprobs

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(master: Any, state: Any, ids: jax.Array, advantages: jax.Array) -> tuple[Any, Any, jax.Array]:
        gradients, logprobs = jax.grad(loss, has_aux=True)(master, ids, advantages)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(master, updates), state, logprobs

    gaps = []
    for step in range(STEPS + 1):
        ids, sampled = sample(llm, step)
        master, state, logprobs = train(master, state, ids, np.random.default_rng(step).normal(size=SAMPLES))
        llm.update_weights(master)
        gaps.append(np.abs(logprobs - sampled))
    llm.close()
    return gaps


def main(learning_rate: str = "1e-5") -> None:
    for forward_dtype in ("float32", "bfloat16"):
        gaps = measure(float(learning_rate), forward_dtype)
        print(f"forward in {forward_dtype}, mean by step:", *(f"{gap.mean():.3f}" for gap in gaps))
        print(f"forward in {forward_dtype}, most by step:", *(f"{gap.max():.2f}" for gap in gaps), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
