"""Checks that the processes of an engine on several hosts are about to do the same thing.

Each runs the whole scheduler, and nothing passes between them but a hash. Were they to launch different steps, their
collectives would hang or mix up data, so they compare before each launch.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence

from .records import ScheduledBatch
from .request import Request


class Lockstep:
    def __init__(self, exchange: Callable[[str], Sequence[str]]) -> None:
        """Takes a function that sends this process's text, and returns every process's."""
        self._exchange = exchange
        self._digest = hashlib.sha256()

    def record(self, requests: Iterable[Request]) -> None:
        prompt_ids = None
        for request in requests:
            if request.prompt_ids is not prompt_ids:  # siblings share all this
                prompt_ids = request.prompt_ids
                self._add(prompt_ids, request.first_text_len, request.adapter_key, request.encoder_key, request.params)
            self._add(request.sampling)

    def agree(self, batches: Sequence[ScheduledBatch]) -> None:
        for batch in batches:
            self._add(batch[1:], [(one.slot, one.token_ids, one.pages) for one in batch.admissions])
        digest = self._digest.hexdigest()
        self._digest = hashlib.sha256()
        found = self._exchange(digest)
        if others := [process for process, theirs in enumerate(found) if theirs != found[0]]:
            raise RuntimeError(
                f"process {others[0]} and process 0 were given different requests; every process must make the same "
                "calls, with the same prompts and parameters, in the same order"
            )

    def _add(self, *values: object) -> None:
        self._digest.update(json.dumps(values, default=repr).encode())
