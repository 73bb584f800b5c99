"""The tokens and strings that end a request, and the search for those strings."""

import bisect
import dataclasses
import operator
from collections.abc import Iterable
from typing import NamedTuple

from ..params import SamplingParams
from .vocabulary import Vocabulary


class StopMatch(NamedTuple):
    end: int  # in the piece of text that completed it
    string: str


@dataclasses.dataclass(eq=False, slots=True)
class _State:
    """The longest end of the text that starts some stop string."""

    length: int
    candidates: range  # the sorted strings that start so
    fallback: "_State | None"  # the next longest such end; None for the empty one
    completed: str | None  # the longest string that ends here
    transitions: dict[str, "_State"] = dataclasses.field(default_factory=dict)


class StopStrings:
    """An Aho-Corasick automaton, so that a character costs the same however many strings there are.

    States are made when some text first reaches them. Strings that never begin to match cost only their sorting.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(strings)
        self.first_characters = frozenset(string[0] for string in self._strings)
        self.start = _State(length=0, candidates=range(len(self._strings)), fallback=None, completed=None)

    def follow(self, state: _State, character: str) -> _State:
        """Makes a transition that `state` lacks, and those of its fallbacks, which it rests on."""
        lacking = []
        known: _State | None = state
        while known is not None and character not in known.transitions:
            lacking.append(known)
            known = known.fallback
        target = self.start if known is None else known.transitions[character]
        for source in reversed(lacking):
            if candidates := self._narrow(source, character):
                shortest = self._strings[candidates.start]
                completed = shortest if len(shortest) == source.length + 1 else target.completed
                target = _State(source.length + 1, candidates, fallback=target, completed=completed)
            source.transitions[character] = target
        return target

    def _narrow(self, state: _State, character: str) -> range:
        """Returns the state's candidates that go on with this character."""
        next_character = operator.itemgetter(slice(state.length, state.length + 1))
        start = bisect.bisect_left(
            self._strings, character, state.candidates.start, state.candidates.stop, key=next_character
        )
        stop = bisect.bisect_right(self._strings, character, start, state.candidates.stop, key=next_character)
        return range(start, stop)


class StopSearch:
    """One text's place in the automaton."""

    def __init__(self, strings: StopStrings) -> None:
        self._strings = strings
        self._state = strings.start

    def feed(self, piece: str) -> StopMatch | None:
        """Returns the first string that this piece completes; of several at one character, the longest."""
        state = self._state
        if not state.length and self._strings.first_characters.isdisjoint(piece):  # as most tokens are
            return None
        match = None
        for end, character in enumerate(piece, 1):
            state = state.transitions.get(character) or self._strings.follow(state, character)
            if state.completed is not None and match is None:
                match = StopMatch(end, state.completed)
        self._state = state
        return match


class StopConditions:
    """The tokens and strings that end a request. Requests with the same parameters share one."""

    def __init__(self, params: SamplingParams, eos_ids: frozenset[int], vocabulary: Vocabulary | None) -> None:
        strings = params.stop or ()
        self.own_token_ids = frozenset(params.stop_token_ids or ())
        self.token_ids = self.own_token_ids if params.ignore_eos else self.own_token_ids | eos_ids
        self.strings = StopStrings(strings) if strings else None
        # The end of an unfinished text may yet turn out to be the start of a stop string.
        self.num_withheld = 0 if params.include_stop_str_in_output else max(map(len, strings), default=1) - 1
        # Only a string that holds a whole special token sees those that the text skips. "s" must not stop at <s>.
        self.special_strings: StopStrings | None = None
        if vocabulary is not None and params.skip_special_tokens:
            special = [string for string in strings if vocabulary.holds_special_token(string)]
            self.special_strings = StopStrings(special) if special else None
