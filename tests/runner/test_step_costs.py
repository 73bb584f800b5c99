"""No program of a step does work that follows `max_model_len` or the size of the pool."""

import dataclasses
import itertools

import jax
import jax.extend
import jax.numpy as jnp
import pytest

from jax_runner.engine.records import ScheduledBatch
from jax_runner.runner.distributed.partitions import BY_REPLICA
from jax_runner.runner.forward import run_model
from jax_runner.runner.memory.work_space import total_bytes
from jax_runner.runner.programs import all_programs, arguments_of, covering_programs, jitted_with_shapes
from jax_runner.runner.spec_decode.ngram import TILE_LEN
from jax_runner.runner.step.program import ProgramKey, program
from jax_runner.runner.step.sampler import sampler_keys

SMALL, LARGE = 1 << 12, 1 << 17
# These pass a large array on, or change a few of its elements in place.
IN_PLACE = {"scatter", "scatter-add", "scatter-max", "reshape", "optimization_barrier"}
DRAFTS = {"num_speculative_tokens": 3}


def resized(plan, size):
    return dataclasses.replace(plan, limits=dataclasses.replace(plan.limits, num_blocks=size, max_model_len=size))


def values_computed(jaxpr):
    """By all its operations, with a loop's body counted once."""
    count = 0
    for equation in jaxpr.eqns:
        if inner := list(jax.extend.core.jaxprs_in_params(equation.params)):
            count += sum(map(values_computed, inner))
        elif equation.primitive.name not in IN_PLACE:
            # A gather reads only what it returns, and anything else reads all its operands.
            operands = [] if equation.primitive.name in ("gather", "dynamic_slice") else equation.invars
            count += sum(variable.aval.size for variable in (*operands, *equation.outvars))
    return count


def cost(plan, function, static, arrays):
    return values_computed(jax.make_jaxpr(function.bind(plan.spec, *static))(*arrays).jaxpr)


def programs_of_a_step(plan):
    """Those that a step of a few short requests may launch."""
    keys = [key for key in covering_programs(plan) if key.program.name not in ("run_model", "propose")]
    for num_decode_rows in (2, 1):
        query_lens = [plan.limits.decode_query_len] * 2
        batch = ScheduledBatch(
            slots=[0, 1], query_lens=query_lens, num_decode_rows=num_decode_rows, max_history_tokens=99
        )
        bucket = plan.dispatcher.dispatch_together([batch]).bucket
        keys.append(ProgramKey(run_model, (bucket,)))
        keys += [next(options).key for options in (plan.proposer.calls([batch], bucket) if plan.proposer else ())]
    keys.append(sampler_keys(plan.spec, plan.limits.max_num_seqs)[-2])
    return [(*key, arguments_of(plan, key)) for key in keys]


@pytest.mark.parametrize("drafts", [None, "ngram", "draft_model"])
def test_every_program_computes_the_same_at_any_size(make_llm, checkpoints, drafts):
    settings = {"ngram": {"method": "ngram", **DRAFTS}, "draft_model": {"model": checkpoints["llama"], **DRAFTS}}
    plan = make_llm(speculative_config=settings.get(drafts)).engine.runner.plan
    small, large = (
        [(one[0].name, cost(sized, *one)) for one in programs_of_a_step(sized)]
        for sized in (resized(plan, SMALL), resized(plan, LARGE))
    )
    assert large == small
    names = {name for name, _ in small}
    assert {"admit_requests", "admit_token_counts", "admit_rules"} < names
    assert {"run_model", "sample_tokens", "sample_with_processors", "token_logprobs", "prompt_logprobs"} < names
    assert ("propose" in names) == (drafts is not None)


@pytest.mark.parametrize("read", [lambda history: history[jnp.arange(2)], lambda history: history.max()])
def test_a_program_that_reads_whole_histories_would_be_seen(llm, read):
    @program(arrays={"state": BY_REPLICA}, returns=BY_REPLICA)
    def wasteful(spec, *, state):
        return read(state.token_ids)

    small, large = (resized(llm.engine.runner.plan, size) for size in (SMALL, LARGE))
    assert cost(large, wasteful, (), [large.state]) > 10 * cost(small, wasteful, (), [small.state])


def test_the_compiler_copies_neither_the_histories_nor_the_counts(make_llm):
    options = {"speculative_config": {"method": "ngram", **DRAFTS}, "max_num_seqs": 256, "token_buckets": [1024]}
    plan = resized(make_llm(**options).engine.runner.plan, LARGE)
    [calls] = plan.proposer.calls([ScheduledBatch(slots=[0], query_lens=[4], num_decode_rows=1)], None)
    for key in sampler_keys(plan.spec, 1)[-1], next(calls).key:
        function, *shapes = jitted_with_shapes(plan, key)
        sizes = function.lower(*shapes).compile().memory_analysis()
        assert sizes.temp_size_in_bytes < total_bytes(plan.processor_tables.token_stats)
        assert sizes.output_size_in_bytes - sizes.alias_size_in_bytes < total_bytes(plan.processor_tables.token_stats)


def test_a_lookup_has_a_tile_for_every_token_and_was_warmed_up(make_llm):
    plan = resized(make_llm(speculative_config={"method": "ngram", **DRAFTS}).engine.runner.plan, LARGE)
    warmed = all_programs(plan)
    for lengths in itertools.product([1, 128, 129, 1025, 4097, LARGE], repeat=4):
        batch = ScheduledBatch(slots=range(4), num_decode_rows=4, max_history_tokens=sum(lengths))
        [calls] = plan.proposer.calls([batch], None)
        key = next(calls).key
        needed = sum(-(-length // TILE_LEN) for length in lengths)
        assert key in warmed
        assert needed <= key.static[0] <= max(32, 4 * (needed + 4))


def test_donation_and_sharding_that_name_no_parameter_are_refused():
    def renamed(spec, *, request_state):
        return request_state

    with pytest.raises(TypeError, match=r"renamed takes \['request_state'\], but declares \['state'\]"):
        program(arrays={"state": BY_REPLICA}, returns=BY_REPLICA)(renamed)
    with pytest.raises(TypeError, match=r"donates \['state'\]"):
        program(arrays={"request_state": BY_REPLICA}, donate=["state"], returns=BY_REPLICA)(renamed)
