"""One of two processes that run the same engine: `python -m tests.support.two_hosts PORT PROCESS CHECKPOINT`."""

import os
import sys
import time

import jax
import pytest
from flax import nnx

from jax_runner import LLM
from tests import reference
from tests.support.helpers import assert_matches, generate, greedy

HEARTBEAT_SECONDS = 10


def main(port, process, checkpoint):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        process,
        coordinator_bind_address=f"127.0.0.1:{port}",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    options = {"dtype": "float32", "max_num_seqs": 2, "token_buckets": [32], "num_gpu_blocks_override": 10}
    cases = reference.load("llama")
    for own in ({"max_logprobs": process}, {"seed": process}, {"load_format": ["auto", "dummy"][process]}):
        with pytest.raises(ValueError, match="different models or arguments"):
            LLM(checkpoint, data_parallel_size=4, **options, **own)
    for sizes in (
        {"tensor_parallel_size": 4, "decode_context_parallel_size": 2},
        {"tensor_parallel_size": 2, "data_parallel_size": 2},
    ):
        llm = LLM(checkpoint, **sizes, **options)
        assert_matches(llm, cases + cases[-2:] * 2, prompt_logprobs=True)
    assert llm.stats().num_preemptions > 0
    llm.update_weights(nnx.state(llm.model))
    for prompt, max_tokens in (([1, 2 + process], 3), ([1, 2], 3 + process)):
        with pytest.raises(RuntimeError, match="process 1 and process 0 were given different requests"):
            generate(llm, prompt, greedy(max_tokens=max_tokens))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match=["has not made", "gave up"][process]):
        patch.setenv("JAX_RUNNER_PEER_TIMEOUT", "0.1")
        time.sleep(5 * process)
        generate(llm, "late")
    assert_matches(llm, cases[:3])
    print("sampled", generate(llm, "a", greedy(temperature=1))[0].token_ids, flush=True)
    for _ in llm.stream("a", greedy(max_tokens=100)):
        if process:
            os._exit(0)
    print("survived", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
