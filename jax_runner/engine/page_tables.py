"""Which pages each request holds, and which of them it finds in the prefix cache.

A table for full attention gets the pages of a whole prefill at once. One with a sliding window gets them chunk by
chunk, and gives back those that the window has left.
"""

import dataclasses

from .page_pool import PagePool, page_key
from .records import Limits, NewPage
from .request import Request


@dataclasses.dataclass(slots=True)
class Holding:
    tables: list[list[int]]
    firsts: list[int]  # by table: the entries before this one are not held, and mean nothing
    capacity: int  # tokens for which every table has pages
    num_offered: int  # entries that the prefix cache has been told of


class PageTables:
    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_pages)
        self._limits, self._size, self._windows = limits, limits.page_size, limits.windows
        self._prefix_caching = prefix_caching
        self.num_sliding = sum(window is not None for window in limits.windows)

    def admit(self, request: Request, length: int, reusable: int, root: bytes) -> tuple[Holding, int] | None:
        """Pages for a prefill, and how many of its first `reusable` tokens they hold already. None if too few are free.

        Only requests with the same `root` share pages.
        """
        if not self._prefix_caching:
            root += request.family_key
        if request.page_keys[:1] != [root]:
            request.page_keys = [root]
        tables = self._find_prefix(request, reusable // self._size if self._shares(request) else 0)
        num_cached, whole = len(tables[0]) if tables else 0, -(-length // self._size)
        firsts = [self._first_needed(window, num_cached * self._size) for window in self._windows]
        cached = [page for pages, first in zip(tables, firsts, strict=True) for page in pages[first:]]
        # A sliding table must be able to take its next page now, and to hold a whole window later.
        now = (whole - num_cached) * (len(tables) - self.num_sliding) + self.num_sliding
        if not self.pool.claim(cached, max(now, self._limits.pages_needed(length) - len(cached))):
            return None
        for pages, window in zip(tables, self._windows, strict=True):
            if window is None:
                pages.extend(self.pool.take() for _ in range(whole - num_cached))
        capacity = min(map(len, tables)) * self._size if tables else self._limits.max_model_len
        return Holding(tables, firsts, capacity, num_cached), num_cached * self._size

    def reach_of_chunk(self, holding: Holding) -> int:
        """The length up to which the free pages can take a prefill."""
        if not self.num_sliding:
            return holding.capacity
        return holding.capacity + self.pool.num_free // self.num_sliding * self._size

    def can_grow(self, holding: Holding, length: int) -> bool:
        """Past the end of its prefill."""
        return self.pool.num_free >= len(holding.tables) * -(-(length - holding.capacity) // self._size)

    def extend(self, holding: Holding, slot: int, length: int, new_pages: list[NewPage]) -> None:
        """Takes the pages that are missing up to `length` tokens, and adds them to `new_pages`."""
        if length > holding.capacity:
            count = -(-length // self._size)
            for table, pages in enumerate(holding.tables):
                while len(pages) < count:
                    new_pages.append(NewPage(table, slot, len(pages), page := self.pool.take()))
                    pages.append(page)
            holding.capacity = count * self._size

    def trim(self, holding: Holding, num_computed: int) -> None:
        """Gives back the pages that no later token sees. The step being scheduled must not read them either."""
        if self.num_sliding:
            for table, window in enumerate(self._windows):
                first = self._first_needed(window, num_computed)
                self.pool.release(holding.tables[table][holding.firsts[table] : first])
                holding.firsts[table] = first

    def offer(self, request: Request, holding: Holding, num_computed: int) -> None:
        """Tells the prefix cache of the pages that are full, and whose tokens the host knows."""
        full = min(num_computed, request.num_known_tokens) // self._size if self._shares(request) else 0
        for entry in range(holding.num_offered, full):
            key = self._key(request, entry)
            for table, pages in enumerate(holding.tables):
                if entry >= holding.firsts[table]:
                    self.pool.remember(pages[entry], (table, key))
            holding.num_offered = entry + 1

    def release(self, holding: Holding) -> None:
        # Entry by entry, since a prefix is of use only while all tables have it.
        entries = range(min(holding.firsts, default=0), max(map(len, holding.tables), default=0))
        held = list(zip(holding.tables, holding.firsts, strict=True))
        self.pool.release([pages[at] for at in entries for pages, first in held if first <= at < len(pages)])

    def _shares(self, request: Request) -> bool:
        return not self._limits.is_recurrent and (self._prefix_caching or bool(request.family_key))

    def _find_prefix(self, request: Request, most: int) -> list[list[int]]:
        """By table, the pages of the longest prefix that is cached as far back as each table's window reaches."""
        tables: list[list[int]] = [[] for _ in self._windows]
        longest, shortest_possible = 0, 0
        for entry in range(most):
            key = self._key(request, entry)
            for table, window in enumerate(self._windows):
                page = self.pool.find((table, key))
                tables[table].append(page or 0)
                if page is None:  # so a prefix must be long enough for this page to have left the window
                    past = most + 1 if window is None else entry + 1 + -(-(window - 1) // self._size)
                    shortest_possible = max(shortest_possible, past)
            if shortest_possible > most:
                break
            if shortest_possible <= entry + 1:
                longest = entry + 1
        return [pages[:longest] for pages in tables]

    def _first_needed(self, window: int | None, position: int) -> int:
        """The first entry that the token at this position reads."""
        return 0 if window is None else max(0, position - window + 1) // self._size

    def _key(self, request: Request, entry: int) -> bytes:
        keys = request.page_keys
        while (known := len(keys) - 1) <= entry:
            keys.append(page_key(keys[-1], request.token_ids(known * self._size, (known + 1) * self._size)))
        return keys[entry + 1]
