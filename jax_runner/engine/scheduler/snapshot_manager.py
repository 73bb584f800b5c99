"""Prefix caching for recurrent layers: where a request's state is copied to a snapshot, and which one it starts from.

A slot has the state only at the end of a step, so each snapshot within a prefill costs a chunk's end. They are taken:

- shortly before the end of a prompt, for a next turn whose template rewrites that end or drops the output
- where a waiting request's prompt parts from this one, and where this one parts from an earlier one
- after every interval of output
- where a long chunk ends anyway. These are minor, so a long prompt flushes nothing.

A state is saved just before the next step. The host knows its tokens by then, and no other request has used the slot.
A snapshot's key is the hash of its prefix's last page, so it depends on the adapter and on LongRoPE as pages do.
A chunk that stops for a snapshot leaves its budget to other prompts, so that they all stop in the same step.
"""

import dataclasses
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Iterable
from typing import NamedTuple

from ..records import Limits, StateCopy
from ..request import Request
from .prefix_hashing import PrefixHasher

_MAX_SEEN = 1 << 16  # marks of earlier prompts that are remembered


class _Mark(NamedTuple):
    """A place in a prompt at which it is compared with others."""

    position: int
    key: bytes


@dataclasses.dataclass(slots=True)
class _Queued:
    marks: list[_Mark]  # those that it could start from
    fork: _Mark | None  # the last that an earlier prompt has too; None if there is none
    awaited: bytes = b""  # what it last had to wait for


@dataclasses.dataclass(slots=True)
class _Progress:
    slot: int
    prefill_len: int
    marks: deque[_Mark]  # those that it has yet to pass
    fork_position: int  # 0 unless it is worth a snapshot
    last_position: int  # of its newest snapshot, or of its start
    prompt_key: bytes  # of its prefill's last snapshot; empty without one
    output_key: bytes = b""  # of its newest snapshot after that; empty without one


class SnapshotPool:
    """The places for snapshots. A request works on a copy in its slot, so there are no reference counts.

    Blank places go first, then minor snapshots, and then the others; of each kind, the least recently used.
    """

    def __init__(self, num_snapshots: int) -> None:
        self._blank = list(reversed(range(num_snapshots)))
        # By the hash of the prefix's last page, in the order of eviction.
        self._minor: OrderedDict[bytes, int] = OrderedDict()
        self._major: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, key: object) -> bool:
        return key in self._major or key in self._minor

    def touch(self, key: bytes) -> int:
        """Makes a snapshot the last to be evicted, and returns its place."""
        if key in self._minor:
            self._major[key] = self._minor.pop(key)
        self._major.move_to_end(key)
        return self._major[key]

    def allocate(self, key: bytes, is_minor: bool, protected: Container[bytes]) -> int | None:
        """Returns a place for a snapshot, or None if it may take none. A minor one evicts only its own kind."""
        if not self._blank:
            evictable = itertools.chain(self._minor, () if is_minor else self._major)
            if (evicted := next((one for one in evictable if one not in protected), None)) is None:
                return None
            self.uncache(evicted)
        kind = self._minor if is_minor else self._major
        kind[key] = self._blank.pop()
        return kind[key]

    def demote(self, key: bytes) -> None:
        if key in self._major:
            self._minor[key] = self._major.pop(key)

    def uncache(self, key: bytes) -> None:
        for kind in (self._minor, self._major):
            if key in kind:
                self._blank.append(kind.pop(key))


class SnapshotManager:
    def __init__(self, limits: Limits, hasher: PrefixHasher) -> None:
        self.pool = SnapshotPool(limits.num_snapshots)
        self._hasher = hasher
        self._page_size = limits.page_size
        self._interval = limits.snapshot_interval
        self._mark_spacing = limits.snapshot_interval // 2
        self._end_margin = max(1, limits.snapshot_interval // 4)  # the end of a prompt that a template may rewrite
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # least recent first
        self._noted: set[Request] = set()
        self._queued: dict[Request, _Queued] = {}  # until their first admission
        self._wanted: Counter[bytes] = Counter()  # their forks
        self._running: dict[Request, _Progress] = {}
        self._upcoming: dict[bytes, Request] = {}  # marks, and a running request that has yet to pass each
        self._saves: dict[int, StateCopy] = {}  # by snapshot, which may be evicted before it is even written
        self._loads: list[StateCopy] = []

    def look_ahead(self, waiting: Iterable[Request]) -> None:
        """Finds where waiting prompts part from earlier ones."""
        for request in waiting:
            if request not in self._noted:
                self._note(request)

    def must_wait(self, request: Request) -> bool:
        """Returns whether a running request is about to leave a snapshot that this one can start from."""
        self.look_ahead([request])
        if (queued := self._queued.get(request)) is None:
            return False
        if not self._is_coming(queued.awaited):
            queued.awaited = next((mark.key for mark in queued.marks if self._is_coming(mark.key)), b"")
        return bool(queued.awaited)

    def start(self, request: Request, slot: int, num_computed: int) -> None:
        """Starts to follow a request at its admission. `num_computed` is 0, or the position of a snapshot."""
        queued = self._dequeue(request)
        key = b""
        if num_computed:
            key = self._key(request, num_computed)
            self._loads.append(StateCopy(slot, self.pool.touch(key)))
        if not self._takes_snapshots(request):
            return
        fork_position = 0
        if queued is not None and queued.fork is not None and queued.fork.position - num_computed >= self._interval:
            fork_position = queued.fork.position
        marks = deque(mark for mark in self._marks(request) if mark.position > num_computed)
        for mark in marks:
            self._upcoming.setdefault(mark.key, request)
        self._running[request] = _Progress(
            slot=slot,
            prefill_len=request.num_known_tokens,
            marks=marks,
            fork_position=fork_position,
            last_position=num_computed,
            prompt_key=key,
        )

    def next_stop(self, request: Request, end: int) -> int | None:
        """Returns where a chunk that could go on to `end` must stop for a snapshot, or None if it need not."""
        if (progress := self._running.get(request)) is not None:
            for mark in progress.marks:
                if mark.position > end:
                    break
                if self._is_stop(progress, mark) and mark.key not in self.pool:
                    return mark.position
        return None

    def align(self, start: int, end: int) -> int:
        """Ends a long chunk that leaves its prefill unfinished on a page boundary, so that its state can be kept."""
        return end - end % self._page_size if end - start >= self._interval else end

    def advance(self, request: Request, num_computed: int) -> None:
        """Saves a request's state between two steps, if this is a position for a snapshot."""
        if (progress := self._running.get(request)) is None:
            return
        while progress.marks and progress.marks[0].position <= num_computed:
            mark = progress.marks.popleft()
            self._pass(request, mark)
            # The chunk went past a stop only if its snapshot was there already.
            if self._is_stop(progress, mark) and (mark.position == num_computed or mark.key in self.pool):
                self._save(progress, mark.key, is_minor=False, may_evict_prompts=True)
                progress.last_position = mark.position
                progress.prompt_key = mark.key

        if num_computed - progress.last_position < self._interval or num_computed % self._page_size:
            return
        if not self._hasher.prefix_caching or num_computed > request.num_known_tokens:
            return
        key = self._key(request, num_computed)
        if num_computed < progress.prefill_len:
            self._save(progress, key, is_minor=True)
            return
        self.pool.demote(progress.output_key)  # it is still of use if the output's end is rewritten
        self._save(progress, key, is_minor=False)
        progress.output_key = key
        progress.last_position = num_computed

    def free(self, request: Request, num_computed: int) -> None:
        """Stops following a request. Its snapshots age from now on, as its pages do."""
        self.advance(request, num_computed)
        if (progress := self._running.pop(request, None)) is not None:
            for mark in progress.marks:
                self._pass(request, mark)
            for key in (progress.output_key, progress.prompt_key):
                if key in self.pool:
                    self.pool.touch(key)

    def remove(self, request: Request) -> None:
        self._noted.discard(request)
        self._dequeue(request)

    def uncache(self, request: Request) -> None:
        """Takes every snapshot of a request's tokens out of the prefix cache."""
        for key in request.page_hashes:
            self.pool.uncache(key)

    def take_copies(self) -> tuple[list[StateCopy], list[StateCopy]]:
        """Returns the saves and the loads that come before the next step."""
        copies = list(self._saves.values()), self._loads
        self._saves = {}
        self._loads = []
        return copies

    def _note(self, request: Request) -> None:
        self._noted.add(request)
        if not self._takes_snapshots(request):
            return
        self._hasher.start(request)
        marks = self._marks(request)
        max_cached_tokens = request.max_cached_tokens
        usable = [mark for mark in marks if mark.position <= max_cached_tokens]
        fork = next((mark for mark in reversed(usable) if mark.key in self._seen), None)
        self._queued[request] = _Queued(usable, fork)
        if fork is not None:
            self._wanted[fork.key] += 1
        for mark in reversed(marks):  # a tail is forgotten first
            self._seen[mark.key] = None
            self._seen.move_to_end(mark.key)
        while len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)

    def _dequeue(self, request: Request) -> _Queued | None:
        queued = self._queued.pop(request, None)
        if queued is not None and queued.fork is not None:
            self._wanted[queued.fork.key] -= 1
            if not self._wanted[queued.fork.key]:
                del self._wanted[queued.fork.key]
        return queued

    def _takes_snapshots(self, request: Request) -> bool:
        """Returns False for a prompt that is only scored, since others like it must compute every token anyway."""
        is_only_scored = request.prompt_output is not None and request.completion.max_tokens == 1
        return self._hasher.shares_pages(request) and not (is_only_scored and request.params.n == 1)

    def _marks(self, request: Request) -> list[_Mark]:
        """Returns a prompt's marks. The last is the position of its own snapshot."""
        last = (request.num_known_tokens - self._end_margin) // self._page_size * self._page_size
        if last < self._mark_spacing:
            return []
        positions = [*range(self._mark_spacing, last, self._mark_spacing), last]
        return [_Mark(position, self._key(request, position)) for position in positions]

    def _is_stop(self, progress: _Progress, mark: _Mark) -> bool:
        if mark.key in self._wanted or mark.position == progress.fork_position:
            return True
        is_last = mark.position + self._page_size > progress.prefill_len - self._end_margin
        return is_last and progress.prefill_len - progress.last_position > self._interval

    def _is_coming(self, key: bytes) -> bool:
        return key in self._upcoming and key in self._wanted and key not in self.pool

    def _pass(self, request: Request, mark: _Mark) -> None:
        if self._upcoming.get(mark.key) is request:
            del self._upcoming[mark.key]

    def _save(self, progress: _Progress, key: bytes, is_minor: bool, may_evict_prompts: bool = False) -> None:
        if key in self.pool:
            if not is_minor:
                self.pool.touch(key)
            return
        # A template may drop the output, so the snapshots of running prompts are the last to go.
        prompt_keys = {other.prompt_key for other in self._running.values()}
        snapshot = self.pool.allocate(key, is_minor, protected=prompt_keys.union(self._wanted))
        if snapshot is None and may_evict_prompts:
            snapshot = self.pool.allocate(key, is_minor, protected=self._wanted)
        if snapshot is not None:
            self._saves[snapshot] = StateCopy(progress.slot, snapshot)

    def _key(self, request: Request, position: int) -> bytes:
        return self._hasher.page_hash(request, position // self._page_size - 1)
