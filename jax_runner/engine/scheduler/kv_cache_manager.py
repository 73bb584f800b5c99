"""Which pages each request holds, and which of them it finds in the prefix cache.

A table for full attention gets the pages of a whole prefill at once. One with a sliding window gets them chunk by
chunk, and gives back those that the window has left. An encoder's pages come from the same pool. They are found in the
cache by the encoder's input, all or none.
"""

import dataclasses
from collections.abc import Container

from ..records import Limits, NewPage
from ..request import Request
from .page_pool import PageKey, PagePool
from .prefix_hashing import PrefixHasher

_ENCODER_TABLE = -1


@dataclasses.dataclass(slots=True)
class BlockTables:
    """One request's pages. A block is the same entry of every table."""

    tables: list[list[int]]
    first_held: list[int]  # by table: the entries before this one have been given back, and mean nothing
    capacity: int  # tokens for which every table has pages
    num_cached_blocks: int  # those that the prefix cache knows of
    encoder_pages: list[int]
    needs_encoding: bool  # they were blank when it got them


class KVCacheManager:
    def __init__(self, limits: Limits, hasher: PrefixHasher, snapshots: Container[bytes] | None) -> None:
        self.pool = PagePool(limits.num_pages)
        self._limits = limits
        self._hasher = hasher
        self._snapshots = snapshots  # unless None, a prefix is of use only up to one of them
        self._page_size = limits.page_size
        self._windows = limits.windows
        self._num_sliding = sum(window is not None for window in limits.windows)

    def allocate_prefill(
        self, request: Request, max_cached_tokens: int, may_encode: bool = False
    ) -> BlockTables | None:
        """Returns pages for all of a request's known tokens, starting with the longest cached prefix.

        It returns None if too few are free, or if the request needs the encoder and may not have it.
        """
        self._hasher.start(request)
        encoder_pages = self._find_encoder_pages(request)
        num_unencoded = self._limits.num_encoder_pages - len(encoder_pages)
        if num_unencoded and not may_encode:
            return None
        max_cached_blocks = max_cached_tokens // self._page_size if self._hasher.shares_pages(request) else 0
        num_cached, tables = self._find_longest_prefix(request, max_cached_blocks)
        num_new = self._num_blocks(request.num_known_tokens) - num_cached
        first_held = [self._first_needed(window, num_cached * self._page_size) for window in self._windows]
        cached = [page for pages, first in zip(tables, first_held, strict=True) for page in pages[first:]]
        cached += encoder_pages
        # A sliding table must be able to take its next page now, and to hold a whole window later.
        needed_now = num_new * (len(tables) - self._num_sliding) + self._num_sliding + num_unencoded
        needed_later = self._limits.pages_needed(request.num_known_tokens) - len(cached)
        if not self.pool.touch(cached, num_spare=max(needed_now, needed_later)):
            return None
        for pages, window in zip(tables, self._windows, strict=True):
            if window is None:
                pages.extend(self.pool.allocate() for _ in range(num_new))
        capacity = min(map(len, tables)) * self._page_size if tables else self._limits.max_model_len
        if num_unencoded:
            encoder_pages = self._allocate_encoder_pages(request)
        return BlockTables(tables, first_held, capacity, num_cached, encoder_pages, needs_encoding=num_unencoded > 0)

    def max_prefill_len(self, blocks: BlockTables) -> int:
        """Returns the length up to which the free pages can take a prefill."""
        if not self._num_sliding:
            return blocks.capacity
        return blocks.capacity + self.pool.num_free // self._num_sliding * self._page_size

    def can_append(self, blocks: BlockTables, length: int) -> bool:
        """Returns whether a request that has finished its prefill can grow to `length` tokens."""
        return self.pool.num_free >= len(blocks.tables) * self._num_blocks(length - blocks.capacity)

    def append(self, blocks: BlockTables, slot: int, length: int) -> list[NewPage]:
        """Allocates the pages that are missing up to `length` tokens."""
        new_pages = []
        if length > blocks.capacity:
            num_blocks = self._num_blocks(length)
            for table, pages in enumerate(blocks.tables):
                for entry in range(len(pages), num_blocks):
                    pages.append(self.pool.allocate())
                    new_pages.append(NewPage(table, slot, entry, pages[entry]))
            blocks.capacity = num_blocks * self._page_size
        return new_pages

    def free_outside_window(self, blocks: BlockTables, num_computed: int) -> None:
        """Gives back the pages that no later token sees. The step being scheduled must not read them either."""
        if self._num_sliding:
            for table, window in enumerate(self._windows):
                first = self._first_needed(window, num_computed)
                self.pool.free(blocks.tables[table][blocks.first_held[table] : first])
                blocks.first_held[table] = first

    def cache_full_blocks(self, request: Request, blocks: BlockTables, num_computed: int) -> None:
        """Adds to the prefix cache the blocks that are full, and whose tokens the host knows."""
        if not self._hasher.shares_pages(request):
            return
        num_full = min(num_computed, request.num_known_tokens) // self._page_size
        for entry in range(blocks.num_cached_blocks, num_full):
            page_hash = self._hasher.page_hash(request, entry)
            for table, pages in enumerate(blocks.tables):
                if entry >= blocks.first_held[table]:
                    self.pool.cache(pages[entry], (table, page_hash))
            blocks.num_cached_blocks = entry + 1

    def uncache(self, request: Request) -> None:
        """Takes every page of a request's tokens out of the prefix cache."""
        for page_hash in request.page_hashes:
            for table in range(len(self._windows)):
                self.pool.uncache((table, page_hash))

    def free(self, blocks: BlockTables) -> None:
        # Block by block, since a prefix is of use only while all tables have it.
        entries = range(min(blocks.first_held, default=0), max(map(len, blocks.tables), default=0))
        held = list(zip(blocks.tables, blocks.first_held, strict=True))
        self.pool.free([pages[entry] for entry in entries for pages, first in held if first <= entry < len(pages)])
        self.pool.free(blocks.encoder_pages)  # last, and so evicted last: they cost the most to compute

    def _find_encoder_pages(self, request: Request) -> list[int]:
        found = [page for page in map(self.pool.find_cached, self._encoder_keys(request)) if page is not None]
        return found if len(found) == self._limits.num_encoder_pages else []

    def _allocate_encoder_pages(self, request: Request) -> list[int]:
        """Allocates and caches an encoder's pages. It runs before the decoder, so this very step may share them."""
        pages = [self.pool.allocate() for _ in range(self._limits.num_encoder_pages)]
        for page, key in zip(pages, self._encoder_keys(request), strict=False):
            self.pool.cache(page, key)
        return pages

    def _encoder_keys(self, request: Request) -> list[PageKey]:
        """Returns the cache keys of a request's encoder pages, or none if it shares no pages."""
        count = self._limits.num_encoder_pages if self._hasher.shares_pages(request) else 0
        root = request.page_hashes[0]
        return [(_ENCODER_TABLE, root + entry.to_bytes(4)) for entry in range(count)]

    def _find_longest_prefix(self, request: Request, max_blocks: int) -> tuple[int, list[list[int]]]:
        """Returns the blocks and each table's pages of the longest prefix that is cached as far as windows see."""
        tables: list[list[int]] = [[] for _ in self._windows]
        longest = 0
        shortest_possible = 0
        for entry in range(max_blocks):
            page_hash = self._hasher.page_hash(request, entry)
            for table, window in enumerate(self._windows):
                page = self.pool.find_cached((table, page_hash))
                tables[table].append(page or 0)
                if page is None:  # so a prefix must be long enough for this page to have left the window
                    past = max_blocks + 1 if window is None else entry + 1 + self._num_blocks(window - 1)
                    shortest_possible = max(shortest_possible, past)
            if shortest_possible > max_blocks:
                break
            if shortest_possible <= entry + 1 and (self._snapshots is None or page_hash in self._snapshots):
                longest = entry + 1
        return longest, [pages[:longest] for pages in tables]

    def _first_needed(self, window: int | None, position: int) -> int:
        """Returns the first entry that the token at this position reads."""
        return 0 if window is None else max(0, position - window + 1) // self._page_size

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)
