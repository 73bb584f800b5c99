"""Output processing: gives a step's results to its requests."""

from collections.abc import Sequence

from .records import ABSENT, SampledBatch
from .request import Request
from .scheduler.scheduler import Scheduler
from .scheduler.scheduler_output import ScheduledRequest
from .stats import StatsCollector


class OutputProcessor:
    def __init__(self, schedulers: Sequence[Scheduler], stats: StatsCollector, decode_query_len: int) -> None:
        self._schedulers = schedulers
        self._stats = stats
        self._query_len = decode_query_len

    def process(
        self, rows: list[ScheduledRequest], sampled: SampledBatch, token_owners: list[Request]
    ) -> list[Request]:
        """Returns the requests that have now finished. It adds each kept token's request to `token_owners`."""
        token_ids = sampled.token_ids
        logprobs = sampled.logprobs
        query_len = self._query_len
        finished: list[Request] = []
        first_token = 0  # among those that the step computed
        for index, row in enumerate(rows):
            request = row.request
            num_step_tokens = row.num_tokens
            prefill_start = row.prefill_start
            completion = request.completion
            first_sample = index * query_len
            num_kept = 1
            if query_len > 1 and prefill_start is None:
                num_step_tokens, num_kept = self._count_drafts(row, token_ids[first_sample : first_sample + query_len])
            # A step that was launched before the host saw the end has one more row for it.
            if completion.finish_reason is None and not request.is_aborted:
                if prefill_start is not None and request.prompt_output is not None:
                    chunk = range(prefill_start, prefill_start + num_step_tokens)
                    request.prompt_output.take(sampled, first_token, chunk)
                if row.sampler is not None:
                    request.num_in_flight -= 1
                    for sample in range(first_sample, first_sample + num_kept):
                        if request.is_streamed:  # first, so that an interrupt can't hide a token
                            request.notify()
                        completion.add(token_ids[sample], logprobs, sample)
                        token_owners.append(request)
                        if completion.finish_reason is not None:
                            finished.append(request)
                            break
            first_token += num_step_tokens
        return finished

    def _count_drafts(self, row: ScheduledRequest, outcome: list[int]) -> tuple[int, int]:
        """How many tokens a row with drafts computed, and how many it keeps. Both are 0 if it had no room left."""
        num_step_tokens = len(outcome) - outcome.count(ABSENT)
        num_kept = sum(token >= 0 for token in outcome)
        self._schedulers[row.request.replica].accept_drafts(row, max(num_kept - 1, 0))
        if not row.request.is_finished and num_kept:
            self._stats.num_draft_tokens += num_step_tokens - 1
            self._stats.num_accepted_tokens += num_kept - 1
        return num_step_tokens, num_kept
