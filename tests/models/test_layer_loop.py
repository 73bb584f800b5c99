"""A user's own architecture in the layer loop, against the same model in a plain `for` loop."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_runner.attention import AttentionConfig
from jax_runner.models import Model, ModelConfig, run_layers
from jax_runner.models.decoder import Decoder
from jax_runner.models.sharding.shards import shard

HIDDEN, INNER, VOCAB, DEPTH = 16, 256, 20, 3
ATTENTION = AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=8, dtype="float32")
CONFIG = ModelConfig(
    vocab_size=VOCAB, hidden_size=HIDDEN, max_positions=64, dtype="float32", layers=[ATTENTION] * DEPTH
)
IDS = np.random.default_rng(0).integers(VOCAB, size=(1, 24))


def weight(seed, rows, columns):
    return nnx.Param(jnp.asarray(np.random.default_rng(seed).normal(size=(rows, columns)) * rows**-0.5, "float32"))


class Layer(nnx.Module):
    def __init__(self, index):
        self.index = index
        self.up, self.qkv = weight(index, HIDDEN, INNER), weight(index, INNER, 3 * HIDDEN)

    def __call__(self, hidden, context):
        qkv = jnp.dot(jnp.tanh(jnp.dot(hidden, self.up[...], precision="highest")), self.qkv[...], precision="highest")
        return hidden + context.attend(qkv.reshape(len(hidden), -1, 8), self.index).reshape(hidden.shape)


class PlainLoop(Model):
    def __init__(self, depth=DEPTH):
        self.config = CONFIG
        self.table = weight(0, VOCAB, HIDDEN)
        self.layers = nnx.List([Layer(index) for index in range(depth)])

    def forward(self, token_ids, context):
        hidden = self.table[token_ids]
        for layer in self.layers:
            hidden = layer(hidden, context)
        return hidden

    def logits(self, hidden):
        return jnp.dot(hidden, self.table[...].T, precision="highest")


class OurLoop(PlainLoop):
    def forward(self, token_ids, context):
        return run_layers(self.layers, self.table[token_ids], context)


def loss(model):
    return model.token_logprobs(IDS).sum()


def test_a_gradient_is_the_same_and_keeps_nothing_from_inside_a_layer():
    def keeps_inner_values(model):
        kept = jax.eval_shape(lambda model: jax.vjp(loss, model)[1], model)
        return (IDS.size, INNER) in [leaf.shape for leaf in jax.tree.leaves(kept)]

    assert keeps_inner_values(PlainLoop()) and not keeps_inner_values(OurLoop())
    found, expected = (jax.tree.leaves(jax.jit(jax.grad(loss))(model)) for model in (OurLoop(), PlainLoop()))
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_the_engine_returns_inner_layers_states(make_llm):
    model = OurLoop()
    [states] = make_llm(model).hidden_states({"prompt_token_ids": IDS[0].tolist()}, layers=[0, 1])
    np.testing.assert_array_equal(states[0], model.table[IDS[0]])
    np.testing.assert_allclose(model.logits(states[1]), PlainLoop(depth=1)(IDS)[0], atol=1e-4)


def test_what_a_users_model_cannot_do_is_refused(make_llm):
    with pytest.raises(ValueError, match="gives only its last, -1, unless its forward calls run_layers"):
        make_llm(PlainLoop()).hidden_states({"prompt_token_ids": [1]}, layers=[1])
    with pytest.raises(ValueError, match="run_layers was given 2 layers, and the config has 3"):
        OurLoop(depth=2)(IDS)
    with pytest.raises(ValueError, match="tensor_parallel_size=2 can't split your own architecture"):
        shard(OurLoop(), 2)


class EagerLoop(OurLoop):
    """Reads a value on the host after its layers, so it can't be traced."""

    def forward(self, token_ids, context):
        hidden = super().forward(token_ids, context)
        return hidden if bool(jnp.isfinite(hidden[0]).all()) else jnp.zeros_like(hidden)


class EagerPlainLoop(PlainLoop):
    def forward(self, token_ids, context):
        return jnp.asarray(np.asarray(self.table[...])[np.asarray(token_ids)])


def test_a_model_that_only_runs_eagerly_gives_its_hidden_states(make_llm):
    model = EagerPlainLoop(depth=0)
    llm = make_llm(model, enforce_eager=True)
    [states] = llm.hidden_states({"prompt_token_ids": [3, 4]}, layers=[-1])
    np.testing.assert_array_equal(states[0], model.table[3:5])
    with pytest.raises(ValueError, match="gives only its last, -1"):
        llm.hidden_states({"prompt_token_ids": [3, 4]}, layers=[0])
    assert EagerLoop().uses_layer_loop()


def test_a_subclass_of_the_decoder_may_take_other_arguments(make_llm):
    class WithGain(Decoder):
        def __init__(self, config, gain):
            super().__init__(config)
            self.gain = nnx.Param(jnp.full(3, gain, "float32"))

    np.testing.assert_array_equal(make_llm(WithGain(CONFIG, 2)).model.gain[...], [2, 2, 2])
    with pytest.raises(ValueError, match="would have to build WithGain again"):
        make_llm(WithGain(CONFIG, 2), quantization="fp8")


def test_a_gradient_through_a_plain_loop_warns_that_nothing_is_rematerialised(caplog):
    ids = IDS[:, :5]  # no other test has traced this shape
    jax.eval_shape(jax.grad(lambda model: model.token_logprobs(ids).sum()), OurLoop())
    jax.eval_shape(lambda model: model.token_logprobs(ids), PlainLoop())
    assert "run_layers" not in caplog.text
    jax.eval_shape(jax.grad(lambda model: model.token_logprobs(ids).sum()), PlainLoop())
    assert caplog.text.count("PlainLoop.forward doesn't call run_layers") == 1


def test_a_layer_may_be_a_plain_function():
    class Methods(PlainLoop):
        def forward(self, token_ids, context):
            return run_layers([layer.__call__ for layer in self.layers], self.table[token_ids], context)

    found, expected = (jax.tree.leaves(jax.jit(jax.grad(loss))(model)) for model in (Methods(), PlainLoop()))
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_a_users_model_is_traced_for_its_inner_layers_only_when_they_are_wanted_and_with_ctrl_c_held(make_llm):
    traces = []

    class Interrupted(PlainLoop):
        def uses_layer_loop(self):
            signal.raise_signal(signal.SIGINT)
            traces.append(super().uses_layer_loop())
            return traces[-1]

    llm = make_llm(Interrupted())
    before = signal.signal(signal.SIGINT, lambda *_: traces.append("Ctrl-C"))
    try:
        llm.hidden_states([], layers=[-1])
        assert traces == []
        for _ in range(2):
            with pytest.raises(ValueError, match="gives only its last"):
                llm.hidden_states([], layers=[1])
    finally:
        signal.signal(signal.SIGINT, before)
    assert traces == [False, "Ctrl-C"]
