"""Counts what the engine has done, and keeps the step logs."""

import collections
import time
from collections.abc import Sequence
from typing import NamedTuple

from .outputs.results import Stats, StepRecord
from .records import Runner, ScheduledBatch, StepFuture
from .scheduler.scheduler import Scheduler


class EngineLoad(NamedTuple):
    stats: Stats
    num_running: int  # sequences
    num_waiting: int


class StatsCollector:
    def __init__(self, runner: Runner, schedulers: Sequence[Scheduler]) -> None:
        self._runner = runner
        self._schedulers = schedulers
        self.logs: list[list[StepRecord]] = []
        self.num_steps = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.draft_outcomes = collections.Counter[int]()  # rows with drafts, by the number accepted
        self._num_actual_tokens = 0
        self._num_input_tokens = 0
        self._num_logged_preemptions = [0] * len(schedulers)

    def count_step(self, batches: Sequence[ScheduledBatch], launched: StepFuture) -> None:
        self.num_steps += 1
        for replica, batch in enumerate(batches):
            num_tokens = sum(batch.query_lens)
            num_preemptions = self._schedulers[replica].num_preemptions
            self._num_actual_tokens += num_tokens
            self._num_input_tokens += launched.num_input_tokens
            for log in self.logs:
                record = StepRecord(
                    replica=replica,
                    time=time.perf_counter(),
                    kind="mixed" if any(one.has_prefill for one in batches) else "decode",
                    num_actual_tokens=num_tokens,
                    num_attn_tokens=launched.num_attn_tokens,
                    num_input_tokens=launched.num_input_tokens,
                    num_prefill_rows=len(batch.slots) - batch.num_decode_rows,
                    num_decode_rows=batch.num_decode_rows,
                    num_preemptions=num_preemptions - self._num_logged_preemptions[replica],
                )
                log.append(record)
            self._num_logged_preemptions[replica] = num_preemptions

    def load(self) -> EngineLoad:
        num_running = sum(len(one.running) for one in self._schedulers)
        num_waiting = sum(len(one.waiting) + len(one.parked) for one in self._schedulers)
        return EngineLoad(self.stats(), num_running, num_waiting)

    def stats(self) -> Stats:
        limits = self._runner.limits
        schedulers = self._schedulers
        return Stats(
            num_steps=self.num_steps,
            num_programs=self._runner.num_programs,
            num_preemptions=sum(one.num_preemptions for one in schedulers),
            num_actual_tokens=self._num_actual_tokens,
            num_input_tokens=self._num_input_tokens,
            num_cached_tokens=sum(one.num_cached_tokens for one in schedulers),
            num_blocks=limits.num_blocks * len(schedulers),
            num_free_blocks=sum(one.kv_cache.pool.num_free // max(1, len(limits.windows)) for one in schedulers),
            num_draft_tokens=self.num_draft_tokens,
            num_accepted_tokens=self.num_accepted_tokens,
        )
