"""Seeded requests to measure an engine with."""

import dataclasses
import random
from typing import NamedTuple

from ...utils import checks

_SHORTEST = 16


class Job(NamedTuple):
    prompt: list[int]
    output_len: int
    arrival_s: float


@dataclasses.dataclass(frozen=True)
class Workload:
    num_requests: int
    input_len: int
    output_len: int
    is_mixed: bool = False  # lengths are uniform from 16 up to those above
    prefix_fraction: float = 0.0  # of input_len, for a prefix that all prompts share
    request_rate: float | None = None  # requests a second, as a Poisson process; None: all at once

    def __post_init__(self) -> None:
        for name in ("num_requests", "input_len", "output_len"):
            checks.integer(name, getattr(self, name), 1)
        if self.request_rate is not None:
            checks.number("request_rate", self.request_rate, 1e-3, 1e9)

    def jobs(self, vocab_size: int, seed: int, round_index: int = 0) -> list[Job]:
        """Returns a round's requests. Rounds differ only in their tokens, so that none finds an earlier one cached."""
        sizes = random.Random(seed)
        ids = random.Random(f"{seed} {round_index}")
        jobs = []
        now = 0.0
        vocabulary = range(vocab_size // 100, vocab_size // 2)  # special tokens lie at either end

        def length(longest: int) -> int:
            return sizes.randint(min(_SHORTEST, longest), longest) if self.is_mixed else longest

        prefix = ids.choices(vocabulary, k=int(self.input_len * self.prefix_fraction))
        for _ in range(self.num_requests):
            prompt = prefix + ids.choices(vocabulary, k=length(self.input_len) - len(prefix))
            jobs.append(Job(prompt, length(self.output_len), now))
            now += sizes.expovariate(self.request_rate) if self.request_rate else 0
        return jobs


WORKLOADS = {
    "fixed": Workload(32, 128, 64),
    "mixed": Workload(64, 512, 128, is_mixed=True),
    "shared-prefix": Workload(32, 512, 32, prefix_fraction=0.875),
    "arrivals": Workload(32, 512, 128, is_mixed=True, request_rate=2.0),
}
