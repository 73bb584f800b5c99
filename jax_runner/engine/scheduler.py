"""Decides what each step computes. It counts tokens without knowing them, so it can run a step ahead of the device."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .page_pool import PagePool, page_key
from .records import Admission, Limits, NewPage, Sampler, ScheduledBatch
from .request import Request


class Row(NamedTuple):
    """A request's part in a step."""

    request: Request
    positions: range
    samples: bool


class Step(NamedTuple):
    batch: ScheduledBatch
    rows: list[Row]


@dataclasses.dataclass(slots=True)
class Residence:
    """What a running request holds, from its admission until it ends or is sent back to wait."""

    slot: int
    pages: list[int]
    prefill_len: int
    num_computed: int  # including steps that are still in flight
    num_offered_pages: int  # how many of `pages` the prefix cache has been told of
    last_key: bytes  # the key of the last of those


class Scheduler:
    def __init__(self, limits: Limits, prefix_caching: bool, long_threshold: int | None) -> None:
        """`long_threshold` is LongRoPE's, or None for a model without it."""
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self._limits, self._prefix_caching = limits, prefix_caching
        self._longest_short = limits.max_model_len if long_threshold is None else long_threshold
        self.restart([])

    def restart(self, requests: Iterable[Request]) -> None:
        """Forgets all that the device holds. These requests wait to be computed again."""
        self.pool = PagePool(self._limits.num_pages)
        self.waiting = OrderedDict.fromkeys(requests)  # a queue that can drop any member at once
        self.running: dict[Request, Residence] = {}  # oldest first
        self._free_slots = list(reversed(range(self._limits.max_num_seqs)))
        for request in self.waiting:
            request.num_in_flight = 0

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until the step in flight is read."""
        self._vacate()
        rows: list[Row] = []
        new_pages: list[NewPage] = []
        admissions: list[Admission] = []
        budget, preemptions_before = self._limits.max_num_batched_tokens, self.num_preemptions

        for request, residence in list(self.running.items()):
            if budget == 0 or request not in self.running:
                break
            if residence.num_computed == len(residence.pages) * self._limits.page_size:
                if not self._grow(request):
                    break
                new_pages.append(NewPage(len(rows), len(residence.pages) - 1, residence.pages[-1]))
            rows.append(self._advance(request, residence, budget))
            budget -= len(rows[-1].positions)

        # Admitting right after a preemption would only cause the next one.
        while budget and self.num_preemptions == preemptions_before and (admitted := self._admit()):
            request, admission = admitted
            admissions.append(admission)
            rows.append(self._advance(request, self.running[request], budget))
            budget -= len(rows[-1].positions)

        return Step(self._describe(rows, admissions, new_pages), rows) if rows else None

    def remove(self, request: Request) -> None:
        """Frees what a request that is over still holds."""
        if request in self.running:
            self._release(request)
        self.waiting.pop(request, None)

    def _vacate(self) -> None:
        """Takes out the requests whose last token is in flight, and those that must turn long."""
        for request, residence in reversed(list(self.running.items())):
            if len(request.completion.token_ids) + request.num_in_flight >= request.completion.max_tokens:
                self._release(request)
            elif residence.prefill_len <= self._longest_short <= residence.num_computed:
                # All its cached keys were rotated by the short factors, so it is computed again.
                self._requeue(request)

    def _grow(self, request: Request) -> bool:
        """Finds one more page, preempting the newest requests for it. False if that came to this request itself."""
        while (pages := self.pool.take(1)) is None:
            newest = next(reversed(self.running))
            self._requeue(newest)
            self.num_preemptions += 1
            if newest is request:
                return False
        self.running[request].pages += pages
        return True

    def _admit(self) -> tuple[Request, Admission] | None:
        """Starts the first waiting request, if there is a slot and there are pages for its whole prefill."""
        request, page_size = next(iter(self.waiting), None), self._limits.page_size
        if request is None or request.num_in_flight or not self._free_slots:
            return None
        prefill_len = request.num_known_tokens
        # The last token is always computed, for its logits; and so is every token whose score is still wanted.
        reusable = prefill_len - 1
        if request.completion.needs_prompt_scores:
            reusable = len(request.completion.prompt_logprobs) - 1
        root = b"long" if prefill_len > self._longest_short else b"short"
        prefix = self.pool.find_prefix(self._page_keys(request, root, 0, reusable // page_size))
        pages = self.pool.take(-(-prefill_len // page_size) - len(prefix), prefix)
        if pages is None:
            return None

        num_computed, slot = len(prefix) * page_size, self._free_slots.pop()
        last_key = self.pool.key_of(prefix[-1]) if prefix else root
        del self.waiting[request]
        self.running[request] = Residence(slot, pages, prefill_len, num_computed, len(prefix), last_key)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_computed
            self.num_cached_tokens += num_computed
        return request, Admission(slot, request.token_ids(0, prefill_len), list(pages), num_computed, request.sampling)

    def _advance(self, request: Request, residence: Residence, budget: int) -> Row:
        start = residence.num_computed
        residence.num_computed += min(max(residence.prefill_len - start, 1), budget)
        samples = residence.num_computed >= residence.prefill_len
        request.num_in_flight += samples
        # Each layer writes the whole step's keys before it reads any, so this very step may share these pages.
        self._offer_pages(request, residence)
        return Row(request, range(start, residence.num_computed), samples)

    def _offer_pages(self, request: Request, residence: Residence) -> None:
        """Tells the prefix cache of the pages that are full, and whose tokens the host knows."""
        full = min(residence.num_computed, request.num_known_tokens) // self._limits.page_size
        if full > residence.num_offered_pages:
            for key in self._page_keys(request, residence.last_key, residence.num_offered_pages, full):
                self.pool.remember(residence.pages[residence.num_offered_pages], key)
                residence.num_offered_pages += 1
                residence.last_key = key

    def _page_keys(self, request: Request, key: bytes, first: int, stop: int) -> Iterator[bytes]:
        size = self._limits.page_size
        for index in range(first, stop if self._prefix_caching else 0):
            key = page_key(key, request.token_ids(index * size, (index + 1) * size))
            yield key

    def _requeue(self, request: Request) -> None:
        self._release(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

    def _release(self, request: Request) -> None:
        # A step in flight may still use the slot and pages, but the device finishes it before their next user's.
        residence = self.running.pop(request)
        self._offer_pages(request, residence)
        self.pool.release(residence.pages)
        self._free_slots.append(residence.slot)

    def _describe(self, rows: list[Row], admissions: list[Admission], new_pages: list[NewPage]) -> ScheduledBatch:
        prefilling = [row.request for row in rows if row.positions.start < self.running[row.request].prefill_len]
        sampled = [row.request for row in rows if row.samples]
        return ScheduledBatch(
            admissions=admissions,
            slots=[self.running[row.request].slot for row in rows],
            query_lens=[len(row.positions) for row in rows],
            new_pages=new_pages,
            has_prefill=bool(prefilling),
            num_sampled_rows=next((len(rows) - back for back, row in enumerate(reversed(rows)) if row.samples), 0),
            sampler=max((request.sampling.sampler for request in sampled), default=Sampler.GREEDY),
            wants_logprobs=any(request.params.logprobs is not None for request in sampled),
            wants_prompt_logprobs=any(request.completion.needs_prompt_scores for request in prefilling),
        )
