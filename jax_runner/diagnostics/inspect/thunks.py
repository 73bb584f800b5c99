"""Reads the launches of a compiled program from XLA's dump of its thunks."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_THUNK = re.compile(r"^( *)\d+: (k\w+)(.*)|^ *(condition|body):", re.MULTILINE)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_LOOP = re.compile(r" while\(.*? body=%([\w.\-]+)(.*)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_CONTAINERS = (
    "kCommandBuffer",
    "kDynamicSliceFusion",
    "kSequential",
    "kWhile",
    "kConditional",
    "kAsyncStart",
    "kAsyncDone",
)


class Thunk(NamedTuple):
    """One entry of XLA's schedule for a GPU: a launch, or a loop or a CUDA graph that holds others."""

    kind: str
    details: str
    parents: tuple[int, ...]  # the indices of the thunks that hold it, outermost first
    is_condition: bool  # of the loop that holds it

    @property
    def is_launch(self) -> bool:
        return self.kind not in _CONTAINERS


class Launches(NamedTuple):
    """Counts of a program's launches, in which a loop's body counts once per trip."""

    executed: int
    outside_command_buffers: int


def read_dump(folder: Path) -> list[Thunk]:
    # XLA writes the first only if a pass has changed the second, as by making a command buffer.
    paths = [*folder.glob("*thunk_sequence_after_thunk_passes.txt"), *folder.glob("*thunk_sequence.txt")]
    return read_thunks(paths[0].read_text())


def read_thunks(sequence: str) -> list[Thunk]:
    thunks: list[Thunk] = []
    enclosing: list[tuple[int, int]] = []  # indent and index
    is_condition = False
    for indent, kind, details, part in _THUNK.findall(sequence):
        if part:
            is_condition = part == "condition"
            continue
        enclosing = [(depth, index) for depth, index in enclosing if depth < len(indent)]
        thunks.append(Thunk(kind, details, tuple(index for _, index in enclosing), is_condition))
        enclosing.append((len(indent), len(thunks) - 1))
    return thunks


def is_in_command_buffer(thunk: Thunk, thunks: list[Thunk]) -> bool:
    return any(thunks[parent].kind == "kCommandBuffer" for parent in thunk.parents)


def count_launches(thunks: list[Thunk], hlo: str) -> Launches:
    """Counts the launches of a program whose text is `hlo`. XLA skips the condition of a loop of known length."""
    loops = [index for index, thunk in enumerate(thunks) if thunk.kind == "kWhile"]
    trips = dict(zip(loops, _trip_counts(hlo), strict=True))
    executed = 0
    outside = 0
    for thunk in thunks:
        if thunk.is_launch and not thunk.is_condition:
            times = math.prod(trips.get(parent, 1) for parent in thunk.parents)
            executed += times
            if not is_in_command_buffer(thunk, thunks):
                outside += times
    return Launches(executed, outside)


def read_computations(hlo: str) -> dict[str, str]:
    """Returns the text of each computation's instructions, by its name. The program's own is named "ENTRY"."""
    return {"ENTRY" if is_entry else name: text for is_entry, name, text in _COMPUTATION.findall(hlo)}


def _trip_counts(hlo: str) -> Iterator[int]:
    """Yields the loops' lengths in the thunks' order: that of the schedule, with each loop before those inside it."""
    computations = read_computations(hlo)

    def within(name: str) -> Iterator[int]:
        for body, attributes in _LOOP.findall(computations[name]):
            if (known := _TRIP_COUNT.search(attributes)) is None:
                raise ValueError(f"the loop over {body} has no known length, so its launches can't be counted")
            yield int(known[1])
            yield from within(body)

    return within("ENTRY")
