"""Counts the processor's cores."""

import os


def usable_cores() -> int:
    """Returns how many cores this process may run on. Only Linux tells that, so elsewhere it counts all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
