"""The pages of the KV cache: who uses them, and which still hold a prefix worth finding."""

from collections import OrderedDict
from collections.abc import Sequence

type PageKey = tuple[int, bytes]  # a page table, and a page's hash


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._ref_counts = [0] * num_pages
        self._free = OrderedDict.fromkeys(range(num_pages))  # in the order of eviction
        self._page_by_key: dict[PageKey, int] = {}
        self._key_by_page: dict[int, PageKey] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find_cached(self, key: PageKey) -> int | None:
        return self._page_by_key.get(key)

    def touch(self, cached: Sequence[int], num_spare: int) -> bool:
        """Adds a reference to these pages, unless that would leave fewer than `num_spare` free."""
        if num_spare + sum(page in self._free for page in cached) > len(self._free):
            return False
        for page in cached:
            self._free.pop(page, None)
            self._ref_counts[page] += 1
        return True

    def allocate(self) -> int:
        """Returns a blank page, or else the cached one that has been unused the longest."""
        page, _ = self._free.popitem(last=False)
        if (key := self._key_by_page.pop(page, None)) is not None:
            del self._page_by_key[key]
        self._ref_counts[page] = 1
        return page

    def cache(self, page: int, key: PageKey) -> None:
        """Caches a page. It replaces an unused page of that key, whose eviction would leave a hole in a live prefix."""
        if (older := self._page_by_key.get(key)) is not None and older in self._free:
            self.uncache(key)
            self._free.move_to_end(older, last=False)
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def uncache(self, key: PageKey) -> None:
        if (page := self._page_by_key.pop(key, None)) is not None:
            del self._key_by_page[page]

    def free(self, pages: Sequence[int]) -> None:
        # The tail goes first, and so is evicted first: it is useless without the pages before it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                self._free[page] = None
                if page not in self._key_by_page:
                    self._free.move_to_end(page, last=False)
