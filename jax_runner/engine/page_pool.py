"""The pages of the KV cache: who uses them, and which still hold a prefix worth finding."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Sequence

type Key = tuple[int, bytes]  # a page table, and a `page_key`


def page_key(parent_key: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. A collision would be a wrong answer, hence SHA-256."""
    return hashlib.sha256(parent_key + array.array("i", token_ids).tobytes()).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._users = [0] * num_pages
        self._free = OrderedDict.fromkeys(range(num_pages))  # in the order of reuse
        self._page_by_key: dict[Key, int] = {}
        self._key_by_page: dict[int, Key] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, key: Key) -> int | None:
        return self._page_by_key.get(key)

    def claim(self, cached: Sequence[int], num_spare: int) -> bool:
        """Becomes a user of these pages, unless that would leave fewer than `num_spare` free."""
        if num_spare + sum(page in self._free for page in cached) > len(self._free):
            return False
        for page in cached:
            self._free.pop(page, None)
            self._users[page] += 1
        return True

    def take(self) -> int:
        """A blank page, or else the cached one that has been unused the longest."""
        page, _ = self._free.popitem(last=False)
        if (key := self._key_by_page.pop(page, None)) is not None:
            del self._page_by_key[key]
        self._users[page] = 1
        return page

    def remember(self, page: int, key: Key) -> None:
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
