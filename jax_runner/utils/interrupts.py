"""Holds Ctrl-C back until a point where it does no harm.

Python raises KeyboardInterrupt between any two instructions. Inside JAX's tracing or its eager operations, or between a
context manager's change and its undoing, that can leave the thread broken for good.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

INSIST_SECONDS = 2.0  # a second Ctrl-C this long after one that is still held isn't held, since the call may be stuck


class _Holder:
    """Stands in for the program's own handler of SIGINT."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.is_holding = True
        self.held_since: float | None = None  # None: there is nothing to deliver

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.is_holding:
            self.is_holding = True  # for the clean-up, if the handler raises
            self.handler(number, frame)
            self.is_holding = False
        elif self.held_since is None:
            self.held_since = time.monotonic()
        elif time.monotonic() - self.held_since >= INSIST_SECONDS:
            self.uninstall()
            self.deliver(frame)

    def uninstall(self) -> None:
        if _own_handler() is self:
            signal.signal(signal.SIGINT, self.handler)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self.held_since is not None:
            self.held_since = None
            self.handler(signal.SIGINT, frame)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Holds a SIGINT until the end of the outermost such block, or until `deliver`."""
    handler = _own_handler()
    if not callable(handler) or isinstance(handler, _Holder):
        yield
        return
    holder = _Holder(handler)
    signal.signal(signal.SIGINT, holder)
    try:
        yield
    finally:
        holder.uninstall()
        holder.deliver()


def deliver() -> None:
    """Lets a held SIGINT take effect. Long work calls it where an exception does no harm."""
    if isinstance(holder := _own_handler(), _Holder):
        holder.deliver()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Lets SIGINT through during a long wait within held work, such as a download."""
    if not isinstance(holder := _own_handler(), _Holder):
        yield
        return
    try:
        holder.is_holding = False
        holder.deliver()
        yield
    finally:
        holder.is_holding = True


def _own_handler() -> Any:
    """Returns the handler of SIGINT, or None in a thread that gets no signals."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
