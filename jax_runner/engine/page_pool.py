"""The pages of the KV cache: who uses them, and which still hold a prefix worth finding."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_key(parent_key: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. A collision would be a wrong answer, hence SHA-256."""
    return hashlib.sha256(parent_key + array.array("i", token_ids).tobytes()).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._users = [0] * num_pages
        self._free = OrderedDict.fromkeys(range(num_pages))  # in the order of reuse
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run of keys."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def key_of(self, page: int) -> bytes:
        return self._key_by_page[page]

    def take(self, count: int, prefix: Sequence[int] = ()) -> list[int] | None:
        """The prefix's pages and `count` blank ones; or None, with nothing changed, if there are too few."""
        if count + sum(page in self._free for page in prefix) > len(self._free):
            return None
        for page in prefix:
            self._free.pop(page, None)
        pages = [*prefix, *(self._evict() for _ in range(count))]
        for page in pages:
            self._users[page] += 1
        return pages

    def take_one(self) -> int | None:
        if not self._free:
            return None
        page = self._evict()
        self._users[page] = 1
        return page

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # The tail goes first, and so is evicted first: it is useless without the pages before it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                self._free[page] = None
                if page not in self._key_by_page:
                    self._free.move_to_end(page, last=False)

    def _evict(self) -> int:
        page, _ = self._free.popitem(last=False)
        if (key := self._key_by_page.pop(page, None)) is not None:
            del self._page_by_key[key]
        return page
