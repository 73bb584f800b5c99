"""Every backend of the grouped product passes one suite, against float64."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_runner.attention.kernels.backends import compute_capability
from jax_runner.models.matmul import MATMUL, ExpertShape, MatmulBackend, apply_experts
from jax_runner.models.matmul.layers import is_fusable
from jax_runner.models.matmul.reference import dense_experts
from jax_runner.models.matmul.samples import FIRST_EXPERT, ExpertSample, mismatch, swiglu
from jax_runner.models.matmul.suite import EXPERT_CASES
from jax_runner.runner.device.cpu_options import fused_sums
from tests.models.matmul.activations import GATES
from tests.support.helpers import mostly_slow, pairwise

XLA_VARIANTS = {"xla in tiles": MatmulBackend(gpu="t4"), "differentiable": MatmulBackend(differentiable=True)}
NAMES = ["hopper", "portable", "xla", *XLA_VARIANTS]
ODD = ExpertSample(ExpertShape(5, 24, 10, "float32"), 13, 2, num_padded=2, routing="skewed", has_bias=True)


@pytest.fixture
def backend_for(device):
    def get(name, sample):
        if name in XLA_VARIANTS:
            return XLA_VARIANTS[name]
        if reason := MATMUL.unsupported_reason(sample.shape, name, compute_capability(device)):
            pytest.skip(f"{name} {reason}")
        return MATMUL.first_choice(sample.shape, name, compute_capability(device))

    return get


def assert_right(found, sample, *activation):
    assert mismatch(np.asarray(found, np.float64), dense_experts(sample, *activation), sample.shape.dtype) is None


QUICK = [("hopper", "decode"), ("portable", "decode"), ("xla", "low tiles"), ("xla in tiles", "decode")]


@pytest.mark.oldest
@pytest.mark.parametrize(("name", "case"), pairwise(NAMES, EXPERT_CASES, QUICK))
def test_matches_float64(backend_for, name, case):
    sample = EXPERT_CASES[case]
    assert_right(sample.run(backend_for(name, sample)), sample)


def test_the_suite_has_its_hard_cases():
    inputs, expert_ids, routing_weights, weights = EXPERT_CASES["prefill"].arrays
    is_padding = (expert_ids < 0).all(axis=1)
    assert (expert_ids == 0).any(axis=1)[~is_padding].all()
    assert np.isnan(weights.up[[0, -1]]).all()
    assert is_padding.any()
    assert np.isnan(inputs[is_padding]).all()
    assert np.isnan(routing_weights[is_padding]).all()


@pytest.mark.parametrize(("name", "case"), pairwise(NAMES, ["decode", "low tiles"], QUICK[2:]))
def test_a_tokens_nan_reaches_no_other(backend_for, name, case):
    sample = dataclasses.replace(EXPERT_CASES[case])
    backend = backend_for(name, sample)
    clean = sample.run(backend)
    sample.arrays.inputs[1, 3] = np.nan
    found = sample.run(backend)
    assert np.isnan(found[1]).all()
    np.testing.assert_array_equal(np.delete(found, 1, axis=0), np.delete(clean, 1, axis=0))


@pytest.mark.parametrize(("name", "case"), pairwise(NAMES, ["decode", "low tiles"], QUICK[2:]))
def test_an_expert_that_a_token_names_twice_counts_twice(backend_for, name, case):
    sample = dataclasses.replace(EXPERT_CASES[case])
    sample.arrays.expert_ids[:3] = 0
    assert_right(sample.run(backend_for(name, sample)), sample)


@pytest.mark.parametrize(("name", "gate"), pairwise(NAMES[:3], GATES, []))
def test_other_activations(backend_for, name, gate):
    sample = EXPERT_CASES["decode"]
    assert_right(sample.run(backend_for(name, sample), GATES[gate].function), sample, GATES[gate].reference)


def test_the_published_models_activations_are_fused():
    assert is_fusable(swiglu)
    assert [name for name, gate in GATES.items() if not is_fusable(gate.function)] == ["exact gelu"]


@pytest.mark.parametrize("name", mostly_slow(NAMES, ["xla"]))
def test_a_scan_reads_each_layer_at_its_offset(backend_for, name):
    layers = [dataclasses.replace(EXPERT_CASES["decode"], seed=seed) for seed in range(2)]
    backend = backend_for(name, layers[0])
    *batches, weights = zip(*(layer.arrays for layer in layers), strict=True)
    stack = jax.tree.map(lambda *parts: jnp.concatenate(parts), *weights)
    offsets = FIRST_EXPERT + len(weights[0].up) * jnp.arange(2)

    def run_layer(_, arguments):
        *batch, offset = arguments
        return None, apply_experts(backend, *batch, stack, swiglu, offset)

    _, outputs = lax.scan(run_layer, None, (*map(np.stack, batches), offsets))
    for found, layer in zip(outputs, layers, strict=True):
        assert_right(found, layer)


@pytest.mark.parametrize("name", mostly_slow(NAMES[1:], ["portable", "xla"]))  # Hopper's interpreter fails on a mesh
def test_devices_can_share_the_experts(backend_for, name):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    sample = EXPERT_CASES["another device's experts"]
    backend = backend_for(name, sample)
    *batch, weights = sample.arrays
    share = weights.num_experts // 2
    weights = dataclasses.replace(jax.tree.map(lambda stack: stack[FIRST_EXPERT:], weights), num_experts=share)

    def run_share(inputs, expert_ids, routing_weights, weights):
        own_ids = expert_ids - lax.axis_index("experts") * share
        return lax.psum(apply_experts(backend, inputs, own_ids, routing_weights, weights, swiglu), "experts")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("experts",))
    specs = jax.P(), jax.P(), jax.P(), jax.P("experts")
    run = jax.shard_map(run_share, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    assert_right(jax.jit(run)(*batch, weights), sample)


@pytest.mark.parametrize("name", mostly_slow(NAMES[2:], ["differentiable"]))
def test_xla_takes_any_size_in_float32(backend_for, name):
    assert_right(ODD.run(backend_for(name, ODD)), ODD)


def test_gradients_match_differences_of_the_reference():
    """Along one random direction for each argument. The NaN of padding and of idle experts reaches none of them."""
    rng = np.random.default_rng(0)
    inputs, expert_ids, routing_weights, weights = ODD.arrays
    cotangent = rng.normal(size=inputs.shape)

    def loss(inputs, routing_weights, weights):
        backend = MatmulBackend(differentiable=True)
        outputs = apply_experts(backend, inputs, expert_ids, routing_weights, weights, swiglu, FIRST_EXPERT)
        return (outputs * cotangent).sum()

    def loss_after(index, change):
        leaves, structure = jax.tree.flatten((inputs, routing_weights, weights))
        leaves[index] = leaves[index] + change
        moved = dataclasses.replace(ODD)
        moved_inputs, *rest = structure.unflatten(leaves)
        vars(moved)["arrays"] = moved_inputs, expert_ids, *rest
        return (dense_experts(moved) * cotangent).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(inputs, routing_weights, weights)
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        direction = rng.normal(size=gradient.shape)
        slope = (loss_after(index, 1e-6 * direction) - loss_after(index, -1e-6 * direction)) / 2e-6
        assert (np.asarray(gradient) * direction).sum() == pytest.approx(slope, rel=1e-4)


def test_on_a_cpu_one_token_copies_no_expert(device):
    if device.platform != "cpu":
        pytest.skip("is about the CPU's compiler")
    arrays = ExpertSample(ExpertShape(16, 256, 128), 1, 4).arrays
    run = jax.jit(functools.partial(apply_experts, MatmulBackend(), activation=swiglu))
    compiled = run.lower(*arrays, first_expert=FIRST_EXPERT).compile(fused_sums())
    assert compiled.memory_analysis().temp_size_in_bytes < math.prod(arrays.weights.down.shape[1:])
