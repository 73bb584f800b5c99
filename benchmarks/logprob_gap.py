"""Measures how far sampled log-probabilities are from those that a trainer gets from `llm.model`.

.venv/bin/python benchmarks/logprob_gap.py [bfloat16]
"""

import sys

import jax
import numpy as np

from jax_runner import LLM, SamplingParams

PROMPT = "Here is a story about a lighthouse keeper."
SAMPLES = 8
NEW_TOKENS = 64


def main(dtype: str = "bfloat16") -> None:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, use_tqdm_on_load=False)
    params = SamplingParams(n=SAMPLES, seed=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    [result] = llm.generate(PROMPT, params, use_tqdm=False)
    ids = np.array([result.prompt_token_ids + output.token_ids for output in result.outputs])
    logprobs = np.asarray(jax.nn.log_softmax(llm.model(ids)[:, -NEW_TOKENS - 1 : -1]))
    trained = np.take_along_axis(logprobs, ids[:, -NEW_TOKENS:, None], axis=-1)[..., 0]
    sampled = [
        [entry[token].logprob for entry, token in zip(output.logprobs or (), output.token_ids, strict=True)]
        for output in result.outputs
    ]
    gaps = np.abs(trained - sampled)
    print(
        f"{dtype}, {gaps.size} tokens: mean {gaps.mean():.2g}, p99 {np.quantile(gaps, 0.99):.2g}, most {gaps.max():.2g}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
