"""The places for snapshots of recurrent state, and the prefix that each holds."""

import itertools
from collections import OrderedDict
from collections.abc import Container


class SnapshotPool:
    """The places for snapshots. A request works on a copy in its slot, so there are no reference counts.

    Blank places go first, then minor snapshots, and then the others; of each kind, the least recently used.
    """

    def __init__(self, num_snapshots: int) -> None:
        self._blank = list(reversed(range(num_snapshots)))
        # By the hash of the prefix's last page, in the order of eviction.
        self._minor: OrderedDict[bytes, int] = OrderedDict()
        self._major: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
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
