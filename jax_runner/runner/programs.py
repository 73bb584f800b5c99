"""The one list of an engine's programs, with the shapes that each takes.

Steps, warm-up, memory sizing, `inspect` and the cache on disk all read this list, and `CompiledPrograms` refuses to
compile a program that isn't on it. Nothing here traces a built-in model.
"""

from typing import Any

import jax

from ..engine.records import NO_RULES
from .forward import run_model
from .lora.heads import keep_rows
from .lora.stacks import load_adapter
from .plan import RunnerPlan
from .step.adapters import head_arguments
from .step.admission import admit_requests, blank_admissions
from .step.buckets import Bucket
from .step.model_outputs import AllHiddenStates, LastHiddenStates
from .step.pooling import pack_pooling, pool_rows
from .step.processor_tables import admit_rules, admit_token_counts, pack_masks, pack_rules
from .step.program import ProgramKey, jitted, lay_out, shapes_of
from .step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, sampler_keys, token_logprobs
from .step.state_snapshots import load_snapshot, pack_copy, save_snapshot


def all_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns every program that a step can launch, but for the model's variants that return inner layers' states.

    The order is the one to compile them in: the covering programs, then those that decoding needs, then the rest.
    """
    dispatcher = plan.dispatcher
    decode, mixed = ([one for one in dispatcher.buckets if one.kind == kind] for kind in ("decode", "mixed"))
    keys = [
        *covering_programs(plan),
        *(key for bucket in [*decode[-1:], *decode] for key in _programs_of_bucket(plan, bucket)),
        *(key for rows in dispatcher.sampler_rows for key in _programs_of_rows(plan, rows)),
        *(key for bucket in mixed for key in _programs_of_bucket(plan, bucket)),
        *plan.encoder_buckets,
    ]
    return list(dict.fromkeys(keys))


def covering_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the fewest programs that can take any batch between them. The first is the model's largest."""
    keys = [*_largest_programs(plan), ProgramKey(admit_requests)]
    if plan.config.generates:
        keys += [ProgramKey(admit_token_counts), ProgramKey(admit_rules)]
    if plan.limits.max_loras:
        keys.append(ProgramKey(load_adapter))
    if plan.limits.max_loras and plan.config.generates:
        keys.append(ProgramKey(keep_rows))
    if plan.limits.num_snapshots:
        keys += [ProgramKey(save_snapshot), ProgramKey(load_snapshot)]
    return keys


def sizing_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the programs that may need the most work space.

    A program's arrays grow with its rows, so these are the largest of each part of a step. Programs of one row are
    added, since XLA has other products for a vector, which may copy a weight to float32.
    """
    keys = _largest_programs(plan)
    for bucket in plan.dispatcher.buckets:
        if bucket.num_input_tokens == 1:
            keys += _programs_of_bucket(plan, bucket)
    if plan.config.generates and plan.dispatcher.sampler_rows[0] * plan.spec.decode_query_len == 1:
        keys.append(_programs_of_rows(plan, 1)[0])
    return list(dict.fromkeys(keys))


def first_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the programs that one short prompt needs."""
    dispatcher = plan.dispatcher
    smallest = {bucket.kind: bucket for bucket in reversed(dispatcher.buckets)}
    sampler = _programs_of_rows(plan, dispatcher.sampler_rows[0])[0]
    return [*map(model_program, smallest.values()), sampler, ProgramKey(admit_requests)]


def output_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the programs that pool, sample or score the model's states, by kind and then by size."""
    order = [pool_rows, sample_tokens, sample_with_processors, token_logprobs, prompt_logprobs]
    keys = [key for key in all_programs(plan) if key.program in order]
    return sorted(keys, key=lambda key: (order.index(key.program), key.static[::-1]))


def pooler_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the poolers from the smallest. A model that also generates only normalises, so it needs one size."""
    sizes = [] if plan.config.pooler is None else plan.dispatcher.sampler_rows
    return [ProgramKey(pool_rows, (rows,)) for rows in (sizes[-1:] if plan.config.generates else sizes)]


def model_program(bucket: Bucket, taps: tuple[int, ...] = ()) -> ProgramKey:
    """Returns a bucket's model program, or its variant that also returns the inputs of the layers in `taps`."""
    return ProgramKey(run_model, (bucket, taps) if taps else (bucket,))


def prompt_logprobs_program(bucket: Bucket) -> ProgramKey:
    return ProgramKey(prompt_logprobs, (bucket.num_scored_tokens,))


def arguments_of(plan: RunnerPlan, key: ProgramKey) -> tuple[Any, ...]:
    """Returns the shapes that a program takes on one device."""
    program = key.program
    size: Any = key.static[0] if key.static else None  # a bucket, or a number of rows
    vocab_size = plan.config.vocab_size
    head = head_arguments(plan.lora)
    if program is run_model:
        return plan.model_arguments(size)
    if program is sample_tokens:
        return plan.weights, plan.state, _last_hidden_states(plan), *head
    if program is sample_with_processors:
        return plan.weights, plan.state, _last_hidden_states(plan), plan.processor_tables, mask_shape(plan, size), *head
    if program is token_logprobs:
        num_samples = size * plan.spec.decode_query_len
        return jax.ShapeDtypeStruct((num_samples, vocab_size), "float32"), _integers(num_samples)
    if program is prompt_logprobs:
        states = AllHiddenStates(_rows_of(plan.hidden_state, size), _integers(size), None, _lora_indices(plan, size))
        return plan.weights, states, *head
    if program is pool_rows:
        return plan.weights, _last_hidden_states(plan), shapes_of(pack_pooling([], size)), *head
    if program is admit_requests:
        return plan.state, shapes_of(blank_admissions(plan.limits, plan.slot_fields))
    if program is admit_token_counts:
        return plan.processor_tables, shapes_of(blank_admissions(plan.limits, plan.slot_fields))
    if program is admit_rules:
        return plan.processor_tables, _integers(1), shapes_of(pack_rules(NO_RULES, vocab_size))
    if program is load_adapter:
        return plan.lora, _integers(1), plan.lora_layout.shapes(1)
    if program is keep_rows:
        return _integers(plan.limits.max_num_seqs), _integers(plan.limits.max_num_seqs)
    if program in (save_snapshot, load_snapshot):
        return plan.cache.states, plan.snapshots, shapes_of(pack_copy(None))
    if key in plan.encoder_buckets:
        return plan.weights, plan.cache, shapes_of(plan.encoder_buckets[key].pack([]))
    assert plan.proposer is not None, f"{key} is not one of this engine's programs"
    calls = (call for bucket in plan.dispatcher.buckets for call in plan.proposer.dummy_calls(bucket))
    upload = next(call.uploads[0] for call in calls if call.key == key)
    return plan.draft_weights, plan.cache, plan.state, shapes_of(upload)


def shapes_to_lower(plan: RunnerPlan, key: ProgramKey) -> tuple[Any, ...]:
    """Returns the shapes that a program takes on all the engine's devices together."""
    return lay_out(key.program, plan.spec, *arguments_of(plan, key))


def jitted_with_shapes(plan: RunnerPlan, key: ProgramKey) -> tuple[Any, ...]:
    """Returns the jitted function, followed by the shapes to lower it for."""
    return jitted(key.program, plan.spec, *key.static), *shapes_to_lower(plan, key)


def mask_shape(plan: RunnerPlan, rows: int) -> jax.ShapeDtypeStruct:
    return shapes_of(pack_masks({}, rows * plan.spec.decode_query_len, plan.config.vocab_size))


def _largest_programs(plan: RunnerPlan) -> list[ProgramKey]:
    """Returns the largest program of each part of a step, which can take the batches of all the smaller ones."""
    largest = {bucket.kind: bucket for bucket in plan.dispatcher.buckets}
    keys = _programs_of_bucket(plan, largest["mixed"])
    if plan.proposer is not None:
        keys.append(plan.proposer.dummy_calls(largest["decode"])[-1].key)
    keys += list(plan.encoder_buckets)[-1:]
    return keys + [key for key in _programs_of_rows(plan, plan.limits.max_num_seqs) if key.program is not sample_tokens]


def _programs_of_bucket(plan: RunnerPlan, bucket: Bucket) -> list[ProgramKey]:
    """Returns the model's program, the one that scores its prompts, and the proposer's."""
    keys = [model_program(bucket)]
    if bucket.kind == "mixed" and plan.config.generates:
        keys.append(prompt_logprobs_program(bucket))
    return keys + ([] if plan.proposer is None else [call.key for call in plan.proposer.dummy_calls(bucket)])


def _programs_of_rows(plan: RunnerPlan, rows: int) -> list[ProgramKey]:
    """Returns the samplers from the cheapest, the program that scores their tokens, and the pooler."""
    keys = [*sampler_keys(plan.spec, rows), ProgramKey(token_logprobs, (rows,))] if plan.config.generates else []
    return keys + [key for key in pooler_programs(plan) if key.static == (rows,)]


def _last_hidden_states(plan: RunnerPlan) -> LastHiddenStates:
    num_slots = plan.limits.max_num_seqs
    query_len = plan.spec.decode_query_len
    hidden = _rows_of(plan.model_state.last_hidden_shape(plan.hidden_state), num_slots * query_len)
    num_samples = _integers(num_slots) if query_len > 1 else None
    return LastHiddenStates(hidden, _integers(num_slots), num_samples, _lora_indices(plan, num_slots))


def _lora_indices(plan: RunnerPlan, rows: int) -> Any:
    return _integers(rows) if plan.limits.max_loras else None


def _rows_of(row: jax.ShapeDtypeStruct, rows: int) -> Any:
    return jax.ShapeDtypeStruct((rows, *row.shape), row.dtype)


def _integers(rows: int) -> Any:
    return jax.ShapeDtypeStruct((rows,), "int32")
