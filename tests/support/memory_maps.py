"""A pytest plugin that keeps a long run within Linux's limit on a process's memory maps.

Each kernel that XLA compiles for a CPU takes maps of its own, and JAX's caches keep it. At the limit, compiling fails
or the process aborts.
"""

import gc
import sys
from pathlib import Path

import pytest

_MOST_MAPS = 48_000  # of 65,530 by default, which leaves room for the largest test


def count_maps():
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@pytest.fixture(autouse=True)
def room_for_memory_maps(device):
    import jax

    if sys.platform == "linux" and count_maps() > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()
