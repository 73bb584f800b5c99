"""Decoders whose layers differ, and a kind of layer from outside the package, against a decoder in float64 NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from jax_runner.attention import AttentionConfig
from jax_runner.models import Family, ModelConfig, llama_sources
from jax_runner.models.decoder import Decoder
from jax_runner.models.layers.axes import axis
from jax_runner.models.layers.linear import Linear
from jax_runner.models.layers.mlp import MLPSpec
from jax_runner.models.layers.spec import ResidualSpec
from jax_runner.models.loading.slices import WeightMap
from jax_runner.models.loading.weights import abstract_model
from jax_runner.models.model import named_weights
from jax_runner.models.stacks import DecoderLayer, build_options
from jax_runner.runner.step.cache_groups import CacheGroups
from tests.docs.pages import code_blocks
from tests.support.helpers import TOLERANCE, assert_idle, generate, greedy

HIDDEN, VOCAB, WINDOW = 32, 50, 21
PROMPTS = [np.random.default_rng(length).integers(VOCAB, size=length).tolist() for length in (3, 45, 17, 60)]
# Pages of 2 x 8, 2 x 16 and 4 x 12 values a token, so that a cell of the pool holds 6, 3 or 2 layers.
NARROW = AttentionConfig(num_heads=4, num_kv_heads=2, head_dim=8, dtype="float32", sliding_window=WINDOW)
WIDE = AttentionConfig(num_heads=2, num_kv_heads=2, head_dim=16, dtype="float32")
MANY = AttentionConfig(num_heads=4, num_kv_heads=4, head_dim=12, dtype="float32")


def make_config(layers, mlp_sizes):
    feed_forwards = [size and MLPSpec(intermediate_size=size) for size in mlp_sizes]
    sizes = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "max_positions": 96}
    return ModelConfig(**sizes, dtype="float32", layers=layers, feed_forwards=feed_forwards)


UNEVEN = make_config([WIDE, WIDE, NARROW, NARROW, MANY, MANY, MANY], [48, 16, 16, 16, None, None, None])


def make_model(config):
    rng = np.random.default_rng(0)

    def draw(weight):
        is_norm = weight.shape[-1] == HIDDEN and weight.size <= len(config.layers) * HIDDEN
        return jax.device_put((is_norm + rng.normal(size=weight.shape) * weight.shape[-1] ** -0.5).astype("f"))

    return jax.tree.map(draw, nnx.eval_shape(lambda: Decoder(config)))


def numpy_logprobs(model, tokens):
    """[tokens, vocab]"""

    def norm(hidden, weight):
        return hidden / np.sqrt((hidden**2).mean(-1, keepdims=True) + 1e-6) * weight

    def attend(config, weights, inputs):
        qkv = (inputs @ weights["qkv"]["weight"].T).reshape(len(inputs), -1, config.head_dim)
        queries, keys, values = np.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)
        keys, values = (np.repeat(one, config.group_size, axis=1) for one in (keys, values))
        ages = np.subtract.outer(range(len(inputs)), range(len(inputs)))
        scores = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(config.head_dim))
        scores *= (ages >= 0) & (ages < (config.sliding_window or np.inf))
        attended = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), values)
        return attended.reshape(len(inputs), -1) @ weights["out"]["weight"].T

    def convolve(weights, inputs):
        gate, signal = np.split(inputs @ weights["in_proj"]["weight"].T, 2, axis=1)
        pairs = zip(signal.T, weights["kernel"].T, strict=True)
        mixed = np.array([np.convolve(channel, kernel[::-1])[: len(inputs)] for channel, kernel in pairs]).T
        return (gate * mixed) @ weights["out_proj"]["weight"].T

    state = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), nnx.to_pure_dict(nnx.state(model)))
    hidden = state["embedding"]["weight"][tokens]
    for layer, config in enumerate(model.config.layers):
        stack, index = model.config.stacks.place_of(layer)
        weights = jax.tree.map(lambda leaf, index=index: leaf[index], state["blocks"][stack])
        inputs = norm(hidden, weights["mixer_norm"]["weight"])
        hidden += (
            convolve(weights["conv"], inputs) if "conv" in weights else attend(config, weights["attention"], inputs)
        )
        if "mlp" in weights:
            gate, up = np.split(norm(hidden, weights["mlp_norm"]["weight"]) @ weights["mlp"]["up"]["weight"].T, 2, 1)
            hidden += (gate / (1 + np.exp(-gate)) * up) @ weights["mlp"]["down"]["weight"].T
    logits = norm(hidden, state["norm"]["weight"]) @ state["head"]["weight"].T
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_matches_numpy(llm, model):
    for prompt, output in zip(PROMPTS, generate(llm, PROMPTS, greedy(max_tokens=30, logprobs=0)), strict=True):
        expected = numpy_logprobs(model, prompt + output.token_ids)[len(prompt) - 1 : -1]
        found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        np.testing.assert_allclose(found, expected.max(axis=1), rtol=0, atol=TOLERANCE)
        assert output.token_ids == expected.argmax(axis=1).tolist()
    assert_idle(llm)


def require_devices(count):
    if jax.local_device_count() < count:
        pytest.skip(f"needs {count} devices")


@pytest.mark.parametrize(
    "extra", ["nothing", pytest.param("a mesh", marks=pytest.mark.slow), pytest.param("drafts", marks=pytest.mark.slow)]
)
def test_layers_may_differ_in_heads_and_in_their_mlps(make_llm, extra):
    model = make_model(UNEVEN)
    options = {}
    if extra == "a mesh":
        require_devices(2)
        options["tensor_parallel_size"] = 2
    if extra == "drafts":  # the table that it borrows has three layers in a cell
        draft = make_model(make_config([MANY] * 4, [16] * 4))
        options["speculative_config"] = {"model": draft, "num_speculative_tokens": 2}
    llm = make_llm(model, num_gpu_blocks_override=8, **options)
    assert_matches_numpy(llm, model)
    assert llm.stats().num_preemptions > 0


def test_no_two_layers_or_pages_overlap_in_the_pool():
    groups = CacheGroups.of(UNEVEN, 16, lambda config: config)
    assert groups.strides == {0: 3, 1: 6, 2: 2}
    num_pages = 2 * len(groups.table_groups)
    pool = np.zeros(groups.cache_shapes(num_pages, 1).pages["keys"].shape, int)
    for group, spec in groups.paged.items():
        view = pool.reshape(-1, *spec.parts[0].shape)
        for index in range(groups.sizes[group]):
            table, first_page = groups.locate(group, index, len(view))
            for page in (2 * table, 2 * table + 1):
                view[first_page + page * groups.table_strides[table]] += 1
    assert pool.max() == 1
    assert pool.sum() == 2 * 16 * sum(layer.num_kv_heads * layer.head_dim for layer in UNEVEN.layers)


def test_layers_that_differ_only_in_their_mlps_share_a_page_table():
    groups = CacheGroups.of(make_config([WIDE] * 5, [48, 16, 16, 16, 16]), 16, lambda config: config)
    assert (groups.depth, groups.windows) == (5, (None,))


def test_a_fused_weights_sources_take_each_layers_own_sizes():
    family = Family(architecture="Uneven", model_type="uneven", configure=None, sources=llama_sources)
    pieces = {piece.name: piece for piece in WeightMap(abstract_model(UNEVEN, None), family).slices}
    names = ["1.self_attn.k_proj", "3.self_attn.k_proj", "6.self_attn.v_proj", "0.mlp.up_proj", "1.mlp.up_proj"]
    found = [(piece.shape[0], piece.start[1]) for piece in (pieces[f"layers.{name}.weight"] for name in names)]
    assert found == [(32, 32), (16, 32), (48, 96), (48, 48), (16, 16)]


def test_a_draft_model_with_pages_of_two_shapes_is_refused(make_llm):
    model = make_model(UNEVEN)
    with pytest.raises(ValueError, match="draft model's layers must all have the same num_kv_heads and head_dim"):
        make_llm(model, speculative_config={"model": model, "num_speculative_tokens": 2})


def test_a_layer_takes_its_norms_and_its_residual_from_its_spec_alone():
    config = make_config([WIDE], [16])
    spec = dataclasses.replace(config.layer_specs[0], residual=ResidualSpec(output_norms=True, has_layer_scalar=True))
    plain, changed = (named_weights(DecoderLayer(one, build_options(config))) for one in (*config.layer_specs, spec))
    assert changed.keys() - plain.keys() == {"mixer_output_norm.weight", "mlp_output_norm.weight", "layer_scalar"}


def test_feed_forwards_must_match_the_layers():
    with pytest.raises(ValueError, match="feed_forwards has 1 entries for 7 layers"):
        dataclasses.replace(UNEVEN, feed_forwards=[None])


def test_the_manuals_new_kind_of_layer_runs_on_a_mesh(make_llm):
    require_devices(2)
    example = code_blocks("architecture.md", "python")[-1]
    exec(example, scope := {"__name__": __name__})
    conv = scope["ShortConvSpec"](channels=24, kernel_size=3, dtype="float32")
    model = make_model(make_config([conv, conv, WIDE], [16] * 3))
    assert_matches_numpy(make_llm(model, tensor_parallel_size=2), model)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRankSpec(MLPSpec):
    """Every device has the whole of its inner axis."""

    def build(self, options):
        mlp = super().build(options)
        rank = axis("rank", self.intermediate_size)
        mlp.up, mlp.down = Linear(options.hidden_axis, rank + rank, options), Linear(rank, options.hidden_axis, options)
        return mlp

    def shard(self, num_shards):
        return self


def test_a_product_over_an_axis_that_is_not_split_is_not_summed_over_the_mesh(make_llm):
    require_devices(2)
    config = dataclasses.replace(make_config([WIDE], [16]), feed_forwards=[LowRankSpec(intermediate_size=16)])
    model = make_model(config)
    assert_matches_numpy(make_llm(model, tensor_parallel_size=2), model)
