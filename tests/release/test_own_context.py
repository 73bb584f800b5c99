"""A user's subclass of `Context`, as the first release's LongRoPE notebook wrote one, keeps working."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.models import Context
from tests import reference
from tests.support.helpers import TOLERANCE


class AttentionOnly(Context):
    convolve = scan = None  # these were abstract in the first release

    def __init__(self, config, num_tokens):
        super().__init__(config, jnp.arange(num_tokens), None, unroll=False)

    def attend(self, qkv, layer):
        shape = self.config.layers[layer]
        angles = self.positions[:, None, None] * jnp.array(shape.rope.frequencies)[None, None]
        first, second = jnp.split(qkv[:, : -shape.num_kv_heads], 2, axis=-1)
        turned = (first + 1j * second) * jnp.exp(1j * angles)
        rotated = jnp.concatenate([turned.real, turned.imag], axis=-1)
        queries, keys = jnp.split(rotated, [shape.num_heads], axis=1)
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(queries, keys, qkv[:, -shape.num_kv_heads :], is_causal=True)


@jax.jit
def prompt_logprobs(model, token_ids):
    hidden = model.forward(token_ids, AttentionOnly(model.config, len(token_ids)))
    logprobs = jax.nn.log_softmax(model.logits(hidden[:-1]))
    return jnp.take_along_axis(logprobs, token_ids[1:, None], axis=1)[:, 0]


def test_a_context_that_only_attends(llm):
    case = max(reference.load("llama"), key=lambda case: len(case["prompt"]))
    found = prompt_logprobs(llm.model, np.array(case["prompt"]))
    np.testing.assert_allclose(found, case["prompt_logprobs"], rtol=0, atol=TOLERANCE)


def test_a_recurrent_model_names_what_such_a_context_lacks(make_llm):
    with pytest.raises(NotImplementedError, match="AttentionOnly must define `with_state`"):
        prompt_logprobs(make_llm("mamba2").model, np.arange(4))
