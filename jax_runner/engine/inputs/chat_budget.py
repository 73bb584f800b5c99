"""The steps, characters and time that a chat template may spend on one conversation."""

import time

from .workers import check_in

# A small conversation gets a small budget, so that it can't cost much more to answer than to send.
BASE_STEPS = 500_000
STEPS_PER_CHARACTER = 10
BASE_CHARACTERS = 1_000_000
CHARACTERS_PER_CHARACTER = 8  # a text counts again for each macro that it passes through
MAX_CHARACTERS = 64_000_000
MAX_SECONDS = 5.0  # of the thread's own CPU time, so a busy machine doesn't use it up

_CHECK_SECONDS = 0.002


class BudgetError(ValueError):
    """A template has used up its budget."""


class TemplateBudget:
    """Steps and time count for all renderings of a conversation together, and characters for each one."""

    def __init__(self, name: str, size: int) -> None:
        """`size` is the number of characters in all that the template is given, as JSON."""
        self._name = name
        self._max_steps = BASE_STEPS + STEPS_PER_CHARACTER * size
        self._max_characters = min(BASE_CHARACTERS + CHARACTERS_PER_CHARACTER * size, MAX_CHARACTERS)
        self._num_steps = 0
        self._num_characters = 0
        self._seconds = 0.0  # of the renderings that are over
        self._started_at = 0.0
        self._next_check = 0.0

    def __enter__(self) -> None:
        """Starts a rendering."""
        check_in(self._seconds)
        self._num_characters = 0
        self._started_at = time.thread_time()
        self._next_check = time.monotonic() + _CHECK_SECONDS

    def __exit__(self, *exception: object) -> None:
        self._seconds += time.thread_time() - self._started_at

    def step(self) -> None:
        """Counts one turn of a loop, or one call of a macro."""
        self._num_steps += 1
        if self._num_steps > self._max_steps:
            raise self._error(f"takes more than {self._max_steps:,} steps")
        if time.monotonic() > self._next_check:  # reading the CPU time costs a system call
            seconds = self._seconds + time.thread_time() - self._started_at
            if seconds > MAX_SECONDS:
                raise self._error(f"takes more than {MAX_SECONDS:g} seconds")
            check_in(seconds)
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def write(self, num_characters: int) -> None:
        self._num_characters += num_characters
        self.check_length(self._num_characters)

    def check_length(self, num_characters: int) -> None:
        if num_characters > self._max_characters:
            raise self._error(f"writes more than {self._max_characters:,} characters")

    def _error(self, excess: str) -> BudgetError:
        return BudgetError(f"the chat template {excess} for {self._name}, which is the limit; send fewer messages")
