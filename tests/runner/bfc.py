"""A model of XLA's GPU allocator, best fit with coalescing, after xla/tsl/framework/bfc_allocator.cc.

It leaves out what only helps: the return of wholly free regions to the driver, in newer versions.
"""

import dataclasses

ALIGNMENT = 256
FIRST_STEP = 2 << 20
MAX_PADDING = 128 << 20  # a chunk with less than this to spare, and less than half, is handed out whole
BACKOFF = 0.9


class OutOfMemory(Exception):
    pass


@dataclasses.dataclass
class Card:
    """The driver's view."""

    total: int
    free: int


@dataclasses.dataclass(eq=False)
class Chunk:
    size: int
    in_use: bool = False


def aligned(size):
    return -(-int(size) // ALIGNMENT) * ALIGNMENT


class Allocator:
    """The pool is a list of regions, and a region a list of chunks in the order of their addresses.

    `initial` is the preallocation, or None. If `limit` is above it, the pool is JAX 0.12.1's growing reservation: one
    region that is token_owners in place. That version's preallocated pools are filled `from_top`.
    """

    def __init__(self, card, limit, initial=None, from_top=False):
        self.card = card
        self.limit = int(limit) // ALIGNMENT * ALIGNMENT
        self.from_top = from_top
        self.regions = []
        self._initial = initial and min(aligned(initial), self.limit)
        self._extends_in_place = initial is not None and initial < limit
        self._step = self._initial or FIRST_STEP  # the size of the next region

    @property
    def pool_bytes(self):
        return sum(chunk.size for region in self.regions for chunk in region)

    def stats(self):
        chunks = [chunk for region in self.regions for chunk in region]
        return {
            "bytes_limit": self.limit,
            "pool_bytes": self.pool_bytes,
            "bytes_in_use": sum(chunk.size for chunk in chunks if chunk.in_use),
            "largest_free_block_bytes": max((chunk.size for chunk in chunks if not chunk.in_use), default=0),
        }

    def allocate(self, size):
        size = aligned(max(size, 1))
        while not (fitting := self._fitting(size)):
            self._extend(size)
        region, chunk = min(fitting, key=lambda found: found[1].size)
        chunk.in_use = True
        spare = chunk.size - size
        if spare >= min(size, MAX_PADDING):
            chunk.size = size
            place = region.index(chunk)
            region.insert(place if self.from_top else place + 1, Chunk(spare))
        return chunk

    def free(self, chunk):
        chunk.in_use = False
        self._coalesce(next(region for region in self.regions if chunk in region))

    def _fitting(self, size):
        chunks = [(region, chunk) for region in self.regions for chunk in region]
        return [(region, chunk) for region, chunk in chunks if not chunk.in_use and chunk.size >= size]

    def _extend(self, size):
        if not self._extends_in_place:
            self.regions.append([self._take(size, at_least=size)])
        elif not self.regions:
            self.regions.append([self._take(self._initial, at_least=self._initial)])
            self._step = FIRST_STEP
        else:
            [region] = self.regions
            free_at_end = 0 if region[-1].in_use else region[-1].size
            region.append(self._take(size, at_least=size - free_at_end))
            self._coalesce(region)

    def _take(self, size, at_least):
        """From the driver."""
        allowed = self.limit - self.pool_bytes
        if at_least > allowed:
            raise OutOfMemory(f"{size:,} bytes are over the limit: {self.stats()}")
        was_large_enough = self._step >= size
        while self._step < size:
            self._step *= 2
        taken = min(self._step, allowed)
        while taken > self.card.free:
            taken = min(aligned(taken * BACKOFF), taken - ALIGNMENT)
            if taken < at_least:
                raise OutOfMemory(f"the card has no {size:,} bytes: {self.stats()}")
        if was_large_enough:
            self._step *= 2
        self.card.free -= taken
        return Chunk(taken)

    def _coalesce(self, region):
        for place in reversed(range(1, len(region))):
            if not region[place - 1].in_use and not region[place].in_use:
                region[place - 1].size += region.pop(place).size
