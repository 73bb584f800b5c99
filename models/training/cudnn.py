"""cuDNN's fused attention, for the layers and GPUs that it takes."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...attention import AttentionConfig
from ...attention.kernels.backends import compute_capability
from .blockwise import blockwise_attention

_TRIAL_LEN = 200
_MAX_DISTANCE = 2**-5  # of a result or a gradient from the blockwise one, as a fraction of its norm


def cudnn_attention(config: AttentionConfig, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Computes what `blockwise_attention` does, for rows of one sequence each. Only reverse mode differentiates it."""
    window = config.sliding_window
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        scale=config.score_scale,
        is_causal=True,
        local_window_size=None if window is None or window >= queries.shape[1] else (window - 1, 0),
        implementation="cudnn",
    )


def takes_cudnn(config: AttentionConfig, dtype: jnp.dtype) -> bool:
    """Returns whether cuDNN can run this layer on JAX's default GPU. Each config is tried there once."""
    capability = compute_capability(jax.local_devices()[0])
    if capability is None or float(capability) < 8 or dtype == jnp.float32:
        return False
    if config.has_sinks or config.score_cap is not None:
        return False
    max_head_dim = 256 if capability == "9.0" else 128
    return config.head_dim % 8 == 0 and config.head_dim <= max_head_dim and _passes_trial(config, dtype)


@functools.cache
def _passes_trial(config: AttentionConfig, dtype: jnp.dtype) -> bool:
    rng = np.random.default_rng(0)
    length = _TRIAL_LEN + min(config.sliding_window or 0, 1024)
    heads = config.num_heads, config.num_kv_heads, config.num_kv_heads, config.num_heads
    *inputs, cotangent = (rng.normal(size=(1, length, count, config.head_dim)).astype(dtype) for count in heads)
    inputs[0] = (inputs[0] / (config.score_scale * config.head_dim**0.5)).astype(dtype)  # so scores stay near 1

    def run(attend: Callable[..., jax.Array]) -> list[np.ndarray]:
        def with_gradients(*inputs: jax.Array) -> list[jax.Array]:
            outputs, backward = jax.vjp(attend, *inputs)
            return [outputs, *backward(cotangent)]

        return [np.asarray(result, np.float32) for result in jax.jit(with_gradients)(*inputs)]

    # The caller's model is being traced, perhaps under a mesh.
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        expected = run(functools.partial(blockwise_attention, config, positions=jnp.arange(length)[None], sinks=None))
        try:
            pairs = zip(run(functools.partial(cudnn_attention, config)), expected, strict=True)
            if all(np.linalg.norm(ours - theirs) <= _MAX_DISTANCE * np.linalg.norm(theirs) for ours, theirs in pairs):
                return True
            failure = "disagrees with the blockwise one"
        except Exception as error:  # JAX, XLA and cuDNN each raise their own
            failure = f"failed ({type(error).__name__}: {str(error).strip().partition('\n')[0]})"
    warnings.warn(f"cuDNN's attention {failure}; the model takes the blockwise one", stacklevel=2)
    return False
