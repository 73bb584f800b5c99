"""Measures an engine on a workload, through the same loop as `generate`."""

import collections
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...engine.outputs.results import StepRecord
from ...engine.params import SamplingParams
from ...engine.request import Request, requests_of
from ...entrypoints.assembly import Engine
from .workloads import Job


def measure(engine: Engine, jobs: Sequence[Job], sampling: dict[str, Any]) -> dict[str, Any]:
    """Runs jobs that fit `max_model_len`, given in order of arrival. A figure that the run can't give is None."""
    core = engine.core
    before = engine.core.stats()
    params = [SamplingParams(**sampling, max_tokens=job.output_len, ignore_eos=True) for job in jobs]
    prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
    groups = engine.input_processor.process(prompts, params)
    requests = requests_of(groups)

    future = collections.deque(zip(jobs, requests, strict=True))
    reads: list[tuple[float, list[Request]]] = []
    tokens_due = 0
    host_seconds = 0.0
    start = time.perf_counter()
    with engine.core.logging_steps() as steps:
        while future or tokens_due:
            if not tokens_due:
                time.sleep(max(0.0, start + future[0][0].arrival_s - time.perf_counter()))
            while future and future[0][0].arrival_s <= time.perf_counter() - start:
                job, request = future.popleft()
                core.add([request])
                tokens_due += job.output_len
            # The thread's own clock stands still while it waits for the device.
            host_seconds -= time.thread_time()
            token_owners = core.step()
            host_seconds += time.thread_time()
            reads.append((time.perf_counter() - start, token_owners))
            tokens_due -= len(token_owners)
        core.outputs(groups)
        seconds = time.perf_counter() - start

    times = collections.defaultdict(list)
    for moment, token_owners in reads:
        for request in token_owners:
            times[request].append(moment)
    waits = [times[request][0] - job.arrival_s for job, request in zip(jobs, requests, strict=True)]
    gaps = np.concatenate([np.diff(moments) for moments in times.values()])
    num_input = sum(len(job.prompt) for job in jobs)
    num_output = sum(map(len, times.values()))
    after = core.stats()
    num_steps = after.num_steps - before.num_steps
    num_drafts = after.num_draft_tokens - before.num_draft_tokens
    num_accepted = after.num_accepted_tokens - before.num_accepted_tokens
    return {
        "num_requests": len(jobs),
        "num_input_tokens": num_input,
        "num_cached_tokens": after.num_cached_tokens - before.num_cached_tokens,
        "num_output_tokens": num_output,
        "num_steps": num_steps,
        "num_draft_tokens": num_drafts,
        "acceptance": num_accepted / num_drafts if num_drafts else None,
        "seconds": seconds,
        "output_tokens_per_s": num_output / seconds,
        "total_tokens_per_s": (num_input + num_output) / seconds,
        "first_token_ms_median": _percentile_ms(waits, 50),
        "first_token_ms_p99": _percentile_ms(waits, 99),
        "inter_token_ms_median": _percentile_ms(gaps, 50),
        "inter_token_ms_p99": _percentile_ms(gaps, 99),
        "padding_share": _padding_share(steps),
        "prefill_padding_share": _padding_share([step for step in steps if step.kind == "mixed"]),
        "host_ms_per_step": 1e3 * host_seconds / num_steps,
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
        "peak_device_bytes": (engine.runner.placement.device.memory_stats() or {}).get("peak_bytes_in_use"),
    }


def _percentile_ms(seconds: Any, rank: int) -> float | None:
    return 1e3 * float(np.percentile(seconds, rank)) if len(seconds) else None


def _padding_share(steps: Sequence[StepRecord]) -> float:
    return 1 - sum(step.num_actual_tokens for step in steps) / sum(step.num_input_tokens for step in steps)
