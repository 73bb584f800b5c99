"""Compiles the programs that sample and score for an absent GPU, and counts what each costs."""

import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..engine.records import SamplerKind
from ..runner.memory.work_space import mask_shape
from ..runner.plan import RunnerPlan
from ..runner.step.forward import AllHiddenStates, LastHiddenStates
from ..runner.step.pooling import pack_pooling, pool_rows
from ..runner.step.program import Program, jitted, lay_out
from ..runner.step.sampler import prompt_logprobs, sample_tokens, sample_with_processors, token_logprobs
from ..sampling.logprobs import gpu_rows_at_once
from .absent_gpu import compile_for
from .thunks import count_launches, read_dump

_MIDDLE_ROWS = 32
# The first array that XLA's own sort or CUB's returns.
_SORT = re.compile(r'= \(?\w+\[([\d,]+)\][^\n]*?(?: sort\(|custom_call_target="[^"]*(?i:sort))')


class SamplerProgram(NamedTuple):
    name: str
    rows: int  # requests; or for a prompt's logprobs, the tokens of a mixed bucket
    function: Program
    static: tuple[Any, ...]
    arguments: tuple[Any, ...]  # the shapes on one device


def sampler_programs(plan: RunnerPlan) -> list[SamplerProgram]:
    """Each at the fewest rows, at 32 or the next size, and at the most."""
    found = [program for rows in _three_of(plan.dispatcher.sampler_rows) for program in programs_for_rows(plan, rows)]
    mixed = {bucket.num_input_tokens: bucket for bucket in plan.dispatcher.buckets if bucket.kind == "mixed"}
    for tokens in _three_of(list(mixed)) if plan.config.generates else ():
        states = AllHiddenStates(_hidden_states(plan, tokens), _integers(tokens))
        arguments = plan.weights, states
        found.append(SamplerProgram("prompt_logprobs", tokens, prompt_logprobs, (mixed[tokens],), arguments))
    return found


def programs_for_rows(plan: RunnerPlan, rows: int) -> Iterator[SamplerProgram]:
    query_len = plan.spec.decode_query_len
    num_slots = plan.limits.max_num_seqs
    counts = _integers(num_slots) if query_len > 1 else None
    last = LastHiddenStates(_hidden_states(plan, num_slots * query_len), _integers(num_slots), counts)
    if plan.config.pooler is not None:
        upload = jax.eval_shape(lambda: pack_pooling([], rows))
        yield SamplerProgram("pooler", rows, pool_rows, (rows,), (plan.weights, last, upload))
    if not plan.config.generates:
        return
    plain = plan.weights, plan.state, last
    with_tables = *plain, plan.processor_tables, mask_shape(plan, rows)
    for sampler in SamplerKind:
        name = sampler.name.lower()
        yield SamplerProgram(name, rows, sample_tokens, (rows, sampler), plain)
        yield SamplerProgram(f"adjusted_{name}", rows, sample_with_processors, (rows, sampler), with_tables)
    logits = jax.ShapeDtypeStruct((rows * query_len, plan.config.vocab_size), "float32")
    yield SamplerProgram("token_logprobs", rows, token_logprobs, (rows,), (logits, _integers(rows * query_len)))


def report_on_samplers(gpu: str, plan: RunnerPlan, chosen: Sequence[SamplerProgram]) -> Iterator[dict[str, Any]]:
    """Several compile at once: they have no Pallas kernel, whose compiler prints its report for the whole process."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda program: _report(gpu, plan, program), chosen)


def sorts_vocabulary(hlo: str, vocab_size: int, rows: int) -> bool:
    """True if a sort takes as many values as all the rows' logits, in whatever shape."""
    return any(math.prod(map(int, shape.split(","))) >= rows * vocab_size for shape in _SORT.findall(hlo))


def _report(gpu: str, plan: RunnerPlan, program: SamplerProgram) -> dict[str, Any]:
    arguments = lay_out(program.function, plan.spec, *program.arguments)
    function = jitted(program.function, plan.spec, *program.static)
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_for(gpu, function, *arguments, xla_dump_to=folder)
        thunks = read_dump(Path(folder))
    hlo = compiled.as_text()
    launches = count_launches(thunks, hlo)
    rows_at_once = min(program.rows, gpu_rows_at_once(plan.config.vocab_size, plan.weights))
    return {
        "name": program.name,
        "rows": program.rows,
        "temp_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "executed_launches": launches.executed,
        "launches_outside_command_buffers": launches.outside_command_buffers,
        "sorts_vocabulary": sorts_vocabulary(hlo, plan.config.vocab_size, rows_at_once),
    }


def _three_of(ladder: Sequence[int]) -> list[int]:
    middle = next((rows for rows in ladder if rows >= _MIDDLE_ROWS), ladder[-1])
    return sorted({ladder[0], middle, ladder[-1]})


def _hidden_states(plan: RunnerPlan, rows: int) -> Any:
    return jax.ShapeDtypeStruct((rows, plan.config.hidden_size), plan.config.dtype)


def _integers(rows: int) -> Any:
    return jax.ShapeDtypeStruct((rows,), "int32")
