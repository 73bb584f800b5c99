"""Compiles the programs that sample and score for an absent GPU, and counts what each costs."""

import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...runner.plan import RunnerPlan
from ...runner.programs import jitted_with_shapes, output_programs
from ...sampling.logprobs import gpu_rows_at_once
from .absent_gpu import compile_for
from .thunks import count_launches, read_dump

# The programs that a report doesn't call by their own names. A sampler's name ends with its kind.
_NAMES = {"pool_rows": "pooler", "sample_tokens": "", "sample_with_processors": "adjusted_"}
# The first array that XLA's own sort or CUB's returns.
_SORT = re.compile(r'= \(?\w+\[([\d,]+)\][^\n]*?(?: sort\(|custom_call_target="[^"]*(?i:sort))')


class SamplerProgram(NamedTuple):
    name: str
    rows: int  # requests; or for a prompt's logprobs, tokens
    jitted_with_shapes: tuple[Any, ...]


def sampler_programs(plan: RunnerPlan) -> list[SamplerProgram]:
    """Returns the programs that follow the model's, under their names in a report."""
    found = []
    for key in output_programs(plan):
        rows, *kind = key.static
        name = _NAMES.get(key.program.name, key.program.name) + "".join(one.name.lower() for one in kind)
        found.append(SamplerProgram(name, rows, jitted_with_shapes(plan, key)))
    return found


def report_on_samplers(gpu: str, plan: RunnerPlan, chosen: Sequence[SamplerProgram]) -> Iterator[dict[str, Any]]:
    """Yields a report for each program. They compile side by side, since there is no Mosaic output to capture."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda program: _report(gpu, plan, program), chosen)


def sorts_vocabulary(hlo: str, vocab_size: int, rows: int) -> bool:
    """Returns whether a sort takes as many values as all the rows' logits, in whatever shape."""
    return any(math.prod(map(int, shape.split(","))) >= rows * vocab_size for shape in _SORT.findall(hlo))


def _report(gpu: str, plan: RunnerPlan, program: SamplerProgram) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        compiled = compile_for(gpu, *program.jitted_with_shapes, xla_dump_to=folder)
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
