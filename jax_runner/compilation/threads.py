"""Compiles programs side by side, in threads that all engines share.

Tracing holds Python's lock and XLA doesn't. So one thread traces at a time, while the others compile. A thread has none
of its caller's `with jax...` settings, so a program is the same whichever call asked for it first.
"""

import atexit
import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator

from jax.stages import Compiled

from ..utils.cores import usable_cores

_POLL_SECONDS = 0.1
_MAX_ATTEMPTS = 3  # of a program that nobody is waiting for
_MAX_THREADS = 16  # tracing feeds no more, and a container may see far more cores than it has


class Compilation:
    """One program. `prepare` does the part that runs Python, and returns a function that does the rest."""

    def __init__(self, prepare: Callable[[], Callable[[], Compiled]]) -> None:
        self.compiled: Compiled | None = None  # None until it is ready
        self.prepare = prepare
        self.error: BaseException | None = None  # of the last attempt
        self.num_failures = 0
        self.is_running = False
        self.is_urgent = False
        self.ended = threading.Event()

    @property
    def has_failed(self) -> bool:
        """Whether it has failed so often that only a `wait` tries it again."""
        return self.compiled is None and self.num_failures >= _MAX_ATTEMPTS


type Queue = collections.deque[Compilation]


class _Threads:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tracing = threading.Lock()
        self._urgent: Queue = collections.deque()
        self._queues: list[Queue] = []  # the last goes first
        self._threads: set[threading.Thread] = set()

    def submit(self, compilations: Iterable[Compilation]) -> Queue:
        """Compiles programs in order, on all cores. Clearing the returned queue drops those that haven't started."""
        queue = collections.deque(filter(_is_idle, compilations))
        with self._lock:
            self._queues.append(queue)
            self._use_all_cores(len(queue))
        return queue

    def hurry(self, compilation: Compilation) -> None:
        """Starts a compilation before all that aren't urgent, even if every core is busy."""
        with self._lock:
            if not _is_idle(compilation) or compilation.is_urgent:
                return
            compilation.ended.clear()
            compilation.is_urgent = True
            self._urgent.append(compilation)
            has_thread = self._start_thread()
        if not has_thread:
            self._work()

    def wait(self, compilation: Compilation, while_waiting: Callable[[], None] = lambda: None) -> Compiled:
        """Returns the program. If memory runs out, it is tried again alone, as other autotuners hold arrays too."""
        try:
            return self._wait_for_attempt(compilation, while_waiting)
        except Exception as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        with self.paused():
            return self._wait_for_attempt(compilation, while_waiting)

    def _wait_for_attempt(self, compilation: Compilation, while_waiting: Callable[[], None]) -> Compiled:
        compilation.num_failures = 0
        while compilation.compiled is None:
            if compilation.num_failures and compilation.error is not None:
                error, compilation.error = compilation.error, None  # its traceback will hold the caller's arrays
                raise error
            self.hurry(compilation)
            compilation.ended.wait(_POLL_SECONDS)
            while_waiting()
        return compilation.compiled

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for what is being compiled, and starts only urgent programs inside."""
        queues = self.stop()
        try:
            yield
        finally:
            with self._lock:
                self._queues[:0] = queues
                self._use_all_cores(sum(map(len, queues)))

    def stop(self) -> list[Queue]:
        """Waits for what is being compiled, and returns what was still queued."""
        with self._lock:
            queues = self._queues
            self._queues = []
            threads = list(self._threads)
        for thread in threads:
            thread.join()
        return queues

    def _use_all_cores(self, num_compilations: int) -> None:
        for _ in range(min(num_compilations, num_cores() - len(self._threads))):
            self._start_thread()

    def _start_thread(self) -> bool:
        """Starts a thread, or returns False if Python is shutting down and starts no more."""
        thread = threading.Thread(target=self._work, name="jax-runner compiler", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        self._threads.add(thread)
        return True

    def _work(self) -> None:
        while True:
            # The next program is chosen only when it can be traced, so an urgent one waits for one other at most.
            with self._tracing:
                if (compilation := self._take()) is None:
                    return
                finish = _attempt(compilation, compilation.prepare)
            if finish is not None:
                compilation.compiled = _attempt(compilation, finish)
            del finish  # it holds the lowered program
            with self._lock:
                compilation.num_failures += compilation.compiled is None
                compilation.is_running = compilation.is_urgent = False
                compilation.ended.set()

    def _take(self) -> Compilation | None:
        """Returns the next compilation to run, or None if this thread is to end."""
        with self._lock:
            compilation = self._urgent.popleft() if self._urgent else None
            while compilation is None and self._queues and len(self._threads) <= num_cores():
                try:
                    compilation = self._queues[-1].popleft()
                except IndexError:  # its owner may clear it at any time
                    self._queues.pop()
                    continue
                compilation = compilation if _is_idle(compilation) else None
            if compilation is None:
                self._threads.discard(threading.current_thread())
            else:
                compilation.ended.clear()
                compilation.is_running = True
            return compilation


def num_cores() -> int:
    return min(_MAX_THREADS, usable_cores())


def _is_idle(compilation: Compilation) -> bool:
    return compilation.compiled is None and not compilation.has_failed and not compilation.is_running


def _attempt[Result](compilation: Compilation, work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except BaseException as error:
        compilation.error = error
        return None


compiler_threads = _Threads()
atexit.register(compiler_threads.stop)  # XLA aborts a process that ends while it compiles
