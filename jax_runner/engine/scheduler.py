"""Decides what each step computes. It counts tokens without knowing them, so it can run a step ahead of the device."""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from .adapter_slots import AdapterSlots
from .page_tables import Holding, PageTables
from .records import Admission, Limits, NewPage, Sampler, ScheduledBatch
from .request import Request

_MAX_OVERTAKES = 256  # of a request that waits for an adapter's slot


class Row(NamedTuple):
    """A request's part in a step."""

    request: Request
    slot: int
    num_tokens: int
    prefill_start: int | None  # the position of its first token; None if it is decoding
    sampler: Sampler | None  # None if it gets no token yet


class Step(NamedTuple):
    batch: ScheduledBatch
    rows: list[Row]


@dataclasses.dataclass(slots=True)
class Residence:
    """What a running request holds, from its admission until it ends or is sent back to wait."""

    decoding: Row  # the same in every step, and so made once
    holding: Holding
    prefill_len: int
    num_computed: int  # including steps that are still in flight, as if none of their drafts were accepted
    leaves_at: int  # the `num_computed` at which its last token is in flight, or it must turn long
    turns_long: bool  # which of those it is
    num_unsure: int = 0  # drafts in flight, for which pages are reserved


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        prefix_caching: bool,
        long_threshold: int | None,  # LongRoPE's; None for a model without it
        tokens_to_take: Callable[[int, int, int], int],  # a step's budget, by its decodes, prefill and tapped layers
    ) -> None:
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self._limits, self._prefix_caching, self._tokens_to_take = limits, prefix_caching, tokens_to_take
        self._longest_short = limits.max_model_len if long_threshold is None else long_threshold
        self.restart()

    def restart(self) -> None:
        """Forgets all requests, and all that the device holds."""
        self.tables = PageTables(self._limits, self._prefix_caching)
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that can drop any member at once
        self.running: dict[Request, Residence] = {}  # oldest first
        self._last: Step | None = None  # most steps decode the same rows as the one before
        self._prefilled: list[Request] = []  # in the last step
        self._num_overtakes = 0  # of the first that is waiting
        self._adapters = AdapterSlots(self._limits.num_adapter_slots)
        self._free_slots = list(reversed(range(self._limits.max_num_seqs)))

    def reset_prefix_cache(self) -> None:
        """Only while nothing is running."""
        self.tables = PageTables(self._limits, self._prefix_caching)

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until the step in flight is read."""
        self._vacate()
        for request in self._prefilled:
            if residence := self.running.get(request):
                self.tables.trim(residence.holding, residence.num_computed)
        self._prefilled = []
        rows: list[Row] = []
        new_pages: list[NewPage] = []
        admissions: list[Admission] = []
        budget, preemptions_before, span = self._budget(), self.num_preemptions, self._limits.decode_query_len

        # This runs for every token, so a plain decode makes no call and no object.
        for request, residence in list(self.running.items()):
            if budget == 0 or request not in self.running:
                break
            if residence.num_computed < residence.prefill_len:
                budget = self._prefill(request, budget, rows, new_pages)
                continue
            reach = residence.num_computed + residence.num_unsure + span
            if budget < span or (
                reach > residence.holding.capacity and not self._grow(request, residence, reach, new_pages)
            ):
                budget = 0
                break
            residence.num_computed += 1
            residence.num_unsure += span - 1
            request.num_in_flight += 1
            rows.append(residence.decoding)
            budget -= span

        # Admitting right after a preemption would only cause the next one.
        while budget and self.num_preemptions == preemptions_before and (admitted := self._admit()):
            request, admission = admitted
            admissions.append(admission)
            budget = self._prefill(request, budget, rows, new_pages)

        if not rows:
            return None
        if self._last is not None and rows == self._last.rows and not self._last.batch.has_prefill:
            self._last = Step(self._last.batch._replace(new_pages=new_pages), rows)
        else:
            self._last = Step(_describe(rows, admissions, new_pages), rows)
        return self._last

    def settle(self, row: Row, num_accepted: int) -> None:
        """Takes the outcome of a decoding row's drafts."""
        if (residence := self.running.get(row.request)) and residence.decoding is row:
            residence.num_unsure -= self._limits.num_drafts
            residence.num_computed = min(residence.num_computed + num_accepted, residence.leaves_at)

    def remove(self, request: Request) -> None:
        """Frees what a request that is over still holds."""
        if request in self.running:
            self._release(request)
        self.waiting.pop(request, None)
        request.page_keys = []

    def _vacate(self) -> None:
        """Takes out the requests whose last token is in flight, and those that must turn long."""
        leaving = [request for request, held in self.running.items() if held.num_computed >= held.leaves_at]
        for request in reversed(leaving):
            if self.running[request].turns_long:  # its cached keys have the short factors, so it is computed again
                self._requeue(request)
            else:
                self._release(request)

    def _budget(self) -> int:
        """Prefix hits and a full pool can make the step smaller than this expects, which costs only padding."""
        newest = next(reversed(self.running.values()), None)  # no other can be in the middle of its prefill
        on_offer = 0 if newest is None else max(0, newest.prefill_len - newest.num_computed)
        num_decodes = len(self.running) - (on_offer > 0)
        for request in itertools.islice(self.waiting, len(self._free_slots)):
            if on_offer >= self._limits.max_num_batched_tokens:
                break
            on_offer += request.num_known_tokens
        offering = [] if newest is None else [next(reversed(self.running))]
        offering += itertools.islice(self.waiting, len(self._free_slots))
        taps = {layer for request in offering if (readout := request.pending_readout) for layer in readout.layers}
        return self._tokens_to_take(num_decodes * self._limits.decode_query_len, on_offer, len(taps))

    def _grow(self, request: Request, residence: Residence, reach: int, new_pages: list[NewPage]) -> bool:
        """Adds pages up to `reach`, preempting the newest requests for them. False if that came to this one itself."""
        reach = min(reach, residence.leaves_at)
        self.tables.offer(request, residence.holding, residence.num_computed)
        self.tables.trim(residence.holding, residence.num_computed)
        while not self.tables.can_grow(residence.holding, reach):
            newest = next(reversed(self.running))
            self._requeue(newest)
            self.num_preemptions += 1
            if newest is request:
                return False
        self.tables.extend(residence.holding, residence.decoding.slot, reach, new_pages)
        return True

    def _admit(self) -> tuple[Request, Admission] | None:
        """Starts the first waiting request whose adapter has room, if there are a slot and pages for its prefill."""
        eligible = itertools.islice(self.waiting, 1 + _MAX_OVERTAKES - self._num_overtakes)
        request = next((one for one in eligible if self._adapters.has_room(one.adapter)), None)
        if request is None or request.num_in_flight or not self._free_slots:
            return None
        prefill_len = request.num_known_tokens
        # The last token is always computed, for its logits; and so is every token that is still to be read out.
        reusable = readout.num_known if (readout := request.pending_readout) else prefill_len - 1
        root = (b"long" if prefill_len > self._longest_short else b"short") + request.adapter_key
        if (admitted := self.tables.admit(request, prefill_len, reusable, root)) is None:
            return None

        (holding, num_computed), slot = admitted, self._free_slots.pop()
        self._num_overtakes = 0 if request is next(iter(self.waiting)) else self._num_overtakes + 1
        del self.waiting[request]
        leaves_at = len(request.prompt_ids) + request.completion.max_tokens - 1
        if turns_long := prefill_len <= self._longest_short < leaves_at:
            leaves_at = self._longest_short
        decoding = Row(request, slot, self._limits.decode_query_len, None, request.sampling.sampler)
        self.running[request] = Residence(decoding, holding, prefill_len, num_computed, leaves_at, turns_long)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_computed
            self.num_cached_tokens += num_computed
        pages, adapter = [list(table) for table in holding.tables], self._adapters.take(request.adapter)
        start = slot, request.token_ids(0, prefill_len), pages, num_computed, leaves_at
        return request, Admission(*start, *adapter, request.sampling, request.adjustments, request.rules)

    def _prefill(self, request: Request, budget: int, rows: list[Row], new_pages: list[NewPage]) -> int:
        """Adds as long a chunk as budget and pages allow. Returns the budget that is left for later requests."""
        residence = self.running[request]
        start, slot, holding = residence.num_computed, residence.decoding.slot, residence.holding
        residence.num_computed = end = min(residence.prefill_len, start + budget, self.tables.reach_of_chunk(holding))
        samples = end == residence.prefill_len
        if end > start:
            self.tables.extend(holding, slot, end, new_pages)
            # Each layer writes the whole step's keys before it reads any, so this very step may share these pages.
            self.tables.offer(request, holding, end)
            request.num_in_flight += samples
            rows.append(Row(request, slot, end - start, start, residence.decoding.sampler if samples else None))
            self._prefilled.append(request)
        return budget - (end - start) if samples and len(self._prefilled) != self._limits.max_num_prefills else 0

    def _requeue(self, request: Request) -> None:
        self._release(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

    def _release(self, request: Request) -> None:
        # A step in flight may still use the slot and pages, but the device finishes it before their next user's.
        residence, self._last = self.running.pop(request), None
        self.tables.offer(request, residence.holding, residence.num_computed)
        self.tables.release(residence.holding)
        self._adapters.release(request.adapter)
        self._free_slots.append(residence.decoding.slot)


def _describe(rows: list[Row], admissions: list[Admission], new_pages: list[NewPage]) -> ScheduledBatch:
    requests, slots, query_lens, _, samplers = zip(*rows, strict=True)
    prefilling = [row.request for row in rows if row.prefill_start is not None]
    readouts = [readout for request in prefilling if (readout := request.pending_readout)]
    num_sampled = len(rows) - (samplers[-1] is None)  # only the last row can be short of its prefill's end
    return ScheduledBatch(
        admissions=admissions,
        slots=slots,
        query_lens=query_lens,
        new_pages=new_pages,
        num_decode_rows=len(rows) - len(prefilling),
        num_sampled_rows=num_sampled,
        sampler=max(set(samplers[:num_sampled]), default=Sampler.GREEDY),
        is_adjusted=any(request.adjustments is not None for request in requests[:num_sampled]),
        is_constrained=any(request.completion.constraint is not None for request in requests[:num_sampled]),
        wants_logprobs=any(request.params.logprobs is not None for request in requests[:num_sampled]),
        wants_prompt_logprobs=any(not readout.layers for readout in readouts),
        hidden_layers=tuple(sorted({layer for readout in readouts for layer in readout.layers})),
    )
