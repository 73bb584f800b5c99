"""The half of check_saved.py that runs in this project's environment: a step on all weights, then one on an adapter."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jax_runner import LLM
from jax_runner.models import add_lora, save_adapter
from tests.support import tiny

PROMPT = tiny.prompts()[4]


def train(model, kind):
    """Returns the log-probabilities after the step, which must have moved them."""
    graph, weights, frozen = nnx.split(model, kind, ...)

    def score(weights):
        logprobs = nnx.merge(graph, weights, frozen).token_logprobs([PROMPT])[0]
        return logprobs.mean(), logprobs

    step = jax.jit(jax.grad(score, has_aux=True))
    gradients, before = step(weights)
    weights = jax.tree.map(lambda weight, gradient: weight + 2e-3 * np.sign(gradient), weights, gradients)
    nnx.update(model, weights)
    _, after = step(weights)
    assert np.abs(after - before).max() > 1e-2
    return after.tolist()


def main(root, *names):
    for name in names:
        folder = Path(root, name)
        original = tiny.write_checkpoint(folder / "original", tiny.CONFIGS[name])
        with LLM(
            original, dtype="float32", max_num_seqs=1, kv_cache_memory_bytes=1 << 24, use_tqdm_on_load=False
        ) as llm:
            model = llm.model
            scores = {"prompt": PROMPT, "model": train(model, nnx.Param)}
            llm.update_weights(model)
            llm.save_pretrained(folder / "model", max_shard_bytes=200_000)
            if name != "mamba2":  # it has no projection that takes an adapter
                adapted = add_lora(model, rank=3, alpha=5)
                scores["adapter"] = train(adapted, nnx.LoRAParam)
                save_adapter(adapted, folder / "adapter")
        (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
