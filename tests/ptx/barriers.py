"""What warpgroups wait for."""

from .errors import require


class MBarrier:
    """A phase ends when all its arrivals have been made, and all the bytes that they announced have landed."""

    def __init__(self, num_arrivals):
        self._num_arrivals = num_arrivals
        self._missing_arrivals = num_arrivals
        self._missing_bytes = 0
        self._phase = 0

    def arrive(self, count, expected_bytes=0):
        require(count <= self._missing_arrivals, "more arrivals on an mbarrier than its phase has")
        self._missing_arrivals -= count
        self._missing_bytes += expected_bytes
        self._advance()

    def land(self, num_bytes):
        self._missing_bytes -= num_bytes
        self._advance()

    def has_ended(self, parity):
        """Returns whether the phase of this parity has ended. A waiter that falls two phases behind waits again."""
        return self._phase % 2 != parity

    def _advance(self):
        if self._missing_arrivals == 0 and self._missing_bytes == 0:
            self._phase += 1
            self._missing_arrivals = self._num_arrivals


class NamedBarrier:
    """The barrier of `bar.sync`."""

    def __init__(self):
        self._num_arrived = 0
        self._generation = 0

    def arrive(self, num_threads, num_expected):
        """Returns a function that says whether all have come."""
        generation = self._generation
        self._num_arrived += num_threads
        if self._num_arrived == num_expected:
            self._num_arrived = 0
            self._generation += 1
        return lambda: self._generation > generation
