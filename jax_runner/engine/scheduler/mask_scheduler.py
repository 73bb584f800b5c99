"""Decides whose grammar masks a step computes. The other requests sit steps out until a worker has their next mask.

It takes only requests with a `DeferredMatcher`. Its choices follow the clock, so a run that must repeat exactly, or
agree with another host's, has none of those.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent import futures

from ..records import Limits
from ..request import Request
from ..structured_output.deferred import DeferredMatcher
from ..structured_output.mask_workers import HEAVY_SECONDS, MaskWorkers
from .scheduler import Scheduler

CHEAP_SECONDS = 1e-4  # masks that cost less are always computed within their step
_STEP_FRACTION = 0.25  # of a step's other time, which costlier masks may add to it
_ALONE_SECONDS = 0.02  # or this, if all requests have one grammar, so that only a newcomer could be kept waiting
_MAX_STEP_SECONDS = 0.2  # a longer time between two steps was spent idle, or compiling
_STEP_WEIGHT = 1 / 8  # of the latest step in the average
_MAX_SLOW_FRACTION = 0.5  # of the slots and of the pages, while other requests wait for them
_IDLE_SECONDS = 0.005  # the engine's lock is held meanwhile


class MaskScheduler:
    def __init__(self, schedulers: Sequence[Scheduler], limits: Limits) -> None:
        self._schedulers = schedulers
        self._limits = limits
        self._workers = MaskWorkers()
        self._watched: dict[Request, DeferredMatcher] = {}  # with costly or late masks, and not evicted
        self._evicted: dict[Request, DeferredMatcher] = {}  # parked to make room for others; oldest first
        self._step_seconds = 0.0  # an average, without the masks
        self._step_began = 0.0  # moved on by the time that its masks took

    def restart(self, requests: Sequence[Request]) -> None:
        """Watches these requests afresh, after a restart of the schedulers has unparked them all."""
        self._watched = {}
        self._evicted = {}
        for request in requests:
            self.add(request)

    def add(self, request: Request) -> None:
        """Watches a request until the next `plan` at least, since it may have run before."""
        matcher = request.completion.grammar
        if isinstance(matcher, DeferredMatcher):
            self._watched[request] = matcher

    def remove(self, request: Request) -> None:
        matcher = self._watched.pop(request, None) or self._evicted.pop(request, None)
        if matcher is not None and matcher.job is not None and matcher.job.cancel():
            matcher.job = None

    def plan(self) -> None:
        """Sets `awaits_mask` for the step that is about to be scheduled, and starts the masks that are missing."""
        now = time.monotonic()
        self._step_seconds += _STEP_WEIGHT * (min(now - self._step_began, _MAX_STEP_SECONDS) - self._step_seconds)
        self._step_began = now
        if not (self._watched or self._evicted):
            return
        budget = self._budget()
        slow: list[list[Request]] = [[] for _ in self._schedulers]
        for request, matcher in sorted(self._watched.items(), key=lambda item: item[1].cost):
            scheduler = self._schedulers[request.replica]
            if matcher.job is not None and matcher.job.done():
                job, matcher.job = matcher.job, None
                job.result()
            if request in scheduler.parked:  # its mask came late
                if matcher.job is not None or request.num_in_flight:
                    continue
                scheduler.unpark(request, first=True)
            if matcher.job is None and matcher.cost <= max(CHEAP_SECONDS, budget):
                budget -= matcher.cost
                request.awaits_mask = False
                if matcher.cost <= CHEAP_SECONDS:
                    del self._watched[request]
                continue
            request.awaits_mask = request.num_in_flight > 0 or not matcher.is_ready
            if request.awaits_mask and not request.num_in_flight and matcher.job is None:
                self._workers.prepare(matcher)
            slow[request.replica].append(request)
        for replica, own in enumerate(slow):
            if not self._give_up_an_adapter(self._schedulers[replica], own):
                self._share_room(replica, own)

    def compute(self, drafts: Mapping[Request, Sequence[int]]) -> dict[Request, list[bytes]]:
        """Returns the masks of a step that has been launched.

        A request whose mask is late is left out and parked. Its row's token is dropped, and is computed again.
        """
        began = time.monotonic()
        masks = {}
        deferred: dict[Request, DeferredMatcher] = {}
        for request, own_drafts in drafts.items():
            matcher = request.completion.grammar
            if isinstance(matcher, DeferredMatcher):
                deferred[request] = matcher
            elif matcher is not None:
                masks[request] = matcher.masks(own_drafts)
        computed = self._workers.compute({matcher: drafts[request] for request, matcher in deferred.items()})
        for request, matcher in deferred.items():
            if matcher.job is not None or matcher.cost > CHEAP_SECONDS:
                self._watched[request] = matcher
            if matcher in computed:
                masks[request] = computed[matcher]
            else:
                self._schedulers[request.replica].park(request)
        self._step_began += time.monotonic() - began
        return masks

    def wait(self) -> None:
        """Waits a moment for a mask, when nothing else can run."""
        matchers = (*self._watched.values(), *self._evicted.values())
        if jobs := [one.job for one in matchers if one.job is not None and one.is_busy]:
            futures.wait(jobs, _IDLE_SECONDS, futures.FIRST_COMPLETED)

    def _budget(self) -> float:
        """Returns the seconds that the next step may spend on masks that aren't cheap."""
        num_requests = sum(len(scheduler.running) + len(scheduler.waiting) for scheduler in self._schedulers)
        is_alone = num_requests <= len(self._watched) and len({one.start for one in self._watched.values()}) == 1
        return max(_STEP_FRACTION * self._step_seconds, _ALONE_SECONDS * is_alone)

    def _give_up_an_adapter(self, scheduler: Scheduler, slow: list[Request]) -> bool:
        """Evicts an adapter's requests if all wait for heavy masks, and another adapter waits for room.

        Returns whether it evicted any.
        """
        heavy = [one for one in slow if one.adapter is not None and self._watched[one].cost > HEAVY_SECONDS]
        idle = {one for one in heavy if one in scheduler.running and one.awaits_mask and not one.num_in_flight}
        if not idle or all(one in self._watched for one in scheduler.waiting_for_adapters()):
            return False
        in_use = {one.adapter_key for one in scheduler.running if one not in idle}
        key = next((one.adapter_key for one in reversed(heavy) if one in idle and one.adapter_key not in in_use), None)
        for request in heavy:
            if request in idle and request.adapter_key == key:
                self._evict(request)
        return key is not None

    def _share_room(self, replica: int, slow: list[Request]) -> None:
        """Keeps requests that sit steps out from holding all the slots or pages. `slow` has the costliest last."""
        scheduler = self._schedulers[replica]
        held = sum(map(self._fraction_of, slow))
        running = [request for request in slow if request in scheduler.running]
        others_wait = len(scheduler.waiting) > len(slow) - len(running)
        if scheduler.is_full and others_wait and (held > _MAX_SLOW_FRACTION or len(running) == len(scheduler.running)):
            idle = (request for request in reversed(running) if request.awaits_mask and not request.num_in_flight)
            if (request := next(idle, None)) is not None:
                self._evict(request)
            return
        ready = (one for one, matcher in self._evicted.items() if one.replica == replica and not matcher.is_busy)
        if (request := next(ready, None)) is not None:
            is_spare = not scheduler.waiting and len(scheduler.running) < self._limits.max_num_seqs
            if is_spare or not slow or held + self._fraction_of(request) <= _MAX_SLOW_FRACTION:
                self._watched[request] = self._evicted.pop(request)
                scheduler.unpark(request, first=False)

    def _evict(self, request: Request) -> None:
        self._schedulers[request.replica].park(request)
        self._evicted[request] = self._watched.pop(request)

    def _fraction_of(self, request: Request) -> float:
        """Returns the part of the slots or of the pages that a request needs, whichever is larger."""
        pages = self._limits.pages_needed(request.num_known_tokens) / max(1, self._limits.num_pages)
        return max(pages, 1 / self._limits.max_num_seqs)
