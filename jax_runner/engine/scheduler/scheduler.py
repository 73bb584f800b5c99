"""Decides what each step computes. It counts tokens without knowing them, so it can run a step ahead of the device."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

from ..records import Admission, Limits, NewPage
from ..request import Request
from .kv_cache_manager import BlockTables, KVCacheManager
from .lora_manager import LoRAManager
from .prefix_hashing import PrefixHasher
from .request_queue import RequestQueue
from .scheduler_output import ScheduledRequest, SchedulerOutput, make_batch
from .snapshot_manager import SnapshotManager

_MAX_SKIPS = 256  # how many later requests may go before one that waits for room for its adapter, or for a snapshot


@dataclasses.dataclass(slots=True)
class RunningRequest:
    """What a request holds from its admission until it finishes or is preempted."""

    decode_row: ScheduledRequest  # the same in every step, and so made once
    blocks: BlockTables
    prefill_len: int  # the prompt, and any output that is replayed after a preemption
    num_computed: int  # including steps that are still in flight, as if none of their drafts were accepted
    max_computed: int  # prompt plus max_tokens less one, or LongRoPE's threshold if that comes first
    needs_long_rope: bool  # the threshold comes first, so there it will be computed again with the long factors
    num_inflight_drafts: int = 0  # pages are reserved for them

    @property
    def slot(self) -> int:
        return self.decode_row.slot


class Scheduler:
    """One replica's queue and running requests. A step takes decodes, then unfinished prefills, then new requests."""

    def __init__(
        self,
        limits: Limits,
        prefix_caching: bool,
        long_threshold: int | None,  # LongRoPE's; None for a model without it
        token_budget: Callable[[int, int, int], int],  # see Dispatcher.token_budget
    ) -> None:
        self.num_preemptions = 0
        self.num_cached_tokens = 0
        self.hasher = PrefixHasher(
            page_size=limits.page_size,
            prefix_caching=prefix_caching,
            can_resume=limits.can_resume,
            long_threshold=limits.max_model_len if long_threshold is None else long_threshold,
        )
        self._limits = limits
        self._token_budget = token_budget
        self.restart()

    def restart(self) -> None:
        """Forgets all requests, and all that the device holds."""
        self.reset_prefix_cache()
        self.waiting = RequestQueue()
        self.running: dict[Request, RunningRequest] = {}  # by priority, then oldest first
        self.retrying: set[Request] = set()  # waiting to start again without the prefix cache; see `reject_pages`
        self.parked: set[Request] = set()  # neither running nor waiting; see `park`
        self.is_full = False  # the last step left a request waiting for a slot or for pages
        self._with_prefix_hits: set[Request] = set()  # at their last admission
        self._last_output: SchedulerOutput | None = None  # most steps decode the same rows as the one before
        self._prefilling: dict[Request, None] = {}  # running, and short of their prefill's end; oldest first
        self._prefilled: list[Request] = []  # in the last step
        self._num_skips = 0  # requests that went before the first that is waiting
        self._loras = LoRAManager(self._limits.max_loras)
        self._free_slots = list(reversed(range(self._limits.max_num_seqs)))

    def reset_prefix_cache(self) -> None:
        """Forgets all cached prefixes. No request may be running."""
        self.snapshots = SnapshotManager(self._limits, self.hasher) if self._limits.num_snapshots else None
        snapshot_pool = None if self.snapshots is None else self.snapshots.pool
        self.kv_cache = KVCacheManager(self._limits, self.hasher, snapshot_pool)

    def add(self, request: Request) -> None:
        request.metrics.queued_ts = request.metrics.queued_ts or time.monotonic()
        self.waiting.add(request)

    def schedule(self) -> SchedulerOutput | None:
        """Returns the next step, or None if nothing can run until the step in flight is read."""
        self._free_after_last_step()
        if self.snapshots is not None:
            self.snapshots.look_ahead(itertools.islice(self.waiting, 1 + _MAX_SKIPS))
            for request, running in self.running.items():
                self.snapshots.advance(request, running.num_computed)
        rows: list[ScheduledRequest] = []
        new_pages: list[NewPage] = []
        admissions: list[Admission] = []
        budget = self._budget()
        preemptions_before = self.num_preemptions
        query_len = self._limits.decode_query_len
        history_tokens = 0

        # Decodes come first. This runs for every token, so a plain decode makes no call and no object.
        for request, running in list(self.running.items()):
            if budget == 0 or request not in self.running:
                break
            if running.num_computed < running.prefill_len or request.awaits_mask:
                continue
            length = running.num_computed + running.num_inflight_drafts + query_len
            needs_pages = length > running.blocks.capacity
            if budget < query_len or (needs_pages and not self._append_pages(request, length, new_pages)):
                budget = 0
                break
            running.num_computed += 1
            running.num_inflight_drafts += query_len - 1
            request.num_in_flight += 1
            rows.append(running.decode_row)
            history_tokens += length
            budget -= query_len

        for request in list(self._prefilling):
            if budget and not request.awaits_mask:
                budget = self._schedule_prefill(request, budget, rows, new_pages)

        # Then waiting requests. Admitting right after a preemption would only cause the next one.
        encodes_left = self._limits.max_num_encodes
        self.is_full = bool(self.waiting) and not self._free_slots
        while budget and self.num_preemptions == preemptions_before:
            if (admitted := self._admit(budget, may_encode=encodes_left > 0)) is None:
                break
            request, admission = admitted
            admissions.append(admission)
            encodes_left -= admission.input_to_encode is not None
            budget = self._schedule_prefill(request, budget, rows, new_pages)

        if not rows:
            return None
        last = self._last_output
        if last is not None and rows == last.rows and not last.batch.has_prefill:
            batch = last.batch._replace(new_pages=new_pages)
        else:
            batch = make_batch(rows, admissions, new_pages)
        if self._limits.num_drafts:
            batch = batch._replace(max_history_tokens=history_tokens)
        if self.snapshots is not None:
            saves, loads = self.snapshots.take_copies()
            batch = batch._replace(snapshot_saves=saves, snapshot_loads=loads)
        self._last_output = SchedulerOutput(batch, rows)
        return self._last_output

    def accept_drafts(self, row: ScheduledRequest, num_accepted: int) -> None:
        """Takes the outcome of a decoding row's drafts, unless its request was preempted since."""
        if (running := self.running.get(row.request)) and running.decode_row is row:
            running.num_inflight_drafts -= self._limits.num_drafts
            running.num_computed = min(running.num_computed + num_accepted, running.max_computed)

    def remove(self, request: Request) -> None:
        """Frees what a finished request still holds."""
        if request in self.running:
            self._free(request)
        self.waiting.discard(request)
        self.retrying.discard(request)
        self.parked.discard(request)
        self._with_prefix_hits.discard(request)
        if self.snapshots is not None:
            self.snapshots.remove(request)
        request.page_hashes = []

    def park(self, request: Request) -> None:
        """Takes a running request's slot and pages until `unpark`. Its row in a step in flight counts for nothing."""
        self._free(request)
        self.parked.add(request)

    def unpark(self, request: Request, first: bool) -> None:
        """Queues a parked request, to be computed again."""
        self.parked.remove(request)
        self.waiting.add(request, first)

    def waiting_for_adapters(self) -> Iterator[Request]:
        """Yields the requests near the queue's front whose adapter has no room on the device."""
        return (one for one in itertools.islice(self.waiting, 1 + _MAX_SKIPS) if not self._loras.has_room(one.adapter))

    def reject_pages(self, request: Request) -> None:
        """Takes the pages and snapshots of a request whose numbers aren't finite out of the prefix cache.

        Zero times NaN is NaN, so one bad token also spoils the pages before it in its step. A request that found
        pages in the cache may thus be blameless, and starts again without them.
        """
        if request in self.running:
            self._free(request)
        self.kv_cache.uncache(request)
        if self.snapshots is not None:
            self.snapshots.uncache(request)
        if request in self._with_prefix_hits:
            self.retrying.add(request)
            self.waiting.add(request, first=True)

    def _free_after_last_step(self) -> None:
        """Frees the requests that the last step took to `max_computed`, and the pages that its chunks left behind."""
        done = [request for request, running in self.running.items() if running.num_computed >= running.max_computed]
        for request in reversed(done):
            if self.running[request].needs_long_rope:
                self._preempt(request)
            else:
                self._free(request)
        for request in self._prefilled:
            if running := self.running.get(request):
                self.kv_cache.free_outside_window(running.blocks, running.num_computed)
        self._prefilled = []

    def _budget(self) -> int:
        """Returns the step's token budget. Prefix hits and a full pool may leave some of it as padding."""
        prefilling = list(self._prefilling)
        num_decodes = len(self.running) - len(prefilling)
        num_prefill_tokens = 0
        for request in prefilling:
            running = self.running[request]
            num_prefill_tokens += running.prefill_len - running.num_computed
        for request in itertools.islice(self.waiting, len(self._free_slots)):
            num_prefill_tokens += request.num_known_tokens
            prefilling.append(request)
        prompt_outputs = [output for request in prefilling if (output := request.pending_prompt_output)]
        hidden_layers = {layer for output in prompt_outputs for layer in output.layers}
        budget = self._token_budget(num_decodes * self._limits.decode_query_len, num_prefill_tokens, len(hidden_layers))
        if self._limits.is_bidirectional and prefilling:
            return max(budget, prefilling[0].num_known_tokens)
        return budget

    def _append_pages(self, request: Request, length: int, new_pages: list[NewPage]) -> bool:
        """Adds pages up to `length`, preempting the last in `running` for them. Returns False if that was this one."""
        running = self.running[request]
        length = min(length, running.max_computed)
        self.kv_cache.cache_full_blocks(request, running.blocks, running.num_computed)
        self.kv_cache.free_outside_window(running.blocks, running.num_computed)
        while not self.kv_cache.can_append(running.blocks, length):
            last = next(reversed(self.running))
            self._preempt(last)
            self.num_preemptions += 1
            last.metrics.num_preemptions += 1
            if last is request:
                return False
        new_pages += self.kv_cache.append(running.blocks, running.slot, length)
        return True

    def _admit(self, budget: int, may_encode: bool) -> tuple[Request, Admission] | None:
        """Starts the first waiting request that is ready, if there are a slot and pages for its prefill."""
        if not self.waiting or not self._free_slots:
            return None
        eligible = itertools.islice(self.waiting, 1 + _MAX_SKIPS - self._num_skips)
        request = next((request for request in eligible if self._is_ready(request, budget)), None)
        if request is None or request.num_in_flight:
            return None
        prefill_len = request.num_known_tokens
        max_cached_tokens = 0 if request in self.retrying else request.max_cached_tokens
        if (blocks := self.kv_cache.allocate_prefill(request, max_cached_tokens, may_encode)) is None:
            self.is_full = True
            return None

        self._num_skips = 0 if request is next(iter(self.waiting)) else self._num_skips + 1
        self.waiting.discard(request)
        slot = self._free_slots.pop()
        num_computed = blocks.num_cached_blocks * self._limits.page_size
        self.retrying.discard(request)
        self._with_prefix_hits.discard(request)
        if num_computed:
            self._with_prefix_hits.add(request)
        max_computed = len(request.prompt_ids) + request.completion.max_tokens - 1
        if needs_long_rope := prefill_len <= self.hasher.long_threshold < max_computed:
            max_computed = self.hasher.long_threshold
        is_in_order = not self.running or next(reversed(self.running)).priority <= request.priority
        self.running[request] = RunningRequest(
            decode_row=ScheduledRequest(request, slot, self._limits.decode_query_len, None, request.sampling.sampler),
            blocks=blocks,
            prefill_len=prefill_len,
            num_computed=num_computed,
            max_computed=max_computed,
            needs_long_rope=needs_long_rope,
        )
        if not is_in_order:  # decodes go in this order, so the last, which is preempted first, has no row yet
            self.running = dict(sorted(self.running.items(), key=lambda item: item[0].priority))
        request.metrics.scheduled_ts = request.metrics.scheduled_ts or time.monotonic()
        self._prefilling[request] = None
        if self.snapshots is not None:
            self.snapshots.start(request, slot, num_computed)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_computed
            self.num_cached_tokens += num_computed
        lora = self._loras.acquire(request.adapter)
        return request, Admission(
            slot=slot,
            token_ids=request.token_ids(0, prefill_len),
            pages=[list(table) for table in blocks.tables],
            num_computed=num_computed,
            max_computed=max_computed,
            lora_index=lora.lora_index,
            adapter_to_load=lora.adapter_to_load,
            sampling=request.sampling,
            processors=request.processors,
            first_text_len=request.first_text_len,
            pooling=request.pooling,
            encoder_pages=blocks.encoder_pages,
            input_to_encode=request.encoder_input if blocks.needs_encoding else None,
        )

    def _is_ready(self, request: Request, budget: int) -> bool:
        if request.awaits_mask:
            return False
        if self._limits.is_bidirectional and request.num_known_tokens > budget:  # shorter ones may fill the step
            return False
        if self.snapshots is not None and self.snapshots.must_wait(request):
            return False
        return self._loras.has_room(request.adapter)

    def _schedule_prefill(
        self, request: Request, budget: int, rows: list[ScheduledRequest], new_pages: list[NewPage]
    ) -> int:
        """Adds as long a chunk as budget and pages allow. Returns the budget that is left for later requests."""
        running = self.running[request]
        start = running.num_computed
        end = min(running.prefill_len, start + budget, self.kv_cache.max_prefill_len(running.blocks))
        leaves_budget = end == running.prefill_len
        if self.snapshots is not None:
            if (stop := self.snapshots.next_stop(request, end)) is not None:
                end = stop
                # Sliding tables take their pages chunk by chunk, so two unfinished prefills could starve each other.
                leaves_budget = not any(self._limits.windows)
            elif end < running.prefill_len:
                end = self.snapshots.align(start, end)
        if end > start:
            running.num_computed = end
            new_pages += self.kv_cache.append(running.blocks, running.slot, end)
            # Each layer writes the whole step's keys before it reads any, so this very step may share these pages.
            self.kv_cache.cache_full_blocks(request, running.blocks, end)
            sampler = None
            if end == running.prefill_len:
                del self._prefilling[request]
                sampler = running.decode_row.sampler
                request.num_in_flight += 1
            rows.append(ScheduledRequest(request, running.slot, end - start, start, sampler))
            self._prefilled.append(request)
        if not leaves_budget or len(self._prefilled) == self._limits.max_num_prefills:
            return 0
        return budget - (end - start)

    def _preempt(self, request: Request) -> None:
        """Moves a running request to the front of the queue, to be computed again."""
        self._free(request)
        self.waiting.add(request, first=True)

    def _free(self, request: Request) -> None:
        # A step in flight may still use the slot and pages, but the device finishes it before their next user's.
        running = self.running.pop(request)
        self._last_output = None
        self.kv_cache.cache_full_blocks(request, running.blocks, running.num_computed)
        self.kv_cache.free(running.blocks)
        self._prefilling.pop(request, None)
        if self.snapshots is not None:
            self.snapshots.free(request, running.num_computed)
        self._loras.release(request.adapter)
        self._free_slots.append(running.slot)
