"""Counts the processor's cores."""

import os


def usable_cores() -> int:
    """Returns how many this process may run on. Only Linux tells that, so elsewhere it is all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
