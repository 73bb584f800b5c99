"""Output processing: gives a step's results to its requests."""

import time

import numpy as np

from .outputs.prompt_outputs import PromptOutput
from .records import ABSENT, NON_FINITE, REJECTED, PoolingValues, SampledBatch
from .request import Request
from .scheduler.scheduler import Scheduler
from .scheduler.scheduler_output import ScheduledRequest
from .stats import StatsCollector

_NOT_FINITE = (
    "the model's {} are not finite: a weight is NaN or infinite, or a value overflowed, as some models' do in float16"
)


class OutputProcessor:
    def __init__(self, stats: StatsCollector, decode_query_len: int) -> None:
        self._stats = stats
        self._query_len = decode_query_len

    def process(
        self, scheduler: Scheduler, rows: list[ScheduledRequest], sampled: SampledBatch, token_owners: list[Request]
    ) -> list[Request]:
        """Reads one replica's results, and returns the requests that finished.

        Each new token's request is appended to `token_owners`.
        """
        token_ids = sampled.token_ids
        logprobs = sampled.logprobs
        routed_experts = sampled.routed_experts
        query_len = self._query_len
        retrying = scheduler.retrying
        parked = scheduler.parked
        finished: list[Request] = []
        now = time.monotonic()
        next_token = 0  # among those that the step computed
        for index, row in enumerate(rows):
            request = row.request
            num_step_tokens = row.num_tokens
            completion = request.completion
            first_sample = index * query_len
            num_kept = 1
            if query_len > 1 and row.prefill_start is None:
                outcome = token_ids[first_sample : first_sample + query_len]
                num_step_tokens, num_kept = self._count_drafts(scheduler, row, outcome)
            first_token = next_token
            next_token += num_step_tokens
            if row.sampler is not None:
                request.num_in_flight -= 1
            # A step that was launched before the host saw the end, or a fault, has one more row for it.
            if completion.finish_reason is not None or request.is_aborted or request in retrying or request in parked:
                continue

            if routed_experts is not None:
                _take_routed_experts(row, routed_experts[first_token:next_token], num_kept)
            fault = None
            if row.prefill_start is not None and (prompt_output := request.pending_prompt_output) is not None:
                fault = _find_fault(prompt_output, sampled, slice(first_token, next_token))
                if fault is None:
                    chunk = range(row.prefill_start, row.prefill_start + num_step_tokens)
                    prompt_output.take(sampled, first_token, chunk)
            is_ready = row.sampler is not None and fault is None
            if is_ready and request.pooling is not None:
                fault = _take_pooled(request, request.pooling, sampled, index)
            elif is_ready:
                for sample in range(first_sample, first_sample + num_kept):
                    if (token := token_ids[sample]) == NON_FINITE:
                        fault = "logits"
                        break
                    if request.is_streamed:  # first, so that an interrupt can't hide a token
                        request.notify()
                    completion.add(token, logprobs, sample)
                    request.metrics.count_token(now)
                    token_owners.append(request)
                    if completion.finish_reason is not None:
                        break
            if fault is not None:
                completion.drop_unused_routing()
                scheduler.reject_pages(request)
                if request not in retrying:
                    completion.fail(_NOT_FINITE.format(fault))
            if completion.finish_reason is not None:
                finished.append(request)
        return finished

    def _count_drafts(self, scheduler: Scheduler, row: ScheduledRequest, outcome: list[int]) -> tuple[int, int]:
        """Returns how many tokens a row with drafts computed, and how many it keeps. Both are 0 if it had no room."""
        num_step_tokens = len(outcome) - outcome.count(ABSENT)
        num_kept = num_step_tokens - outcome.count(REJECTED)
        scheduler.accept_drafts(row, max(num_kept - 1, 0))
        if not row.request.is_finished and num_kept:
            self._stats.num_draft_tokens += num_step_tokens - 1
            self._stats.num_accepted_tokens += num_kept - 1
            if num_step_tokens > 1:
                self._stats.draft_outcomes[num_kept - 1] += 1
        return num_step_tokens, num_kept


def _take_pooled(request: Request, pooling: PoolingValues, sampled: SampledBatch, row: int) -> str | None:
    """Ends a request with its pooled result. If that isn't finite, returns its name for the error instead."""
    assert sampled.pooled is not None
    values = sampled.pooled[row, : pooling.dimensions]
    if not np.isfinite(values).all():
        return "pooled states"
    request.completion.end_with(values.copy())  # a view would keep the whole step's
    return None


def _take_routed_experts(row: ScheduledRequest, choices: np.ndarray, num_kept: int) -> None:
    """Stores a row's [tokens, layers, top_k] choices. This must happen before its tokens are added."""
    request = row.request
    if (own := request.completion.routed_experts) is None:
        return
    if row.prefill_start is None:
        own.take(request.num_known_tokens - 1, choices[:num_kept])
    else:
        own.take(row.prefill_start, choices)


def _find_fault(prompt_output: PromptOutput, sampled: SampledBatch, tokens: slice) -> str | None:
    """Returns the name of what isn't finite among a chunk's prompt outputs, or None if all are finite."""
    if prompt_output.layers:
        is_finite = all(np.isfinite(sampled.hidden_states[layer][tokens]).all() for layer in prompt_output.layers)
        return None if is_finite else "hidden states"
    assert sampled.prompt_logprobs is not None
    return "logits" if np.isnan(sampled.prompt_logprobs.logprobs[tokens]).any() else None
