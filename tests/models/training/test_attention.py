"""The two kinds of attention that gradients go through."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_runner.attention import AttentionConfig
from jax_runner.models.training import blockwise, cudnn
from tests.support.helpers import mostly_slow

CONFIG = functools.partial(AttentionConfig, num_heads=4, num_kv_heads=2, head_dim=8)


def dense_attention(config, queries, keys, values, positions, sinks):
    """In float64, a query at a time."""
    outputs = np.zeros(queries.shape)
    for row, token, head in np.ndindex(queries.shape[:3]):
        seen = slice(token - min(positions[row, token], (config.sliding_window or token + 1) - 1), token + 1)
        scores = keys[row, seen, head // 2] @ queries[row, token, head] * config.score_scale
        weights = np.exp(config.score_cap * np.tanh(scores / config.score_cap))
        outputs[row, token, head] = weights @ values[row, seen, head // 2] / (weights.sum() + np.exp(sinks[head]))
    return outputs


@pytest.mark.parametrize("window", mostly_slow([None, 1, 5, 9, 30, 45], [5]))
def test_blocks_give_dense_attention_and_its_gradient(monkeypatch, window):
    monkeypatch.setattr(blockwise, "BLOCK_LEN", 8)
    config = CONFIG(dtype="float32", sliding_window=window, score_cap=3.0, has_sinks=True)
    rng = np.random.default_rng(0)
    inputs, directions = ([rng.normal(size=(2, 45, heads, 8)) for heads in (4, 2, 2)] for _ in range(2))
    positions = np.array([range(45), [*range(7), 0, *range(37)]])
    sinks, cotangent = rng.normal(size=4), rng.normal(size=inputs[0].shape)

    @jax.jit
    def run(*inputs):
        outputs, backward = jax.vjp(lambda *qkv: blockwise.blockwise_attention(config, *qkv, positions, sinks), *inputs)
        return outputs, backward(cotangent.astype(np.float32))

    def moved(distance):
        qkv = [one + distance * direction for one, direction in zip(inputs, directions, strict=True)]
        return dense_attention(config, *qkv, positions, sinks)

    outputs, gradients = run(*inputs)
    np.testing.assert_allclose(outputs, moved(0), rtol=0, atol=1e-5)
    slope = np.vdot(moved(1e-6) - moved(-1e-6), cotangent) / 2e-6
    assert sum(map(np.vdot, gradients, directions)) == pytest.approx(slope, rel=1e-4)


@pytest.fixture
def pretended_gpu(monkeypatch, device):
    """Gives JAX's own attention the calls that are meant for cuDNN, which checks their arguments but not cuDNN."""
    if device.platform != "cpu":
        pytest.skip("a GPU takes cuDNN itself")
    attend = jax.nn.dot_product_attention

    def by_xla(*arguments, implementation, **options):
        assert implementation == "cudnn"
        return attend(*arguments, **options)

    monkeypatch.setattr(cudnn, "compute_capability", lambda device: "8.0")
    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)
    cudnn._passes_trial.cache_clear()
    yield
    cudnn._passes_trial.cache_clear()


@pytest.mark.parametrize("window", mostly_slow([None, 3], [3]))
def test_cudnn_is_tried_even_inside_a_trace(pretended_gpu, window):
    taken = []
    jax.eval_shape(lambda: taken.append(cudnn.takes_cudnn(CONFIG(sliding_window=window, scale=0.7), jnp.bfloat16)))
    assert taken == [True]


@pytest.mark.parametrize("changes", [{"has_sinks": True}, {"score_cap": 5.0}, {"head_dim": 256}, {"head_dim": 12}])
def test_what_cudnn_does_not_take(pretended_gpu, changes):
    assert not cudnn.takes_cudnn(CONFIG(**changes), jnp.bfloat16)
    assert not cudnn.takes_cudnn(CONFIG(), jnp.float32)


@pytest.mark.parametrize(
    ("attend", "message"), [(lambda queries, *_, **options: queries, "disagrees"), (None, "failed")]
)
def test_a_cudnn_that_fails_its_trial_is_passed_over(pretended_gpu, monkeypatch, attend, message):
    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)
    with pytest.warns(UserWarning, match=f"cuDNN's attention {message}"):
        assert not cudnn.takes_cudnn(CONFIG(), jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
def test_cudnn_passes_its_trial_on_a_gpu(device, window):
    if float(device.compute_capability) < 8:
        pytest.skip("needs an Ampere GPU or newer")
    assert cudnn.takes_cudnn(CONFIG(head_dim=128, sliding_window=window), jnp.bfloat16)
